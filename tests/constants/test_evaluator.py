"""The evaluator against the NumPy reference and the kernel of every op, and on large arrays."""

import cProfile

import numpy as np
import pytest
from tvm import relax, tirx

import qcompile
from qcompile import ops
from qcompile.codegen import write_library
from qcompile.graph import GraphBuilder, bindings_of, constant, op_name, operands_of, value_of
from qcompile.graph.bodies import CONTROL_OPS
from qcompile.graph.evaluation import evaluate_op, fold
from qcompile.graph.interpreter import map_elements
from qcompile.graph.scalars import NotInterpretable
from qcompile.lowering.pipeline import lower
from qcompile.ops import fixed_point, gates
from qcompile.ops.eight_bit.declaration import PREFIX
from qcompile.ops.indexed import COMBINATIONS
from qcompile.ops.movement import SIZED_PAD, SIZED_SLICE
from qcompile.ops.quantization import centered_product, scale_by_product, weighted_sum
from qcompile.ops.resampling import FILTER_WEIGHTS
from qcompile.targets import find_target
from tests import reference
from tests.constants.checks import FLOAT_CONTRACTIONS, assert_same
from tests.onnx_models import random_array
from tests.ops.test_float import SPECIAL

op = relax.op
RNG = np.random.default_rng(0)
ANY_BITS = random_array(RNG, 30, "uint32").view(np.float32)
FLOATS = np.concatenate([SPECIAL, ANY_BITS, RNG.normal(0, 9, 30), np.arange(-4, 4) / 2], dtype="f")
INTEGERS = np.int32([0, 1, -1, 7, -7, 33, 2**31 - 1, -(2**31), *random_array(RNG, 20, "int32")])
BYTES = np.arange(-128, 128, dtype=np.int8)
IMAGE = random_array(RNG, (2, 4, 5, 37))
WITH_NAN = np.where(IMAGE > 2, np.float32(np.nan), IMAGE)
WINDOW = {"strides": (1, 2), "padding": (1, 0, 0, 2)}


def f32(value):
    return constant(value, "float32")


def i32(value):
    return constant(value, "int32")


def i8(value):
    return constant(value, "int8")


def named(names, *operands):
    return [getattr(op, name)(*operands) for name in names.split()]


def float_pairs(a, b):
    names = "add subtract multiply divide maximum minimum power equal not_equal less less_equal"
    return [
        *named(f"{names} greater greater_equal atan2", a, b),
        ops.fmod(a, b),
        ops.floor_divide(a, b),
    ]


def floats(x):
    names = "negative abs sign floor ceil round sqrt exp log sigmoid tanh erf sin cos isnan"
    casts = [op.astype(x, dtype) for dtype in ("bool", "uint8", "int32", "int64", "uint64")]
    return [*named(names, x), *casts]


def integer_pairs(a, b):
    names = "add subtract multiply divide maximum minimum left_shift right_shift bitwise_and"
    names += " bitwise_or bitwise_xor"
    return [*named(names, a, b), *named("negative abs sign", b), op.astype(b, "float32")]


def logic(a, b):
    both = named("logical_and logical_or logical_xor equal", a, b)
    return [*both, op.logical_not(a), op.where(a, f32(1), f32([2, 3]))]


def roundings(x, n):
    return [
        ops.quantize(x, f32(0.5), i8(3)),
        ops.quantize_away(x, i8(-3)),
        ops.requantize(n, f32(3e-8), i8(1)),
        ops.dequantize(n, f32(0.1), i32(5)),
        ops.hybrid_zero_point(f32([-1, -0.3, 0]), f32([1, 2, 5])),
        scale_by_product(n, f32(0.3), f32(7e-3)),
        ops.fake_quant(x, f32(-1.3), f32(7)),
        ops.box_center(x, f32(10), f32(0.3), f32(0.6)),
        ops.box_half_size(f32(IMAGE[0, 0]), f32(5), f32(0.3)),
        ops.widen_half(constant(np.arange(0, 2**16, 61), "uint16")),
        ops.widen_half(constant(np.arange(0, 2**16, 61), "uint16"), "bfloat16"),
        ops.narrow_half(x),
        ops.narrow_half(x, "bfloat16"),
    ]


