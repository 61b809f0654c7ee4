"""Holds the layers that `verify` compares with ONNX Runtime to more than it asks of them."""

import numpy as np
import onnx
from onnx import numpy_helper

import qcompile
from tests.onnx_models import run_onnxruntime

INTEGER_PRODUCTS = {"QLinearConv", "QLinearMatMul", "QGemm"}


def assert_layers_match(path, library, feeds, folder):
    """Chained, they give the library's outputs. Alone, each is within a step of ONNX Runtime's.

    Those that it runs as integer products must be equal, and are returned.
    """
    np.savez(folder / "feeds.npz", **feeds)
    result = qcompile.verify(path, library, folder / "feeds.npz", per_layer=True, threads=1)
    assert result.passed, str(result)

    model, tensors = onnx.load(path), [layer.tensor for layer in result.layers]
    run_onnxruntime(model, feeds, tensors, save_as=folder / "oracle.onnx")
    nodes = [*model.graph.node, *onnx.load(folder / "oracle.onnx").graph.node]
    exact = {node.output[0] for node in nodes if node.op_type in INTEGER_PRODUCTS}.intersection(
        tensors
    )
    wrapping = _layers_near_the_int32_limit(model)
    for layer in result.layers:
        if layer.steps is None:
            assert layer.relative <= 1e-5, layer
        elif layer.tensor not in wrapping:
            assert layer.runtime == result.runtime, layer
            assert layer.steps <= (layer.tensor not in exact), layer
    return exact


def _layers_near_the_int32_limit(model):
    """The quantizer gives near-dead channels such biases, and ONNX Runtime's sums wrap around."""
    producers = {node.output[0]: node for node in model.graph.node}
    literals = {tensor.name: tensor for tensor in model.graph.initializer}
    found = set()
    for node in model.graph.node:
        layer = producers.get(node.input[0]) if node.op_type == "QuantizeLinear" else None
        if not layer or layer.op_type != "Conv" or len(layer.input) < 3:
            continue
        bias = producers.get(layer.input[2])
        if bias and bias.op_type == "DequantizeLinear" and bias.input[0] in literals:
            codes = numpy_helper.to_array(literals[bias.input[0]]).astype(np.int64)
            if np.abs(codes).max() > 2**30:
                found.add(node.output[0])
    return found


def assert_all_in_integers(report):
    assert report.float_layers == ()
    assert report.float_multiply_adds == 0


def assert_same_bytes(found, expected):
    """For each array of `found`."""
    assert [name for name in found if found[name].tobytes() != expected[name].tobytes()] == []
