import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.graph import constant, dims, shape_of
from qcompile.lowering.pipeline import lower
from qcompile.passes.hoist_argmax import hoist_argmax
from qcompile.schedules.cpu.reductions import strip_ranking
from qcompile.schedules.cpu.reductions.contenders import find_contenders
from qcompile.targets import find_target
from tests.ops.problems import Problem
from tests.passes.graphs import checked, run_time_ops
from tests.schedules.harness import check, check_sizes, runnable
from tests.schedules.layers import of_arrays, real
from tests.tiers import tiered

RNG = np.random.default_rng(0)
WIDTHS = "x86-64-avx512vnni", "aarch64-neon", "armv7"
SCALE = np.float32(0.18857865)


def resized(rng, x, axis, outputs, taps=2, dtype="float32"):
    """Weights in quarters put many values on the ties of a quantize."""
    sources = rng.integers(-1, dims.greatest(shape_of(x)[axis]) + 1, (outputs, taps))
    weights = rng.integers(-1, 4, (outputs, taps)) / (4 if dtype == "float32" else 1)
    return ops.resample(x, constant(sources, "int32"), constant(weights, dtype), axis=axis)


def quantized(x, zero, scale=SCALE):
    return ops.quantize(x, constant(scale, "float32"), constant(zero))


def segmentation(shape, rows, classes, position, ending, *, taps=2, keepdims=False, source="bytes"):
    problem, zero = Problem(RNG), np.uint8(34)
    if source == "floats":
        special = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e30, -1e30, SCALE, 3 * SCALE])
        x = problem.given(RNG.choice(special, shape))
    else:
        x = problem.given(RNG.choice(np.uint8([0, 1, 2, 33, 34, 35, 36, 254, 255]), shape))
    x = problem.emit(real(x, SCALE, zero)) if source == "bytes" else x
    y = problem.emit(
        resized(RNG, x, rows, 23, taps, "int32" if source == "integers" else "float32")
    )
    return problem.finish(op.astype(position(ending(y), classes, keepdims), "int32"))


def regions(position, zero):
    """A linear resize of logits with clear winners, near ties, saturation and special values."""
    x = RNG.normal(size=(9, 100, 6)).astype(np.float32) * SCALE / 4
    x[:4, :, 4] += 2 if position is op.argmax else -2
    x[:2, 40:70, 2] = x[:2, 40:70, 4] + RNG.normal(size=(2, 30)) * SCALE
    x[2:, 70:] *= 5000
    x[6:, 32:64] -= 100
    x[:4, 16, 1], x[1, 90, 5], x[2, 75, 4] = np.nan, np.inf, -np.inf
    at = np.arange(131) / 16.3
    sources, weights = at[:, None] + [0, 1], np.stack([1 - at % 1, at % 1], 1)

    def labels(x):
        y = ops.resample(x, constant(sources, "int32"), constant(weights, "float32"), axis=0)
        return position(y if zero is None else quantized(y, zero), 2)

    return of_arrays(labels, x)


@pytest.mark.parametrize("target", tiered(["x86-64-avx2", *WIDTHS], ["x86-64-avx2"]))
def test_classes_that_cannot_win_are_skipped(target, tmp_path, monkeypatch):
    searches = []
    monkeypatch.setattr(
        strip_ranking, "find_contenders", lambda *a: searches.append(a) or find_contenders(*a)
    )
    problems = [regions(f, zero) for f in (op.argmax, op.argmin) for zero in (None, np.int8(5))]
    check(problems, runnable(target), tmp_path)
    assert len(searches) == len(problems)


