"""What only ARM has: its instructions in the assembly, and the passes that put them there."""

import math
import re

import numpy as np
import pytest
from tvm import relax

from qcompile import ops
from qcompile.graph import constant
from qcompile.lowering.pipeline import fuse
from qcompile.ops import fixed_point
from qcompile.schedules.core.knobs import Choice
from qcompile.schedules.core.workload import workload_of
from qcompile.targets import find_target
from qcompile.tuning.tasks import groups_of
from tests.schedules.assembly import hot_loop, kernel_assembly
from tests.schedules.harness import check, run
from tests.schedules.layers import convolution, of_arrays

# The instructions of a convolution of uint8 input, and those of a depthwise layer.
INSTRUCTIONS = {
    "armv7": ({"vmlal.s16"}, "vmlal.s8"),
    "aarch64-neon": ({"smlal"}, "smlal"),
    "raspberry-pi-4": ({"smull", "sadalp"}, "smlal"),
    "raspberry-pi-5": ({"sdot"}, "sdot"),
    "aarch64-dotprod": ({"sdot"}, "sdot"),
    "aarch64-i8mm": ({"usmmla"}, "sdot"),
}


def signed_matmul(a, b):
    zero = constant(0, "int8")
    return of_arrays(lambda x: ops.matmul(x, constant(b), zero, zero), a)


@pytest.mark.parametrize(("window", "outputs"), [(1, 96), (2, 64)])
@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_accumulators_stay_in_registers(target, window, outputs):
    module, _ = convolution(np.random.default_rng(0), (1, 14, 14), 256, outputs, window)
    loop = hot_loop(kernel_assembly(module, find_target(target)))
    assert loop.mnemonics == INSTRUCTIONS[target][0]
    assert len(loop.multiplies) >= len(loop.lines) / 2
    assert not loop.spills
    assert not [line for line in loop.lines if re.match("v?st", line)]


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_depthwise_layers_use_the_instruction(target):
    module, _ = convolution(np.random.default_rng(0), (1, 14, 14), 64, 64, groups=64)
    loop = hot_loop(kernel_assembly(module, find_target(target)))
    assert INSTRUCTIONS[target][1] in loop.mnemonics
    assert not [line for line in loop.lines if re.match(r"(orr|shll?)\tv", line)]


def test_int8_input_takes_the_signed_matrix_instruction():
    module, _ = signed_matmul(np.ones((16, 256), np.int8), np.ones((256, 48), np.int8))
    loop = hot_loop(kernel_assembly(module, find_target("aarch64-i8mm")))
    assert loop.mnemonics == {"smmla"}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["armv7", "aarch64-neon", "raspberry-pi-4", "aarch64-i8mm"])
def test_the_largest_products_are_exact(target, tmp_path):
    rng, lowest = np.random.default_rng(0), np.full((64, 64), -128, np.int8)
    problems = [
        signed_matmul(lowest[:5], lowest),
        convolution(rng, (1, 5, 5), 64, 16, ending="accumulators", extreme=True),
        convolution(rng, (1, 5, 5), 16, 16, ending="accumulators", extreme=True, groups=16),
        convolution(rng, (2, 15, 9), 19, 24, ending="residual"),
    ]
    layers = check(problems, find_target(target), tmp_path)
    assert ("Winograd" in layers[-1].method) == (target in ("armv7", "aarch64-neon"))


@pytest.mark.parametrize(("lowest", "pairs"), [(-127, True), (-128, False)])
def test_two_products_share_an_int16_unless_they_could_overflow(lowest, pairs, tmp_path):
    x, w = np.full((5, 44), -128, np.int8), np.full((44, 20), lowest, np.int8)
    (layer,) = check([signed_matmul(x, w)], find_target("raspberry-pi-4"), tmp_path)
    assert ("smlal" in layer.method) == pairs


def test_a_tuned_tile_keeps_the_instruction_that_it_has_registers_for():
    module, _ = signed_matmul(np.ones((16, 256), np.int8), np.ones((256, 48), np.int8))
    target, tile = find_target("raspberry-pi-4"), {"pixels": 4, "vectors": 4}
    ((group, _),) = groups_of(fuse(module, target))
    choices = {workload_of(group): {"contraction": Choice("contraction", tile)}}
    loop = hot_loop(kernel_assembly(module, target, choices))
    assert not loop.spills
    assert (loop.mnemonics, loop.multiply_adds % 128) == ({"smull", "sadalp"}, 0)