def fixed(n, q):
    term, short = fixed_point.Term(3, 20, 1_234_567_891, 2), i32(np.arange(-(2**15), 2**15, 99))
    return [
        fixed_point.fraction_product(n, i32(1_234_567_891)),
        fixed_point.rounded_product(n, i32(12_345), i32(15)),
        fixed_point.rounding_shift(n, i32([[1], [5], [31]])),
        fixed_point.leading_zeros(n),
        fixed_point.requantize_fixed(short, i32(1_234_567_891), i32(9), i8(2), i32(257), i32(255)),
        fixed_point.requantize_float64(n, constant(5e-8, "float64"), i8(0)),
        fixed_point.combine(q, q, "add", term, fixed_point.Term(-9)),
        gates.gate_logistic(short),
        gates.gate_tanh(short, 3),
        weighted_sum(i32(77), i32(9), q, i32(-700), dtype="int8"),
        centered_product(q, i8(-128), q, i8(127)),
        ops.lookup(q, f32(np.arange(256))),
    ]


def reductions(x, with_nan, n):
    totals = [op.sum(x, [3]), op.sum(x, [1, 3], True), op.sum(x, [0, 1]), op.prod(x, [3])]
    min_max = [*named("max min", with_nan, [3]), *named("argmax argmin", with_nan, 1)]
    return [*totals, *min_max, op.max(x), *named("sum prod max", n), op.argmax(n, 0)]


def layers(x, q):
    kernel, matrix = random_array(RNG, (2, 2, 3, 37), "int8"), random_array(RNG, (37, 3), "int8")
    return [
        ops.conv2d(q, i8(kernel), i8(5), i8(-2), **WINDOW),
        op.nn.conv2d(x, f32(kernel / 128), data_layout="NHWC", kernel_layout="OHWI", **WINDOW),
        ops.matmul(q, i8(matrix), i8(5), i8([[1, -2, 3]])),
        op.matmul(x, f32(matrix / 128)),
        *(ops.sum_pool(x, f32(0), size=size, **WINDOW) for size in ((2, 3), (3, 4))),
        *(op.nn.max_pool2d(x, size, layout="NHWC", **WINDOW) for size in ((2, 3), (3, 4))),
        ops.resample(x, i32([[0, 1], [3, 2]]), f32([[0.3, 0.7], [0.9, 0.1]]), axis=1),
    ]


def movement(x, rows):
    return [
        op.reshape(x, (8, 185)),
        op.broadcast_to(rows, (3, 2, 40)),
        op.permute_dims(x, [2, 0, 3, 1]),
        op.strided_slice(x, [1, 3], [1, -1], [9, -99], [1, -2]),
        op.concat([x, x], 1),
        op.nn.pad(rows, [0, 1, 2, 3], pad_value=1.5),
        op.take(x, constant([[3, 0], [-5, 2**40]], "int64"), 1),
        *(ops.top_positions(rows, 40, largest) for largest in (False, True)),
    ]


def indexed(x, draw):
    rows = i32(np.arange(40).reshape(4, 10) % 7 - 1)
    updates = f32(IMAGE.reshape(4, 10, 37))
    return [
        ops.blend_rows(f32(IMAGE[0, 0]), rows, f32(IMAGE[1, :, 0, :10])),
        *(ops.scatter(x, rows, updates, combine) for combine in COMBINATIONS),
        *(ops.cumulate(x, combine) for combine in ("add", "multiply")),
        ops.random_bits(draw, 9, (2**32 - 1, 7)),
    ]


GROUPS = {
    "indexed": (indexed, WITH_NAN[1], np.array(5, "uint32")),
    "floats": (floats, FLOATS),
    "float pairs": (float_pairs, FLOATS[:, None], FLOATS),
    **{
        dtype: (integer_pairs, INTEGERS.astype(dtype)[:, None], INTEGERS.astype(dtype))
        for dtype in ("int8", "int32", "uint64")
    },
    "logic": (logic, np.array([[False], [True]]), np.array([False, True])),
    "roundings": (roundings, FLOATS, INTEGERS),
    "fixed point": (fixed, INTEGERS, BYTES),
    "reductions": (reductions, IMAGE, WITH_NAN, INTEGERS[1:] | 1),
    "layers": (layers, IMAGE, random_array(RNG, IMAGE.shape, "int8")),
    "movement": (movement, IMAGE, FLOATS.reshape(2, 40)),
}


