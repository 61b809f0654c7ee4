import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.graph import attributes_of, constant
from qcompile.lowering.operand_facts import mark_operand_facts
from qcompile.ops.quantization import weighted_sum
from qcompile.targets import find_target
from tests.passes.graphs import calls, f32
from tests.passes.test_short_roundings import every_pair
from tests.schedules.harness import check, runnable
from tests.schedules.layers import of_arrays, real
from tests.tiers import tiered

EVERY_BYTE = np.arange(256).astype(np.int8)


def leaky(scale, bias, zero=-3):
    def layer(q):
        x = op.add(real(q, scale, np.int8(0)), f32(bias))
        x = op.where(op.less(x, f32(0)), op.multiply(x, f32(0.1)), x)
        return ops.requantize(x, f32(64), constant(zero, "int8"))

    return of_arrays(layer, EVERY_BYTE)


@pytest.mark.parametrize(
    ("scale", "bias", "is_bounded"),
    [
        (2**-7, 0.3, True),
        (1e6, 0, False),
        (1, np.inf, False),
        (1, np.nan, False),
        (np.nan, 0, False),
    ],
)
def test_only_bounded_floats_skip_their_bounds(scale, bias, is_bounded):
    marked = mark_operand_facts(find_target("x86-64-avx2"))(leaky(scale, bias)[0])
    (call,) = calls(marked, "requantize")
    assert bool(attributes_of(call).get("shrinks")) == is_bounded


def weighted(shift, first, second, dtype):
    offset, count, x, y = (constant(n, "int32") for n in (-987_654_321, shift, first, second))
    return of_arrays(
        lambda a, b: weighted_sum(offset, count, a, x, b, y, dtype=dtype),
        EVERY_BYTE[:, None],
        EVERY_BYTE.view(np.uint8),
    )


@pytest.mark.parametrize(
    "target", tiered(["x86-64-avx2", "aarch64-neon", "armv7"], ["aarch64-neon"])
)
def test_kernels_have_the_bits_of_the_long_forms(target, tmp_path):
    problems = [
        leaky(2**-7, 0.3),
        leaky(0.013, -0.5, zero=4),
        leaky(4096, 1),
        leaky(1e6, 0),
        weighted(22, 0x2F8000, 0x507FFF, "int8"),
        weighted(24, 2**24 + 77, -(2**31), "uint8"),
        weighted(22, 2**22, 2**21, "int8"),
        weighted(16, 2**30, -(2**16), "uint8"),
        weighted(16, -3, 7_000_000, "int8"),
        every_pair(
            "multiply", (0.0497, 0.00392, 0.0495), (-128, 255, 3), ["int8", "uint8", "int8"]
        ),
    ]
    assert check(problems, runnable(target), tmp_path)[-1].op == "centered_product"