def epilogues(channels):
    """Both requantizations and a table, on rows of that length."""
    rng, limit = np.random.default_rng(channels), fixed_point.FIXED_ACCUMULATOR_LIMIT - 1
    acc = rng.integers(-limit, limit, (90, channels), np.int32) >> np.int32(range(90))[:, None] % 30
    acc[:2] = [[limit], [-limit]]
    fraction = constant(rng.integers(2**30, 2**31, channels), "int32")
    shift, *nudges = (
        constant(each, "int32")
        for each in fixed_point.merged_roundings(rng.integers(0, 12, channels))
    )
    scale, table = rng.uniform(0, 0.1, channels), rng.permutation(256).astype(np.uint8)
    return [
        of_arrays(
            lambda x: ops.requantize(x, constant(scale, "float32"), constant(9, "uint8")), acc
        ),
        of_arrays(
            lambda x: fixed_point.requantize_fixed(
                x, fraction, shift, constant(-9, "int8"), *nudges
            ),
            acc,
        ),
        of_arrays(lambda x: ops.lookup(x, constant(table)), np.arange(256 + channels).astype("i1")),
    ]


@pytest.mark.parametrize("target", ["armv7", "aarch64-neon"])
def test_epilogues_are_exact_in_vectors_of_any_length(target, tmp_path):
    problems = [problem for channels in (5, 18, 27) for problem in epilogues(channels)]
    check(problems, find_target(target), tmp_path)


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("armv7", ["vqmovun.s16", "vqdmulh.s32", "vtbl.8"]),
        ("aarch64-neon", ["sqxtun", "sqdmulh", "tbl"]),
    ],
)
def test_epilogues_use_their_instructions(target, instructions):
    for (module, _), instruction in zip(epilogues(16), instructions, strict=True):
        assert f"\t{instruction}\t" in kernel_assembly(module, find_target(target))


def quantized_near_ties(dtype):
    """Each row has a scale of its own, and floats on both sides of its ties."""
    rng, info = np.random.default_rng(0), np.finfo(np.float32)
    edges = [info.smallest_subnormal, 2.0**-120, 2.0**-96, 2.0**96, 2.0**112, 2 - 2.0**-23, -0.3]
    scales = np.float32([*edges, *2 ** rng.uniform(-100, 100, 400)])[:, None]
    half = 2 ** (np.iinfo(dtype).bits - 1)
    ties = np.float32(scales * (rng.integers(-half, half, (len(scales), 100)) + 0.5))
    x = np.hstack([(ties.view(np.int32) + step).view(np.float32) for step in (-1, 0, 1)])
    x[:, :7] = np.nan, np.inf, -np.inf, info.max, info.min, info.smallest_subnormal, -0.0
    return of_arrays(lambda x, scale: ops.quantize(x, scale, constant(3, dtype)), x, scales)


def test_quantizing_by_a_reciprocal_is_exact(tmp_path):
    problems = [quantized_near_ties(dtype) for dtype in ("int8", "int16")]
    target = find_target("aarch64-neon")
    assert re.search(r"\tfml[as]\t", kernel_assembly(problems[0][0], target))
    with np.errstate(over="ignore", invalid="ignore"):
        check(problems, target, tmp_path)


def test_an_epilogue_with_erf_spills_no_accumulators(tmp_path):
    rng, zero = np.random.default_rng(0), constant(0, "int8")
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((16, 256), (256, 48)))

    def layer(x):
        product = relax.op.astype(ops.matmul(x, constant(b), zero, zero), "float32")
        return relax.op.erf(relax.op.multiply(product, constant(2.0**-16, "float32")))

    (module, inputs), target = of_arrays(layer, a), find_target("raspberry-pi-5")
    assert not hot_loop(kernel_assembly(module, target)).spills
    (y,) = run(module, inputs, target, tmp_path)[0].values()
    np.testing.assert_allclose(y, np.vectorize(math.erf)(a.astype(int) @ b / 2**16), atol=5e-7)
