"""Small graphs that once crashed or got a wrong answer."""

import numpy as np
import pytest

import qcompile
from tests import onnx_models, tflite_models
from tests.onnx_models import random_array, run_onnxruntime
from tests.tflite.checks import assert_close, compiled


def _assert_as_litert(builder, outputs, feeds, folder, rounding):
    """Only for graphs in which one layer rounds, so that no difference can grow."""
    content = builder.model(*outputs)
    expected = tflite_models.LiteRT(content).run(feeds)
    model, _ = compiled(content, folder, rounding=rounding)
    actual = model.run(feeds)
    for name in outputs:
        assert_close(actual[name], expected[name], lsbs=rounding == "fp32", label=name)


def _assert_as_onnx_runtime(builder, outputs, feeds, folder):
    qcompile.compile(builder.save(folder / "model.onnx", *outputs), folder / "model.so")
    expected = run_onnxruntime(builder.model(*outputs), feeds, fuse=False)
    actual = qcompile.load(folder / "model.so").run(feeds)
    for name in outputs:
        assert_close(actual[name], expected[name], label=name)


@pytest.mark.parametrize("rounding", ["fp32", "tflite"])
def test_padded_channels_join_a_residual(rounding, tmp_path):
    """As in BlazeFace."""
    rng, b, outputs = np.random.default_rng(0), tflite_models.ModelBuilder(), []
    feeds = {"wide": random_array(rng, [1, 4, 4, 28], "int8")}
    wide = b.input("wide", [1, 4, 4, 28], "int8", 0.06, 30)
    for zero in -128, 0, 5:
        feeds[name := f"narrow{zero}"] = random_array(rng, [1, 4, 4, 24], "int8")
        operands = [b.input(name, [1, 4, 4, 24], "int8", 0.02, zero), [[0, 0]] * 3 + [[0, 4]]]
        padded = b.op("PAD", operands, b.tensor("int8", 0.02, zero))
        outputs.append(b.op("ADD", [wide, padded], b.tensor("int8", 0.07)))
    _assert_as_litert(b, outputs, feeds, tmp_path, rounding)


def test_the_value_of_a_pad_is_not_folded_into_its_readers(tmp_path):
    rng, b = np.random.default_rng(0), onnx_models.ModelBuilder()
    feeds = {"real": random_array(rng, [3, 9]), "whole": random_array(rng, [3, 9], "int8")}
    real, whole = (b.input(name, x.shape, x.dtype) for name, x in feeds.items())
    outputs = [
        b.node(op, b.node("Pad", x, [0, 1, 0, 4], fill), **attributes)
        for x, fill, op, attributes in [
            (real, 0.0, "Reciprocal", {}),
            (real, -0.0, "Neg", {}),
            (real, 0.5, "Exp", {}),
            (real, -np.inf, "Sigmoid", {}),
            (whole, np.int8(-3), "Cast", {"to": 2}),
            (whole, np.int8(-128), "Abs", {}),
        ]
    ]
    _assert_as_onnx_runtime(b, outputs, feeds, tmp_path)


@pytest.mark.parametrize("rounding", ["fp32", "tflite"])
def test_a_tensor_minus_itself(rounding, tmp_path):
    b = tflite_models.ModelBuilder()
    feeds = {"x": np.arange(-128, 128, dtype=np.int8)}
    x = b.input("x", [256], "int8", 0.02, -7)
    outputs = [b.op(op, [x, x], b.tensor("int8", 0.03, 4)) for op in ("SUB", "SQUARED_DIFFERENCE")]
    _assert_as_litert(b, outputs, feeds, tmp_path, rounding)


def test_a_table_is_read_at_a_value_that_has_other_readers(tmp_path):
    rng, b = np.random.default_rng(0), tflite_models.ModelBuilder()
    feeds = {name: random_array(rng, [40, 33], "uint8") for name in "ab"}
    inputs = [b.input(name, [40, 33], "uint8", 0.05, 120) for name in feeds]
    total = b.op("ADD", inputs, b.tensor("uint8", 0.1, 128))
    gate = b.op("LOGISTIC", [total], b.tensor("uint8", 2**-8))
    gated = b.op("MUL", [total, gate], b.tensor("uint8", 0.05, 21))
    _assert_as_litert(b, [total, gated], feeds, tmp_path, "tflite")


@pytest.mark.parametrize("target", ["x86-64-avxvnni", "x86-64-avx512vnni"])
def test_a_strided_depthwise_layer_on_a_tiny_image_with_vnni(tmp_path, target):
    """LLVM's own passes break this kernel."""
    b, zero, rng = onnx_models.ModelBuilder(), np.int8(0), np.random.default_rng(0)
    x, w = b.input("x", [1, 3, 5, 2], "int8"), random_array(rng, [3, 1, 1, 1], "int8")
    operands = x, 0.02, np.int8(5), w, 0.01, zero, 0.09, zero
    y = b.node("QLinearConv", *operands, group=3, strides=[2, 2])
    qcompile.compile(b.save(tmp_path / "m.onnx", y), tmp_path / "m.so", target=target)
    try:
        model = qcompile.load(tmp_path / "m.so")
    except qcompile.LoadError as error:
        pytest.skip(f"it compiles, but {error}")
    feeds = {"x": random_array(rng, [1, 3, 5, 2], "int8")}
    expected = onnx_models.run_onnxruntime(b.model(y), feeds)[y]
    np.testing.assert_array_equal(model.run(feeds)[y], expected)


def test_vectors_stop_at_the_gaps_of_a_view_whose_rows_have_several_axes(tmp_path):
    """A pad's vectors span all the axes after the padded one, here in a concat and in a slice."""
    rng, b = np.random.default_rng(0), onnx_models.ModelBuilder()
    feeds = {"x": random_array(rng, [2, 5, 14, 3], "int8")}
    x = b.input("x", [2, 5, 14, 3], "int8")
    parts = [b.node("Pad", x, [0, n, 0, 0, 0, 3 - n, 0, 0]) for n in (1, 2)]
    rows = b.node("Slice", b.node("Neg", x), [2], [9], [2])
    outputs = [b.node("Concat", *parts, axis=2), b.node("Pad", rows, [0, 2, 0, 0, 0, 1, 0, 0])]
    _assert_as_onnx_runtime(b, outputs, feeds, tmp_path)
