"""Evaluates nodes whose inputs are all constants, with ONNX's reference implementation."""

import re
from collections.abc import Mapping

import numpy as np
import onnx

from qcompile.errors import CompileError
from qcompile.frontends.onnx.source import first_line, op_of

# The codes behind a DequantizeLinear are what integer layers are made of. The reference overflows
# in QuantizeLinear, and gives the softmaxes of older opsets the meaning of the newest.
_LEFT_TO_CONVERTERS = {"DequantizeLinear", "QuantizeLinear", "Softmax", "LogSoftmax", "Identity"}
# These have no fixed result, read more than their inputs, or give something other than tensors.
_NEVER_FOLDED = re.compile("Random|Bernoulli|Multinomial|^(If|Loop|Scan)$|Sequence[A-Z]|ToSequence")


def can_fold(node: onnx.NodeProto) -> bool:
    op = op_of(node)
    return onnx.defs.has(op) and op not in _LEFT_TO_CONVERTERS and not _NEVER_FOLDED.search(op)


def fold(node: onnx.NodeProto, opset: int, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and many models never need it

    plain = onnx.helper.make_node(node.op_type, node.input, node.output)
    plain.attribute.extend(node.attribute)
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names] for names in (values, node.output)
    )
    graph = onnx.helper.make_graph([plain], "constant", inputs, outputs)
    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(values))
    except Exception as error:  # the reference has no exception type of its own
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise CompileError(f"it fails on its constant inputs: {first_line(cause)}") from None
    return [np.asarray(result) for result in results]
