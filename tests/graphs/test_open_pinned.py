"""Small graphs with run-time sizes that once were refused, crashed or got a wrong answer."""

import numpy as np
import pytest

import qcompile
from qcompile.targets import find_target
from tests import onnx_models, tflite_models
from tests.graphs.fences import fenced_device
from tests.onnx_models import random_array, run_onnxruntime
from tests.tflite.checks import assert_close, interpret


def _assert_as_onnx_runtime(b, y, dtype, shapes, folder, lsbs=0, target="host", **dims):
    """The model's one input is "x"."""
    qcompile.compile(b.save(folder / "m.onnx", y), folder / "m.so", target=target, dims=dims)
    with fenced_device(find_target(target)) as device:
        model = device.load(folder / "m.so", threads=1)
        for shape in shapes:
            feeds = {"x": random_array(np.random.default_rng(0), shape, dtype)}
            expected = run_onnxruntime(b.model(y), feeds, fuse=False)[y]
            assert_close(model.run(feeds)[y], expected, lsbs, label=str(shape))


def test_a_sum_over_rows_that_are_padded_to_whole_vectors(tmp_path):
    b = onnx_models.ModelBuilder()
    x = b.dequantize(b.input("x", ["rows", "width"], "uint8"), 0.1, np.uint8(3))
    y = b.quantize(b.node("ReduceMean", x, [1]), 0.12, np.uint8(0))
    shapes = [(40, 30), (3, 32), (17, 66)]
    _assert_as_onnx_runtime(b, y, "uint8", shapes, tmp_path, 1, rows="1..40", width="30..66")


@pytest.mark.slow
def test_a_depthwise_layer_on_an_image_narrower_than_its_window(tmp_path):
    """The window is wider than high, so a word holds taps of one row."""
    b, zero = onnx_models.ModelBuilder(), np.int8(0)
    x = b.input("x", [1, 7, 6, "width"], "uint8")
    w = random_array(np.random.default_rng(0), [7, 1, 3, 4], "int8")
    operands = x, 0.02, np.uint8(5), w, 0.01, zero, 0.3, np.uint8(128)
    y = b.node("QLinearConv", *operands, group=7, pads=[1, 1, 1, 2])
    shapes = [(1, 7, 6, width) for width in (1, 2, 3, 40)]
    _assert_as_onnx_runtime(b, y, "uint8", shapes, tmp_path, 0, "aarch64-dotprod", width="1..40")


@pytest.mark.slow
def test_a_tile_whose_guards_spell_one_bound_in_two_ways(tmp_path):
    b, rng = onnx_models.ModelBuilder(), np.random.default_rng(0)
    x = b.input("x", [1, 65, "height", "width"])
    y = b.node("Conv", x, random_array(rng, [65, 1, 3, 3]), strides=[2, 1], group=65)
    shapes = [(1, 65, 3, 3), (1, 65, 35, 34)]
    _assert_as_onnx_runtime(b, y, "float32", shapes, tmp_path, height="3..35", width="3..35")


def test_a_pool_rereads_its_result_from_a_concat_along_the_width(tmp_path):
    """At a fixed size the result is a view, and the second result's vectors stop at its gaps."""
    b = onnx_models.ModelBuilder()
    x = b.input("x", [2, 6, 3, "width"])
    pooled = b.node("Abs", b.node("AveragePool", x, kernel_shape=[2, 2]))
    negated = b.node("MaxPool", b.node("Neg", pooled), kernel_shape=[1, 2])
    y = b.node("Concat", pooled, negated, axis=3)
    _assert_as_onnx_runtime(b, y, "float32", [(2, 6, 3, 4)], tmp_path, width=4)


def test_a_transpose_whose_rows_typically_have_one_element(tmp_path):
    b = onnx_models.ModelBuilder()
    y = b.node("Transpose", b.input("x", ["rows", 16]), perm=[1, 0])
    _assert_as_onnx_runtime(b, y, "float32", [(1, 16), (2, 16)], tmp_path, rows="1..2")


def _assert_exactly_as_litert(content, ranges, shapes):
    """In NumPy, since these faults were the frontend's."""
    rng = np.random.default_rng(0)
    for shape in shapes:
        feeds = {name: random_array(rng, shape, "int8") for name in ranges}
        actual = interpret(
            content, feeds, shapes={k: [v] for k, v in ranges.items()}, rounding="tflite"
        )
        for name, expected in tflite_models.LiteRT(content).run(feeds).items():
            assert_close(actual[name], expected, label=f"{name} {shape}")


def test_two_tflite_inputs_meet_with_litert_rounding():
    b = tflite_models.ModelBuilder()
    inputs = [b.input(name, [-1, 8], "int8", 0.02, -7) for name in "ab"]
    outputs = [b.op(op, inputs, b.tensor("int8", 0.05, shape=[-1, 8])) for op in ("ADD", "MUL")]
    _assert_exactly_as_litert(b.model(*outputs), dict.fromkeys("ab", ("1..9", 8)), [(1, 8), (9, 8)])


def test_a_mean_over_open_axes_with_litert_rounding():
    b = tflite_models.ModelBuilder()
    x = b.input("x", [1, -1, -1, 40], "int8", 0.02, -7)
    outputs = [
        b.op("MEAN", [x, axes], b.tensor("int8", scale, 3), keep_dims=True)
        for axes in ([1, 2], [2])
        for scale in (0.0007, 0.02, 0.037)
    ]
    shapes = [(1, *sides, 40) for sides in [(1, 1), (1, 2), (3, 5), (4, 8), (31, 33)]]
    _assert_exactly_as_litert(b.model(*outputs), {"x": (1, "1..40", "1..40", 40)}, shapes)


def test_resizing_a_single_row_only_repeats_it():
    b = tflite_models.ModelBuilder()
    x, size = b.input("x", [1, -1, 3, 40], "float32"), [7, 3]
    y = b.op("RESIZE_BILINEAR", [x, size], b.tensor("float32"), half_pixel_centers=True)
    row = random_array(np.random.default_rng(0), (1, 1, 3, 40))
    (found,) = interpret(b.model(y), {"x": row}, shapes={"x": [(1, "1..9", 3, 40)]}).values()
    np.testing.assert_array_equal(found, row.repeat(7, 1))
