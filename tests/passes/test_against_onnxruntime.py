"""Imported and optimized layers, against the integer kernels that ONNX Runtime fuses them into."""

import numpy as np
import pytest

from qcompile.frontends import read_model
from qcompile.passes.pipeline import optimize
from tests.onnx_models import ModelBuilder, random_array, run_onnxruntime
from tests.passes.graphs import run_time_ops
from tests.reference import evaluate

X_SCALE = np.float32(0.0371)


def layer(op, x_shape, w_shape, axis, bias, activation, **attributes):
    rng, b, outputs = np.random.default_rng(0), ModelBuilder(), w_shape[axis]
    w_scale = rng.uniform(1e-3, 4e-3, outputs).astype(np.float32)
    x = b.dequantize(b.input("x", x_shape, "uint8"), X_SCALE, np.uint8(121))
    w_zero = np.zeros(outputs, np.int8)
    w = b.dequantize(random_array(rng, w_shape, "int8"), w_scale, w_zero, axis=axis)
    values = random_array(rng, outputs)
    if bias == "int32":
        values = b.dequantize((values * 9000).astype(np.int32), X_SCALE * w_scale, axis=0)
    y = b.node(op, x, w, values, **attributes)
    if activation:
        y = b.node("Relu", y) if activation == "Relu" else b.node("Clip", y, 0.0, 6.0)
    # The range lies within the activation's, as calibration makes it.
    y = b.quantize(y, *((0.0231, np.uint8(0)) if activation else (0.0571, np.uint8(130))))
    return b, y, random_array(rng, x_shape, "uint8")


def compared(tmp_path, builder, y, x):
    path = builder.save(tmp_path / "layer.onnx", y)
    module = optimize(read_model(path)[0], [])
    return run_time_ops(module), evaluate(module, x)[0], run_onnxruntime(path, {"x": x})[y]


@pytest.mark.parametrize("activation", [None, "Relu", "Clip"])
@pytest.mark.parametrize("bias", ["float32", "int32"])
@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape", "axis"),
    [
        ("Conv", (1, 5, 40, 40), (24, 5, 3, 3), 0),
        ("Conv", (1, 8, 900), (24, 8, 3), 0),
        ("Gemm", (900, 30), (30, 24), 1),
    ],
)
def test_a_layer_has_the_same_bits(tmp_path, op, x_shape, w_shape, axis, bias, activation):
    ops, found, expected = compared(tmp_path, *layer(op, x_shape, w_shape, axis, bias, activation))
    assert set(ops) <= {"permute_dims", "reshape", "conv2d", "matmul", "add", "requantize"}
    np.testing.assert_array_equal(found, expected)


def test_a_transposed_convolution_is_requantized_before_its_shuffle(tmp_path):
    shapes, geometry = ((1, 5, 9, 9), (5, 6, 3, 3)), {"strides": [2, 2], "pads": [1, 1, 1, 1]}
    model = layer("ConvTranspose", *shapes, 1, "int32", "Relu", **geometry)
    ops, found, expected = compared(tmp_path, *model)
    assert ops[:4] == ["permute_dims", "conv2d", "add", "requantize"]
    assert "quantize" not in ops
    # ONNX Runtime runs this one in float.
    assert np.abs(found.astype(int) - expected).max() <= 1