def module_of(group):
    (build, *inputs), graph = GROUPS[group], GraphBuilder()
    results = build(*(graph.input(f"x{i}", x.shape, x.dtype.name) for i, x in enumerate(inputs)))
    return graph.module({f"y{i}": result for i, result in enumerate(results)}), inputs


def calls_of(module):
    return [call for _, call in bindings_of(module["main"]) if op_name(call)]


def test_no_op_is_missed():
    """The eight-bit family is tested through its converters. So is attention.

    Suppression is left to its kernel.
    """
    tested = {op_name(call) for group in GROUPS for call in calls_of(module_of(group)[0])}
    others = {name for name in ops.DEFINITIONS if name.startswith(PREFIX)} | {
        ops.ALIGN_REGIONS,
        ops.SUPPRESS,
    }
    others |= {ops.SIZES, ops.ARANGE, SIZED_PAD, SIZED_SLICE}  # which are never constant
    others.add(FILTER_WEIGHTS)  # nor is this
    others |= {ops.SUPPRESS_EACH, ops.TRUE_POSITIONS}  # tested through their converters
    others |= {name for name, each in ops.DEFINITIONS.items() if not each.foldable}
    others |= {ops.ATTENTION, ops.APPEND, *CONTROL_OPS}
    assert tested | others == ops.DEFINITIONS.keys()


def assert_evaluates_to(module, inputs, results, inexact):
    known = dict(zip(module["main"].params, inputs, strict=True))
    for call, expected in zip(calls_of(module), results, strict=True):
        name, arrays = op_name(call), [known.get(x, value_of(x)) for x in operands_of(call)]
        found = evaluate_op(name, *arrays, **ops.DEFINITIONS[name].arguments(call))
        assert_same([found], [expected], name not in inexact, name)


@pytest.mark.parametrize("group", GROUPS)
def test_results_follow_the_reference(group):
    module, inputs = module_of(group)
    assert_evaluates_to(module, inputs, reference.evaluate(module, *inputs), reference.INEXACT)


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_results_have_the_bits_of_a_library(group, tmp_path):
    (module, inputs), target = module_of(group), find_target("host")
    write_library([lower(module, target.levels[0], 1, [])], target, tmp_path / "m.so")
    assert_evaluates_to(
        module, inputs, qcompile.load(tmp_path / "m.so")(*inputs), FLOAT_CONTRACTIONS
    )


@pytest.mark.parametrize("shape", [(100_003,), (3, 70_001), (700, 3, 31), (2, 3, 200, 90)])
def test_arrays_of_many_blocks(shape):
    x, row = random_array(RNG, shape), random_array(RNG, (1, *shape[1:]))
    n = random_array(RNG, shape, "int32")
    found = [
        evaluate_op("relax.subtract", row, x),
        evaluate_op("relax.max", x, axis=[-1], keepdims=False),
        evaluate_op("relax.sum", n, axis=[0], keepdims=True),
    ]
    assert_same(found, [row - x, np.asarray(x.max(-1)), n.sum(0, np.int32, keepdims=True)])


def test_a_long_float_sum_keeps_its_order():
    x = random_array(RNG, (70_000, 2))
    total = evaluate_op("relax.sum", x, axis=[0], keepdims=False)
    assert_same([total], [np.add.accumulate(x)[-1]])


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("name", ["sum", "prod", "max", "min"])
def test_a_long_reduction_takes_few_steps_in_python(name, dtype):
    x, profile = np.zeros((50_000, 2), dtype), cProfile.Profile()
    profile.runcall(evaluate_op, f"relax.{name}", -x, axis=None, keepdims=False)
    assert sum(entry.callcount for entry in profile.getstats()) < len(x)


def typed(call):
    graph = GraphBuilder()
    return graph.producer(graph.emit(call))


def test_what_is_left_to_kernels():
    small, large = (
        ops.sum_pool(f32([[[[1]]]]), f32(0), size=(n, n), padding=(n,) * 4) for n in (4, 999)
    )
    assert fold(typed(small)).sum() == 16
    assert fold(typed(large)) is None
    assert fold(typed(ops.dequantize(i8([1]), f32(0.5), i8(0)))) is None
    with pytest.raises(NotInterpretable, match="sin"):  # whose bits depend on the C library
        map_elements(tirx.sin, [FLOATS], {})
