"""Float convolutions and matmuls, whose products are rounded and added in order."""

import numpy as np
import pytest
from tvm import relax

from qcompile import ops
from qcompile.graph import constant
from qcompile.targets import find_target, runs_here
from tests.reference import evaluate
from tests.schedules import harness
from tests.schedules.layers import of_arrays
from tests.schedules.sized_layers import convolution, matmul
from tests.schedules.test_attention import normal
from tests.schedules.test_random_problems import ROUNDS

pytestmark = pytest.mark.xdist_group("cuda")


def layers(rng):
    floats = {"dtype": "float32"}
    return [
        convolution(rng, (2, 9, 7), 3, 21, strides=(2, 1), ending="residual", **floats),
        convolution(rng, (1, 6, 7), 24, 40, groups=2, dilation=(1, 2), **floats),
        matmul(rng, (2, 3, 19, 33), (3, 33, 10), known=False, **floats),
        matmul(rng, (3, 300), (300, 37), **floats),
        convolution(rng, (1, 1, 2), 8, 20, **floats),
        convolution(rng, (2, 5, 9), 6, 12, groups=6, strides=(1, 2), **floats),
        convolution(rng, (1, 5, 6), 12, 9, groups=3, **floats),
    ]


def test_each_kind_of_layer_has_its_template(check):
    assert check(layers(np.random.default_rng(0))) == ["float_gemm"] * 5 + ["depthwise"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", ROUNDS)
def test_any_knobs_give_the_bits_of_a_cpu_without_fma(seed, run, monkeypatch, tmp_path):
    def conv(inputs, outputs, groups):
        w = constant(normal(outputs, 3, 3, inputs // groups))
        options = {"padding": 1, "groups": groups, "data_layout": "NHWC", "kernel_layout": "OHWI"}
        return of_arrays(lambda x: relax.op.nn.conv2d(x, w, **options), normal(1, 7, 9, inputs))

    cpu = find_target("x86-64-sse4")
    if not runs_here(cpu):
        pytest.skip("needs an x86 host")
    products = [of_arrays(relax.op.matmul, normal(n, 270), normal(270, 36)) for n in (1, 41)]
    problems = harness.side_by_side([*products, conv(12, 70, 1), conv(8, 8, 8), conv(8, 4, 2)])
    expected, _ = harness.run(*problems, cpu, tmp_path)
    harness.choose_at_random(np.random.default_rng(seed), monkeypatch)
    for found, own in zip(run(*problems)[0], expected.values(), strict=True):
        assert found.tobytes() == own.tobytes()


@pytest.mark.slow
def test_half_weights_are_read_in_16_bits(run):
    """Each output has one weight that is not 0, so its sum is exact whatever that weight is."""
    rng = np.random.default_rng(0)

    def weights(kind, outputs, *taps):
        values = np.zeros((outputs, np.prod(taps)), kind)
        sizes = rng.normal(size=outputs) * 2.0 ** rng.integers(-22, 9, outputs)
        values[np.arange(outputs), rng.integers(0, values.shape[1], outputs)] = sizes
        return values.reshape(outputs, *taps).view(np.uint16)

    def product(kind, rows, columns):
        w = ops.widen_half(constant(weights(kind, columns, 40).T.copy()), kind)
        return of_arrays(lambda x: relax.op.matmul(x, w), normal(rows, 40))

    def conv(kind, groups):
        w = ops.widen_half(constant(weights(kind, 8, 3, 3, 8 // groups)), kind)
        options = {"groups": groups, "data_layout": "NHWC", "kernel_layout": "OHWI"}
        return of_arrays(lambda x: relax.op.nn.conv2d(x, w, **options), normal(1, 5, 6, 8))

    module, inputs = harness.side_by_side(
        [
            product("float16", 1, 52),
            product("bfloat16", 2, 21),
            conv("float16", 1),
            conv("bfloat16", 8),
        ]
    )
    outputs, layers = run(module, inputs)
    assert all("widen_half" in layer.ops for layer in layers)
    for pair in zip(outputs, evaluate(module, *inputs), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
