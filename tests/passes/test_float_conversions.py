import numpy as np
import pytest
from tvm import relax

from qcompile import ops
from qcompile.graph import attributes_of, constant
from qcompile.lowering.float_conversions import avoid_conversions
from qcompile.targets import find_target
from tests.passes.graphs import Net, calls, checked, f32
from tests.schedules.harness import TARGETS, check, runnable
from tests.tiers import tiered


def layer(depth, bias, multiplier, zero, channels=16):
    """A matmul whose inputs sweep each channel's accumulators from the lowest to the highest."""
    net, weights = Net(), np.tile(np.resize(np.int8([127, -128, 1, -1]), channels), (depth, 1))
    ones = np.arange(depth) < np.linspace(0, depth, 13)[:, None]
    x = np.r_[ones * 255, np.arange(256)[:, None] * (np.arange(depth) == 0)].astype(np.uint8)
    zeros = constant(0, "uint8"), constant(0, "int8")
    acc = net.emit(ops.matmul(net.input("x", x.shape, "uint8"), constant(weights), *zeros))
    acc = net.emit(relax.op.add(acc, constant(np.full(channels, bias, np.int32))))
    return net.finish(net.emit(ops.requantize(acc, f32(multiplier), constant(zero)))), [x]


# Each layer, and whether it loses the conversion to float and the one back.
CASES = {
    "ties with an even zero point": ((1, -128, 0.5, np.int8(-2)), True, True),
    "ties with an odd zero point": ((1, -128, 0.5, np.uint8(129)), True, True),
    "a negative multiplier": ((8, 77, -0.013, np.int8(127)), True, True),
    "saturated beyond the exact range": ((300, 5, 1e-4, np.int8(0)), True, True),
    "not saturated there": ((300, 5, 2e-5, np.int8(0)), False, True),
    "a product beyond int16": ((8, 5, 0.25, np.uint8(0)), True, False),
    "beyond int16 only as a magic float": ((400, 5, 2.3e-3, np.int8(3)), True, False),
    "beyond int32 as a magic float, in one lane": ((8, 2**27, 0.01, np.int8(3), 1), True, False),
    "a dead channel": ((8, 2**30, 2**-25, np.int8(0)), False, True),
}


@pytest.mark.parametrize(("arguments", "magic", "fits_int16"), CASES.values(), ids=CASES)
def test_only_provably_needless_conversions_go(arguments, magic, fits_int16):
    module, inputs = layer(*arguments)
    (call,) = calls(
        checked(avoid_conversions(find_target("aarch64-neon")), module, *inputs), "requantize"
    )
    facts = attributes_of(call)
    assert (bool(facts.get("magic")), bool(facts.get("fits_int16"))) == (magic, fits_int16)


# Each layer, and whether x86 converts and scales it in one instruction.
RECTIFIED = {
    "ties, and negative accumulators": ((1, -128, 0.5, np.uint8(0)), True),
    "saturated beyond the exact range": ((400, 5, 1e-4, np.uint8(0)), True),
    "not saturated there": ((400, 5, 2e-5, np.uint8(0)), False),
    "negative accumulators that count": ((8, 5, -0.01, np.uint8(0)), False),
    "the lowest int8": ((8, -500, 0.01, np.int8(-128)), True),
    "dead channels": ((8, 2**30, 2**-25, np.int8(-128)), True),
    "another zero point": ((8, 5, 0.01, np.uint8(2)), False),
    "beyond int32 only as such a float": ((2400, 5, 0.5, np.uint8(0)), False),
}


@pytest.mark.parametrize(("arguments", "rectified"), RECTIFIED.values(), ids=RECTIFIED)
def test_only_a_rectified_layer_takes_the_fused_product(arguments, rectified):
    module, inputs = layer(*arguments)
    for target, has_fma in ("x86-64-avx2", True), ("x86-64-sse4", False):
        result = checked(avoid_conversions(find_target(target)), module, *inputs)
        (call,) = calls(result, "requantize")
        assert (len(call.args) == 4) == (rectified and has_fma)


@pytest.mark.parametrize(
    "target", tiered([*TARGETS, "raspberry-pi-4"], ["aarch64-dotprod", "x86-64-avx2"])
)
def test_kernels_have_the_bits_of_the_conversions(target, tmp_path):
    cases = *CASES.values(), *RECTIFIED.values()
    check([layer(*arguments) for arguments, *_ in cases], runnable(target), tmp_path)
