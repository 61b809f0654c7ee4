import inspect

import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.errors import CompileError
from qcompile.graph import GraphBuilder, constant
from qcompile.lowering.pipeline import lower
from qcompile.passes.common_subexpressions import merge_common_subexpressions
from qcompile.targets import find_target
from tests.ops.problems import Problem
from tests.reference import INEXACT
from tests.schedules.harness import TARGETS, check, run, runnable, side_by_side
from tests.schedules.layers import of_arrays, real
from tests.tiers import tiered

RNG = np.random.default_rng(0)
SPECIAL = np.float32(
    [np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -2.5, 2**23 - 0.5, 2**23 + 1, 1e-30, 3]
)
ELEMENTWISE = [n for n, each in ops.DEFINITIONS.items() if each.element and n.startswith("relax.")]


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def bytes_(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def elementwise(name):
    """The op on all pairs of special values."""
    function = getattr(op, name.removeprefix("relax."))
    a, b = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
    if name == "relax.astype":
        return of_arrays(lambda x: function(x, "int32"), a)
    if name == "relax.where":
        return of_arrays(function, a < b, a, b)
    operands = [a > 0, b > 0] if "logical" in name else [a, b]
    if "bitwise" in name or "shift" in name:
        operands = [bytes_(121).astype("int32"), bytes_(121).astype("int32") % 8]
    return of_arrays(function, *operands[: len(inspect.signature(function).parameters)])


@pytest.mark.parametrize("target", tiered(TARGETS, ["x86-64-avx2", "aarch64-neon"]))
def test_elementwise_ops_on_special_values(target, tmp_path):
    exact = [elementwise(name) for name in ELEMENTWISE if name not in INEXACT]
    check(exact, runnable(target), tmp_path)


@pytest.mark.slow
def test_transcendental_ops_are_vectorized_and_alike_on_all_targets(tmp_path):
    module, inputs = side_by_side([elementwise(name) for name in ELEMENTWISE if name in INEXACT])
    first, *others = (run(module, inputs, runnable(name), tmp_path)[0] for name in TARGETS)
    for outputs in others:
        np.testing.assert_equal(outputs, first)


def test_fusing_cancels_nothing(tmp_path):
    large, nan = np.float32([1e9] * 20), np.float32([np.nan, np.inf] * 10)
    problems = [
        of_arrays(lambda a, b: op.subtract(op.add(a, b), b), floats(20), large),
        of_arrays(lambda a: op.subtract(a, a), nan),
        of_arrays(lambda a: op.equal(a, a), nan),
        of_arrays(lambda a, b: op.subtract(op.where(op.less(a, a), a, b), b), floats(20), nan),
        of_arrays(lambda a, b, c: op.add(op.multiply(a, b), c), *floats(3, 999)),
    ]
    check(problems, runnable("host"), tmp_path)


def test_a_long_chain_is_a_few_kernels(tmp_path):
    def chain(start):
        x = start
        for _ in range(20):
            x = op.abs(op.maximum(op.subtract(x, constant(0.25, "float32")), op.negative(start)))
        return x

    assert len(check([of_arrays(chain, floats(100))], runnable("host"), tmp_path)) < 30


def movement_and_reductions():
    def permuted(array, axes):
        return of_arrays(lambda x: op.permute_dims(x, axes), array)

    picks = constant([3, 0, 0, 2], "int32")
    return [
        permuted(bytes_(1, 3, 50, 37), [0, 2, 3, 1]),
        permuted(bytes_(2, 19, 21, 45), [0, 3, 1, 2]),
        permuted(floats(301, 7), [1, 0]),
        permuted(bytes_(260, 333), [1, 0]),
        permuted(bytes_(30, 2, 29), [0, 2, 1]),
        of_arrays(lambda x: op.permute_dims(real(x, 0.5, np.uint8(3)), [1, 0]), bytes_(21, 5)),
        of_arrays(lambda x, y: op.add(op.permute_dims(x), y), floats(18, 9), floats(9, 18)),
        of_arrays(lambda *x: op.concat(x, -1), *(bytes_(5, n) for n in (1, 70, 0, 17))),
        of_arrays(lambda *x: op.concat(x, 0), floats(33, 2), floats(9, 2)),
        of_arrays(lambda *x: op.concat(x, 1), bytes_(40, 1), bytes_(40, 2)),
        of_arrays(lambda x: op.nn.pad(x, [1, 2, 3, 70], pad_value=9), bytes_(6, 67)),
        of_arrays(lambda x: op.nn.pad(x, [1, 2, 0, 1], pad_value=9), bytes_(40, 2)),
        of_arrays(lambda x: op.strided_slice(x, [0, 1], [1, 90], [5, 2], [2, -3]), floats(6, 99)),
        of_arrays(lambda x: op.take(x, picks, axis=0), bytes_(4, 130)),
        of_arrays(lambda x: op.take(x, picks, axis=1), bytes_(30, 4)),
        of_arrays(lambda x: op.sum(x, -1, keepdims=True), floats(300, 131)),
        of_arrays(lambda x: op.sum(x, [1, 2]), floats(2, 7, 7, 70)),
        of_arrays(op.min, floats(77, 500)),
        of_arrays(lambda x: op.max(x, keepdims=True), np.arange(5000).astype("int16")),
        of_arrays(op.min, floats(7, 500)),
        of_arrays(op.sum, floats(0)),
        of_arrays(lambda x: op.sum(x, 0), floats(0, 9)),
        of_arrays(lambda x: op.argmax(x, -1), bytes_(90, 21)),
    ]


@pytest.mark.parametrize("target", tiered(TARGETS, ["x86-64-avx512vnni", "armv7"]))
def test_movement_and_reductions(target, tmp_path):
    check(movement_and_reductions(), runnable(target), tmp_path)


def short_rows():
    def permuted(array, axes=(1, 0), then=lambda x: x):
        return of_arrays(lambda x: then(op.permute_dims(x, axes)), array)

    def ties(*shape, dtype="uint8"):
        return RNG.choice([0, 127, 128, 255], shape).astype(dtype)

    def rescaled(x, offset):
        shifted = op.sqrt(op.abs(op.subtract(real(x, 0.3, np.uint8(9)), offset)))
        return ops.quantize(shifted, constant(0.1, "float32"), constant(3, "int8"))

    table, picks = constant(bytes_(256)), constant([4, 0, 0], "int32")
    return [
        permuted(bytes_(2, 45, 3), [0, 2, 1], lambda x: real(x, 0.5, np.uint8(3))),
        permuted(bytes_(35, 11)),
        permuted(floats(9, 30)),
        permuted(bytes_(5, 43)),
        permuted(bytes_(19, 40).astype("int16")),
        of_arrays(rescaled, bytes_(7, 11, 3), floats(3)),
        of_arrays(rescaled, bytes_(37, 17), floats(37, 1)),
        of_arrays(lambda x: op.take(x, picks, axis=1), bytes_(50, 5)),
        of_arrays(lambda x: op.sum(x, -1), floats(70, 6)),
        of_arrays(lambda x: op.max(x, [0, 2]), bytes_(3, 70, 5)),
        of_arrays(lambda x: op.argmax(x, -1), ties(23, 21, dtype="int8")),
        of_arrays(lambda x: op.argmin(x, -1), ties(70, 2)),
        of_arrays(lambda x: op.argmin(x, -1), ties(9, 256, dtype="int8")),
        of_arrays(lambda x: op.argmax(x, 0, keepdims=True), ties(300, 17)),
        of_arrays(lambda x: op.argmax(x, -1), ties(5, 45, dtype="float32")),
        of_arrays(lambda *x: op.concat(x, 1), *(bytes_(2, n, 5, 2) for n in (13, 1, 30))),
        of_arrays(lambda x: op.nn.pad(x, [1, 2, 3, 1, 0, 0], pad_value=9), bytes_(3, 30, 5)),
        of_arrays(lambda x: op.take(x, picks, axis=0), floats(5, 9, 7)),
        of_arrays(lambda x: op.sum(x, 0), floats(4, 9, 7)),
        of_arrays(lambda x: ops.lookup(x, table), RNG.permutation(316).astype("uint8")),
        of_arrays(lambda x: ops.lookup(x, table), bytes_(30).astype("int8")),
        of_arrays(lambda x, y: ops.lookup(op.add(x, y), table), bytes_(70, 3), bytes_(3)),
    ]


@pytest.mark.parametrize("target", tiered(TARGETS, ["x86-64-avx2", "aarch64-dotprod"]))
def test_short_rows(target, tmp_path):
    check(short_rows(), runnable(target), tmp_path)


@pytest.mark.parametrize("function", [op.abs, op.permute_dims, op.max])
def test_a_tensor_too_large_to_index_is_refused(function):
    builder = GraphBuilder()
    module = builder.module({"y": function(builder.input("x", (2**16, 2**15), "int8"))})
    with pytest.raises(CompileError, match="2,147,483,648 elements"):
        lower(module, runnable("host"), 1, [])


def test_scalar_paths_are_named(tmp_path):
    table, picks = constant(np.arange(256)), constant([3, 0, 0, 2], "int32")
    problems = [
        of_arrays(lambda x: op.strided_slice(x, [0], [0], [3001], [5]), bytes_(3001)),
        of_arrays(lambda x: ops.lookup(x, table), bytes_(2000)),
        of_arrays(lambda x: op.take(x, picks, axis=1), bytes_(300, 40)),
        of_arrays(lambda x: op.take(x, picks, axis=1), bytes_(300, 4)),
        of_arrays(lambda x: op.take(x, picks, axis=0), bytes_(4, 300)),
        of_arrays(lambda x: op.argmax(x, -1), bytes_(90, 21)),
    ]
    reasons = [layer.scalar for layer in check(problems, runnable("host"), tmp_path)]
    assert ["stride" in reasons[0], "wider" in reasons[1], "gathers" in reasons[2]] == [True] * 3
    assert not any(reasons[3:])


def reductions_along_rows():
    def normalized(x, gain):
        size = constant(x.ty.shape[-1].value, "float32")
        centered = op.subtract(x, op.divide(op.sum(x, -1, keepdims=True), size))
        spread = op.sqrt(op.max(op.abs(centered), -1, keepdims=True))
        return op.multiply(op.divide(centered, spread), gain)

    def with_spread(x):
        problem = Problem(None)
        x = problem.emit(op.abs(problem.given(x)))
        spread = problem.emit(op.max(x, -1, keepdims=True))
        return problem.module({"spread": spread, "y": op.divide(x, spread)}), problem.arrays

    problems = [
        of_arrays(normalized, floats(2, 70, 384), floats(384)),
        of_arrays(normalized, floats(7, 45), floats(7, 1)),
        of_arrays(normalized, floats(1001), floats(1001)),
        of_arrays(lambda x: op.sum(real(x, 0.3, np.uint8(9)), -1, keepdims=True), bytes_(5, 99)),
        with_spread(floats(33, 50)),
        of_arrays(normalized, floats(3, 67, 3), floats(3)),
        of_arrays(normalized, floats(2, 9, 7), floats(9, 1)),
        of_arrays(normalized, floats(1, 10), floats(10)),
        with_spread(floats(41, 2)),
        of_arrays(lambda x: op.max(op.multiply(constant(2, "float32"), x), 1, True), floats(3, 40)),
    ]
    module, inputs = side_by_side(problems)
    return merge_common_subexpressions()(module), inputs


@pytest.mark.parametrize("target", tiered(TARGETS, ["x86-64-avx512vnni", "aarch64-neon"]))
def test_reductions_along_rows_are_one_kernel(target, tmp_path):
    layers = check([reductions_along_rows()], runnable(target), tmp_path)
    assert [layer.method for layer in layers] == ["rows"] * 10


def test_armv7s_lane_by_lane_floats_are_named():
    layers = []
    for array in floats(2000), bytes_(2000):
        lower(of_arrays(op.add, array, array)[0], find_target("armv7"), 1, layers)
    assert ["subnormals" in layer.scalar for layer in layers] == [True, False]
