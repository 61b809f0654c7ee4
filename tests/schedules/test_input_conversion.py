import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.graph import attributes_of, constant
from qcompile.lowering.input_divisions import avoid_input_divisions, reciprocal_parts
from tests.passes.graphs import calls
from tests.schedules.harness import check, runnable
from tests.schedules.layers import of_arrays
from tests.tiers import tiered

RNG = np.random.default_rng(0)
SCALES = np.float32([1 / 255, 0.018658448, 3, 0.1, 1.5e-9, 1 - 2**-24])
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-42, -1e-42, 3e38, -3e38])


def conversion(scale, zero, side=43):
    """An image of the floats around every tie, which is quantized and interleaved."""
    ties = np.float32((np.arange(-257, 257) + 0.5) * np.float64(scale))
    around = (ties.view(np.int32)[:, None] + np.arange(-4, 5, dtype=np.int32)).view(np.float32)
    image = np.resize(np.concatenate([SPECIAL, around.ravel()]), (1, 3, side, side))
    parameters = constant(scale, "float32"), constant(zero)
    return of_arrays(lambda x: op.permute_dims(ops.quantize(x, *parameters), [0, 2, 3, 1]), image)


@pytest.mark.parametrize("target", tiered(["x86-64-avx2", "aarch64-neon"], ["x86-64-avx2"]))
def test_a_reciprocal_gives_the_bits_of_the_division(target, tmp_path):
    zeros = np.uint8(0), np.int8(-14), np.uint8(255)
    problems = [conversion(scale, zero) for scale, zero in zip(SCALES, zeros * 2, strict=True)]
    problems.append(conversion(SCALES[1], np.uint8(114), side=150))  # which is prefetched
    for module, _ in problems[:2]:
        (call,) = calls(avoid_input_divisions()(module), "quantize")
        assert attributes_of(call)["low"] > 0
    check(problems, runnable(target), tmp_path)


def test_most_scales_have_a_reciprocal():
    scales = np.float32(10 ** RNG.uniform(-4, 1, 20))
    assert all(reciprocal_parts(np.asarray(s), np.asarray(114, np.uint8)) for s in scales)


def test_a_quantize_within_the_model_keeps_its_division():
    def later(x):
        return ops.quantize(op.sum(x, 0), constant(0.1, "float32"), constant(0, "int8"))

    module, _ = of_arrays(later, np.zeros((2, 2048), np.float32))
    (call,) = calls(avoid_input_divisions()(module), "quantize")
    assert not attributes_of(call)
