"""Layers whose plain expression has no long, contiguous last axis."""

import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.graph import constant
from qcompile.ops.movement import sliced
from qcompile.ops.quantization import weighted_sum
from tests.ops.problems import Problem
from tests.schedules.harness import check, check_sizes, runnable
from tests.schedules.layers import of_arrays, real
from tests.tiers import tiered

VECTOR_UNITS = "x86-64-avx2", "x86-64-avx512vnni", "aarch64-neon", "armv7"
RNG = np.random.default_rng(0)


def values(dtype, *shape):
    if dtype == "float32":
        return RNG.normal(size=shape).astype(dtype)
    limits = np.iinfo(dtype)
    return RNG.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def strided(x, axis, bounds):
    kept = [range(extent) for extent in x.shape]
    kept[axis] = kept[axis][bounds]
    return of_arrays(lambda x: sliced(x, kept), x)


def taken(x, indices):
    return of_arrays(lambda x: op.take(x, constant(indices, "int32"), axis=-1), x)


def max_pool(x, size, stride):
    geometry = (size, size), (stride, stride), (1, 2, 0, 1)
    return lambda x: op.nn.max_pool2d(x, *geometry, layout="NHWC"), x


def with_rows(x, *others):
    numbers = (constant(n, "int32") for n in (2**20, 21, 1_234_567, -765_432))
    offset, shift, first, second = numbers
    for other in others:
        x = weighted_sum(offset, shift, x, first, other, second, dtype="int8")
    return ops.lookup(x, constant(np.arange(256)[::-1], "uint8"))


def gathers_and_pools():
    zero = constant(-7, "int8")
    return [
        strided(values("uint8", 3001), 0, np.s_[::2]),
        strided(values("int16", 5, 301), 1, np.s_[299:2:-3]),
        strided(values("float32", 7, 157), 1, np.s_[::-1]),
        strided(values("uint8", 4, 90, 3), 1, np.s_[3::2]),
        strided(values("int16", 3, 420), 1, np.s_[8:400:7]),
        taken(values("float32", 9, 130), np.pad(np.arange(130), (5, 19), "reflect")),
        taken(values("int8", 9, 130), np.r_[-20:150, 0:130:2]),
        of_arrays(*max_pool(values("int8", 2, 9, 41, 3), 3, 1)),
        of_arrays(*max_pool(values("float32", 1, 19, 71, 1), 4, 2)),
        of_arrays(
            lambda x: ops.sum_pool(x, zero, size=(3, 3), padding=(1, 1, 1, 1)),
            values("int8", 1, 20, 30, 2),
        ),
    ]


@pytest.mark.parametrize("target", tiered(VECTOR_UNITS, ["x86-64-avx2"]))
def test_strides_runs_and_padding_are_vectorized(target, tmp_path):
    layers = check(gathers_and_pools(), runnable(target), tmp_path)
    assert not [layer for layer in layers if layer.scalar and "subnormals" not in layer.scalar]


@pytest.mark.parametrize("target", tiered(VECTOR_UNITS, ["x86-64-avx512vnni"]))
def test_short_rows_wide_tables_and_large_windows(target, tmp_path):
    def looked_up(dtype):
        table = constant(values(dtype, 256))
        return of_arrays(lambda x: ops.lookup(x, table), RNG.permutation(333).astype("int8"))

    def pooled(dtype, fill, zero):
        x = np.full((1, 3, 40, 19), fill, dtype)
        x[..., 1:] = values(dtype, 1, 3, 40, 18)
        return of_arrays(lambda x: ops.sum_pool(x, constant(zero, dtype), size=(3, 40)), x)

    problems = [
        of_arrays(with_rows, values("int8", 250, 17), values("uint8", 250, 1), values("int8", 17)),
        of_arrays(with_rows, values("int8", 2, 1400, 3), values("int8", 2, 1, 3)),
        of_arrays(op.multiply, values("float32", 1, 5), values("float32", 900, 1)),
        *map(looked_up, ("float32", "int16")),
        pooled("uint8", 255, 0),
        pooled("int8", -128, 127),
    ]
    check(problems, runnable(target), tmp_path)


def resized(x, width, outputs):
    rng = np.random.default_rng(1)
    sources = constant(rng.integers(-1, width + 1, (outputs, 2)), "int32")
    weights = constant(rng.random((outputs, 2)), "float32")
    return ops.resample(real(x, 0.3, np.int8(5)), sources, weights, axis=2)


@pytest.mark.parametrize("target", tiered(VECTOR_UNITS, ["x86-64-avx2"]))
def test_gathers_along_the_last_axes_run_across_rows(target, tmp_path):
    picks = RNG.integers(-3, 55, (9, 23))
    problems = [
        of_arrays(lambda x: resized(x, 19, 41), values("int8", 2, 17, 19, 3)),
        of_arrays(lambda x, at: op.take(x, at, axis=1), values("uint8", 21, 50), picks),
    ]
    layers = check(problems, runnable(target), tmp_path)
    assert not any("gathers" in layer.scalar for layer in layers)


def quotients(dtype):
    """Quotients that are whole or just miss it, first of small values and then of any."""
    limits = np.iinfo(dtype)
    ends = [limits.min, limits.min + 1, limits.max - 1, limits.max, 0, 1, 2, 3, -1, 2**30, -(2**31)]
    ends = np.array([end for end in ends if limits.min <= end <= limits.max], dtype)
    pairs = []
    for bits in min(limits.bits, 30), limits.bits:
        b, q = (values(dtype, 192) >> (limits.bits - bits // 2) for _ in range(2))
        pairs.append((b * q + RNG.integers(-1, 2, 192).astype(dtype), b))
    pairs.append([grid.ravel() for grid in np.meshgrid(ends, ends)])
    return of_arrays(op.divide, *map(np.concatenate, zip(*pairs, strict=True)))


@pytest.mark.parametrize("target", tiered(VECTOR_UNITS, ["x86-64-avx2"]))
def test_integers_divide_exactly(target, tmp_path):
    dtypes = "int8", "uint16", "int32", "uint32", "int64", "uint64"
    check([*map(quotients, dtypes)], runnable(target), tmp_path)


@pytest.mark.slow
def test_run_time_sizes(tmp_path):
    def build(rng, n):
        def problem(function, *shapes):
            graph = Problem(rng)
            inputs = [graph.input(f"x{k}", shape, "int8") for k, shape in enumerate(shapes)]
            arrays = [values("int8", *shape) for shape in shapes] if isinstance(n, int) else []
            return graph.module({"y": function(*inputs)}), arrays

        mirrored = constant(np.pad(np.arange(70), 9, "reflect"), "int32")
        return [
            problem(with_rows, (16 * n, 17), (16 * n, 1), (17,)),
            problem(max_pool(None, 3, 1)[0], (1, 5, n, 3)),
            problem(lambda x: op.take(x, mirrored, axis=1), (n, 70)),
            problem(lambda x: resized(x, 19, 99), (2, n, 19, 3)),
            problem(op.divide, (n,), (n,)),
        ]

    check_sizes(build, {"n": (1, 300)}, [(1,), (37,), (300,)], runnable("host"), tmp_path)
