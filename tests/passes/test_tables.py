import numpy as np
import pytest

from qcompile import ops
from qcompile.graph import constant, dtype_of, value_of
from qcompile.passes.tables import tabulate
from tests.passes.graphs import Net, calls, checked, f32, optimized, run_time_ops


def hard_swish(net, x):
    gate = net.op("minimum", net.relu(net.op("add", net.op("divide", x, f32(6)), f32(0.5))), f32(1))
    return net.op("multiply", x, net.qdq(gate, 1 / 255, 0))


def leaky_relu(net, x):
    return net.op("where", net.op("less", x, f32(0)), net.op("multiply", x, f32(0.1)), x)


ACTIVATIONS = {
    "leaky": leaky_relu,
    "tanh": lambda net, x: net.op("tanh", x),
    "silu": lambda net, x: net.op("multiply", x, net.op("sigmoid", x)),
    "quantized_silu": lambda net, x: net.op("multiply", x, net.qdq(net.op("sigmoid", x), 0.004, 0)),
    "quantized_hard_swish": hard_swish,
    "constant_behind_dequantize": lambda net, x: net.op("power", x, net.weights(1, 1, scale=0)),
}


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_costly_activation_is_one_lookup(activation, dtype):
    net = Net()
    module = net.finish(
        net.q(ACTIVATIONS[activation](net, net.real(16, 16, zero=9, dtype=dtype)), 0.05)
    )
    result = optimized(module, np.arange(256).astype(dtype).reshape(16, 16))
    assert run_time_ops(result) == ["lookup"]
    assert value_of(calls(result, "lookup")[0].args[1]) is None


def test_a_table_holds_bytes_if_it_can_and_floats_if_it_must():
    net = Net()
    x = net.real(50)
    module = net.finish(net.qdq(net.op("sigmoid", x)), net.op("exp", x))
    result = checked(tabulate(), module)
    assert run_time_ops(result) == ["lookup", "dequantize", "lookup"]
    assert [dtype_of(call) for call in calls(result, "lookup")] == ["uint8", "float32"]


@pytest.mark.parametrize(
    "build",
    [
        lambda net: net.real(9),
        lambda net: net.q(net.real(300), 0.3),
        lambda net: net.q(leaky_relu(net, net.real(9))),
        lambda net: leaky_relu(net, net.real(300)),
        lambda net: net.op("exp", net.op("add", net.real(9), net.real(9))),
        lambda net: net.op("exp", net.real(2, scale=[0.01, 0.02])),
        lambda net: net.op("exp", net.op("add", net.real(9), net.floats())),
        lambda net: net.op("exp", net.real(9, scale=1e-4, dtype="int16")),
    ],
    ids=[
        "dequantize",
        "rescale",
        "few",
        "floats",
        "two_inputs",
        "per_channel",
        "run_time",
        "16_bits",
    ],
)
def test_no_table_for(build):
    net = Net()
    assert not calls(checked(tabulate(), net.finish(build(net))), "lookup")


@pytest.mark.parametrize(("means", "tables"), [([7, 7, 7], 1), ([7, 7, 8], 0)])
def test_a_constant_that_is_the_same_everywhere_counts_as_a_scalar(means, tables):
    net = Net()
    mean = net.emit(ops.dequantize(constant(means, "int8"), f32(0.5), constant(1, "int8")))
    module = net.finish(net.op("exp", net.op("subtract", net.real(90, 3), mean)))
    assert len(calls(checked(tabulate(), module), "lookup")) == tables
