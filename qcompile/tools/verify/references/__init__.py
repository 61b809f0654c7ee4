"""The runtimes that libraries are checked against, one for each format."""

from pathlib import Path

from qcompile.frontends import ModelOptions, onnx, parse_model, tflite
from qcompile.tools.verify.references.litert import LiteRt
from qcompile.tools.verify.references.onnx_runtime import OnnxRuntime
from qcompile.tools.verify.references.reference import Arrays, Node, Reference, Session
from qcompile.tools.verify.references.tensorflow import TensorFlow

__all__ = ["Arrays", "Node", "Session", "reference_for"]


def reference_for(path: Path, options: ModelOptions) -> Reference:
    """`options` are those of one variant."""
    frontend, graph = parse_model(path)
    if frontend is onnx:
        return OnnxRuntime(graph, options.variants()[0])
    if frontend is tflite:
        return LiteRt(graph, path.read_bytes(), exact=options.rounding == "tflite")
    return TensorFlow(graph, path.read_bytes(), tract=options.fake_quant == "tract")