def cases():
    unsigned, signed = (lambda y, z=z: quantized(y, z) for z in (np.uint8(34), np.int8(-100)))
    gains = constant(RNG.normal(size=5), "float32")
    for position in op.argmax, op.argmin:
        yield segmentation((1, 5, 45, 21), 1, 3, position, unsigned)
        yield segmentation((2, 4, 9, 3), 1, -1, position, signed, source="floats")
        yield segmentation((1, 2, 4, 33), 2, 1, position, lambda y: y, source="floats")
    yield segmentation(
        (1, 19, 4, 300),
        2,
        3,
        op.argmax,
        lambda y: quantized(y, np.int8(3), 0.25),
        taps=4,
        keepdims=True,
    )
    yield segmentation((1, 3, 17, 6), 3, 1, op.argmax, lambda y: real(signed(y), 0.5, np.int8(1)))
    yield segmentation((3, 16, 5), 0, 2, op.argmax, lambda y: quantized(y * gains, np.int16(7)))
    yield segmentation((3, 16, 1), 0, 2, op.argmin, lambda y: quantized(y, np.int8(7), -SCALE))
    yield segmentation(
        (3, 35, 7), 0, 2, op.argmax, lambda y: op.astype(y, "uint8"), source="integers"
    )


@pytest.mark.parametrize(
    ("target", "count"),
    [("x86-64-avx2", 3), *(pytest.param(t, None, marks=pytest.mark.slow) for t in WIDTHS)],
)
def test_the_resized_tensor_is_not_stored(target, count, tmp_path):
    problems = list(cases())[:count]
    layers = check(problems, runnable(target), tmp_path)
    assert [layer.method[:11] for layer in layers] == ["resized arg"] * len(problems)


@pytest.mark.slow
def test_run_time_sizes(tmp_path):
    def build(rng, images, height, width):
        problem, shape = Problem(rng), (images, height, width, 5)
        sources, weights = rng.integers(0, 9, (20, 2)), rng.random((20, 2))
        if dims.is_static(*shape):
            x = problem.given(rng.normal(size=shape).astype("float32"))
        else:
            x = problem.input("x", shape, "float32")
        y = ops.resample(x, constant(sources, "int32"), constant(weights, "float32"), axis=1)
        return [problem.finish(op.argmax(quantized(y, np.uint8(100)), 3))]

    ranges = {"images": (1, 2), "height": (1, 9), "width": (1, 70)}
    sizes = (1, 1, 1), (2, 9, 70), (1, 4, 15), (2, 3, 33)
    (layer,) = check_sizes(build, ranges, sizes, runnable("x86-64-avx2"), tmp_path)
    assert layer.method == "resized argmax"


def test_a_resized_tensor_that_is_needed_is_stored():
    problem, layers = Problem(RNG), []
    y = problem.emit(resized(RNG, problem.given(np.zeros((3, 16, 5), "float32")), 0, 8))
    module = problem.module({"logits": y, "labels": op.argmax(y, 2)})
    lower(module, find_target("x86-64-avx2"), 1, layers)
    assert [layer.op for layer in layers] == ["resample", "argmax"]


@pytest.mark.parametrize(("classes", "keepdims"), [(0, False), (0, True), (-1, False)])
def test_nearest_resizes_move_positions(classes, keepdims):
    def labels(x):
        for axis in 1, 2:
            x = op.take(x, constant(np.arange(8) // 2, "int32"), axis=axis)
        return op.argmax(real(x, 0.5, np.uint8(3)), classes, keepdims)

    module, inputs = of_arrays(labels, RNG.integers(0, 4, (5, 4, 4, 6), np.uint8))
    names = run_time_ops(checked(hoist_argmax(), module, *inputs))
    assert names == ["dequantize", "argmax", "astype", "take", "take", "astype"]


def test_a_take_stays_before_an_operand_that_varies_along_it():
    def labels(x):
        rows = constant(RNG.normal(size=(8, 1)), "float32")
        return op.argmax(op.take(x, constant(np.arange(8) // 2, "int32"), axis=0) * rows, 1)

    module, inputs = of_arrays(labels, RNG.normal(size=(4, 6)).astype("float32"))
    assert run_time_ops(checked(hoist_argmax(), module, *inputs)) == ["take", "multiply", "argmax"]
