"""Has ONNX Runtime's quantizer write a placement as standard QDQ."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType, TensorsData

from qcompile.frontends.onnx.source import SourceGraph
from qcompile.tools.quantization.placement import PRODUCTS, Placement
from qcompile.tools.quantization.preparation import failing_as
from qcompile.tools.quantization.ranges import Range


def quantized(placement: Placement, ranges: Mapping[str, Range], dtype: str) -> onnx.ModelProto:
    """Weights are int8 with no zero point, which would cost a sum over each window of the input."""
    graph = placement.graph
    per_channel = {
        name: [{"axis": axis, "quant_type": QuantType.QInt8}]
        for node in placement.products
        for position, name in enumerate(node.input[:2])
        if name in graph.initializers and (axis := _channel_axis(graph, node, position)) is not None
    }
    spans = {name: tuple(np.array(span, np.float32)) for name, span in ranges.items()}
    with failing_as("ONNX Runtime cannot quantize it"):
        quantizer = QDQQuantizer(
            graph.model,
            per_channel=False,
            reduce_range=False,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QInt8 if dtype == "int8" else QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, spans),
            nodes_to_quantize=[node.name for node in placement.products],
            nodes_to_exclude=[],
            op_types_to_quantize=PRODUCTS,
            extra_options={
                "OpTypesToExcludeOutputQuantization": PRODUCTS,
                "TensorQuantOverrides": per_channel,
            },
        )
        for name in ranges:
            quantizer.quantize_activation_tensor(name)
        for name in placement.tables:
            quantizer.quantize_weight_tensor(name)
        model: onnx.ModelProto = quantizer.quantize_model()
        quantizer.model.topological_sort()
    return model


def _channel_axis(graph: SourceGraph, node: onnx.NodeProto, position: int) -> int | None:
    """The axis of a constant operand that may have a scale for each index, if any."""
    weights = graph.initializers[node.input[position]].dims
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == "MatMul":
        return len(weights) - 2 + position if len(weights) > 1 else None
    by_rows = node.op_type == "Conv" or attributes.get("transB")
    axis = 0 if by_rows else 1
    # The quantizer gives a bias the scales of the weights, so the two must be of one length.
    bias = graph.initializers.get(node.input[2]) if node.input[2:] else None
    if position == 0 or (bias is not None and list(bias.dims) != [weights[axis]]):
        return None
    return axis if by_rows or attributes.get("group", 1) == 1 else None
