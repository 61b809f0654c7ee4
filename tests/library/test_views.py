"""Concats and slices whose parts lie in the memory of the whole."""

from dataclasses import replace

import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.codegen.plan import depth_first
from qcompile.graph import constant, dims, shape_of
from qcompile.layers import read_layers
from qcompile.ops.movement import reshaped
from qcompile.passes.join_slices import join_slices
from tests.library.test_depth_first import layer
from tests.ops.problems import Problem, pick
from tests.passes.graphs import checked, run_time_ops
from tests.schedules.harness import check, check_sizes, choose_at_random, runnable
from tests.schedules.layers import of_arrays, real
from tests.schedules.test_random_problems import ROUNDS


def image(problem, *shape):
    if dims.is_static(*shape):
        return problem.given(np.random.default_rng(1).integers(0, 256, shape, np.uint8))
    return problem.input("x", shape, "uint8")


def channels(problem, x, start, end):
    return problem.emit(op.strided_slice(x, [3], [start], [end], [1]))


def added(problem, a, b):
    total = op.add(real(a, 0.11, np.uint8(120)), real(b, 0.07, np.uint8(120)))
    return problem.emit(ops.quantize(total, constant(0.13, "float32"), constant(99, "uint8")))


def partial_block(rng, size, window=3):
    """YOLO's block: half of the channels go through a bottleneck, and all are joined."""
    problem = Problem(rng)
    y = layer(problem, image(problem, *size, 8), 48)
    half = channels(problem, y, 24, 48)
    inner = added(problem, half, layer(problem, layer(problem, half, 16, window), 24, window))
    return problem.finish(layer(problem, problem.emit(op.concat([y, inner], 3)), 16))


def copies(folder):
    """The steps and reasons of the concats and slices that the library has layers for."""
    ((layers,),) = read_layers(folder / "model.so").values()
    return [(x.op, x.steps, *x.declined) for x in layers if x.op in ("concat", "strided_slice")]


def test_parts_are_written_and_read_in_place(tmp_path):
    rng = np.random.default_rng(0)
    heads = Problem(rng)
    maps = [layer(heads, image(heads, 1, n, n, 8), 6) for n in (9, 5)]
    boxes = op.concat([reshaped(y, (1, shape_of(y)[1] ** 2 * 2, 3)) for y in maps], 1)
    check([partial_block(rng, (2, 5, 7)), heads.finish(boxes)], runnable("x86-64-avx2"), tmp_path)
    assert copies(tmp_path) == []


def test_a_copy_that_remains_has_a_reason(tmp_path):
    problem = Problem(np.random.default_rng(0))
    x = image(problem, 1, 5, 7, 16)
    twice, output = layer(problem, x, 16), layer(problem, x, 16)
    fixed = constant(problem.rng.integers(0, 256, shape_of(x)), "uint8")
    joined = op.concat([x, twice, twice, output, fixed], 3)
    module = problem.module({"joined": joined, "output": output})
    check([(module, problem.arrays)], runnable("x86-64-avx2"), tmp_path)
    ((_, steps, *reasons),) = copies(tmp_path)
    assert steps == 4
    for ending in "is not computed by a kernel", "already lies in another concat", "is an output":
        assert any(reason.endswith(ending) for reason in reasons)


@pytest.mark.slow
def test_depth_first_groups_keep_a_concat_in_a_line_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(depth_first, "_TRAFFIC", 10**5)
    problem = partial_block(np.random.default_rng(0), (1, 120, 40), window=1)
    check([problem], replace(runnable("host"), l2_bytes=2**18), tmp_path)
    ((layers,),) = read_layers(tmp_path / "model.so").values()
    assert copies(tmp_path) == []
    assert max(each.live_bytes for each in layers) < 120 * 40 * 48


@pytest.mark.slow
def test_views_at_run_time_sizes(tmp_path):
    def build(rng, height, width):
        return [partial_block(rng, (1, height, width), window) for window in (3, 5)]

    ranges, sizes = {"height": (1, 20), "width": (1, 30)}, [(1, 1), (20, 30), (3, 17)]
    check_sizes(build, ranges, sizes, runnable("x86-64-avx2"), tmp_path)
    assert copies(tmp_path) == []


def tangle(rng):
    """Layers, slices and concats that read any earlier tensors."""
    problem = Problem(rng)
    tensors = [image(problem, pick(rng, 1, 2), pick(rng, 3, 9, 50), pick(rng, 5, 16, 23), 16)]

    def grow(x):
        height, count = shape_of(x)[1::2]
        alike = [y for y in tensors if shape_of(y)[1] == height]
        same = [y for y in tensors if shape_of(y) == shape_of(x)]
        start, outputs = int(rng.integers(count - 15)), pick(rng, 16, 17, 24, 32, 64, 80)
        return pick(
            rng,
            *[lambda: layer(problem, x, outputs, pick(rng, 1, 1, 3))] * 3,
            *[lambda: op.concat([pick(rng, *alike), x, pick(rng, *alike)][pick(rng, 0, 1) :], 3)]
            * 3,
            *[lambda: channels(problem, x, start, int(rng.integers(start + 15, count)) + 1)] * 2,
            lambda: layer(problem, x, count, 3, groups=count),
            lambda: added(problem, x, pick(rng, *same)),
            lambda: op.nn.max_pool2d(x, (3, 3), padding=(1, 1, 1, 1), layout="NHWC"),
            lambda: op.concat([x, pick(rng, *same)], 1),
            lambda: op.strided_slice(x, [1], [height // 2], [height], [1]),
        )()

    for _ in range(12):
        narrow = [x for x in tensors if shape_of(x)[3] < 200]
        tensors.append(problem.emit(grow(pick(rng, *narrow[-3:]))))
    outputs = {"last": tensors[-1], "other": pick(rng, *tensors[6:])}
    return problem.module(outputs), problem.arrays


@pytest.mark.slow
@pytest.mark.parametrize("seed", ROUNDS)
@pytest.mark.parametrize("name", ["host", "aarch64-i8mm"])
def test_random_tangles_equal_the_reference(name, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng([seed, *name.encode()])
    monkeypatch.setattr(depth_first, "_TRAFFIC", 10**5)
    if seed % 2:
        choose_at_random(rng, monkeypatch)
    check([tangle(rng), tangle(rng)], replace(runnable(name), l2_bytes=2**17), tmp_path)


@pytest.mark.parametrize(
    ("bounds", "names"),
    [
        ([(0, 2), (2, 6)], ["concat"]),
        ([(1, 2), (2, 3), (3, 5)], ["strided_slice", "concat"]),
        ([(2, 6), (0, 2)], ["strided_slice", "strided_slice", "concat"]),
    ],
)
def test_adjacent_slices_are_joined(bounds, names):
    def joined(x, y):
        return op.concat([*(op.strided_slice(x, [1], [a], [b], [1]) for a, b in bounds), y], 1)

    module, inputs = of_arrays(joined, *np.arange(36, dtype="uint8").reshape(2, 3, 6))
    assert run_time_ops(checked(join_slices(), module, *inputs)) == names
