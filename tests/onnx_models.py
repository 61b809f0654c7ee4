"""Builds small ONNX models, and runs any model in ONNX Runtime with exact integer sums."""

from itertools import count
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

SHARED = Path(__file__).resolve().parents[2] / "shared"


def corpus_file(relative):
    """A file of the corpus beside the checkout; skips the test if it is not there."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"{path} is not present")
    return path


def random_array(rng, shape, dtype="float32"):
    """Normal floats, or integers over their type's whole range."""
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    if np.dtype(dtype).kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


class ModelBuilder:
    """Tensors are their names. Any other operand of a node becomes an initializer.

    >>> b = ModelBuilder()
    >>> x = b.qdq(b.input("x", [1, 3, 8, 8]), 0.1, np.uint8(128))
    >>> model = b.model(b.node("Conv", x, b.dequantize(codes, 0.01), pads=[1, 1, 1, 1]))
    """

    def __init__(self, opset=21):
        self.opset = opset
        self._graph = helper.make_graph([], "test", [], [])
        self._numbers = count()

    def input(self, name, shape, dtype="float32"):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def constant(self, value, name=None):
        """Python's floats become float32 and its integers int64; arrays keep their type."""
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = name or f"constant{next(self._numbers)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def node(self, op, *inputs, outputs=1, name="", **attributes):
        """`op` may be "domain.Op", and an input None. `outputs` is a count, a name or names.

        Returns the output's name, or a list if there are several.
        """
        domain, _, op = op.rpartition(".")
        names = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in inputs]
        if isinstance(outputs, int):
            outputs = [f"{op.lower()}{next(self._numbers)}" for _ in range(outputs)]
        outputs = [outputs] if isinstance(outputs, str) else list(outputs)
        node = helper.make_node(op, names, outputs, name, domain=domain or None, **attributes)
        self._graph.node.append(node)
        return outputs[0] if len(outputs) == 1 else outputs

    def quantize(self, x, scale, zero=None, **attributes):
        return self.node("QuantizeLinear", x, scale, zero, **attributes)

    def dequantize(self, codes, scale, zero=None, **attributes):
        return self.node("DequantizeLinear", codes, scale, zero, **attributes)

    def qdq(self, x, scale, zero=None, **attributes):
        scale, zero = self.constant(scale), None if zero is None else self.constant(zero)
        codes = self.quantize(x, scale, zero, **attributes)
        return self.dequantize(codes, scale, zero, **attributes)

    def model(self, *outputs):
        domains = sorted({node.domain for node in self._graph.node} - {""})
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=10)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return model

    def save(self, path, *outputs):
        onnx.save(self.model(*outputs), path)
        return path


def run_onnxruntime(model, feeds, outputs=None, fuse=True, save_as=None):
    """ONNX Runtime's values, by name, of the model's outputs or of any other tensors.

    `model` is a path or a ModelProto. With `fuse`, QDQ patterns become integer kernels as they do
    by default; without it, every node runs as written. Either way the sums are exact: without VNNI
    ONNX Runtime's u8 x s8 kernels saturate, so those are avoided on every machine.
    `save_as` is a path for the graph that ONNX Runtime runs in the end.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(model if isinstance(model, onnx.ModelProto) else onnx.load(model))
    if outputs is not None:
        del copy.graph.output[:]
        copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    _make_products_unsigned(copy)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = (
        levels.ORT_ENABLE_EXTENDED if fuse else levels.ORT_DISABLE_ALL
    )
    options.optimized_model_filepath = str(save_as or "")
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(
        copy.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in copy.graph.output]
    return dict(zip(names, session.run(names, feeds)))


# The positions of each operand's codes and zero point, and of the result's zero point.
_PRODUCTS = {
    "ConvInteger": ([(0, 2), (1, 3)], None),
    "DynamicQuantizeMatMul": ([(1, 3)], None),
    "MatMulInteger": ([(0, 2), (1, 3)], None),
    "MatMulIntegerToFloat": ([(0, 4), (1, 5)], None),
    "QGemm": ([(0, 2), (3, 5)], 8),
    "QLinearConv": ([(0, 2), (3, 5)], 7),
    "QLinearMatMul": ([(0, 2), (3, 5)], 7),
}


def _make_products_unsigned(model):
    """Adds 128 to the int8 codes and zero points of integer products, which keeps their meaning.

    The u8 x u8 kernels are exact everywhere, and this serves every mix of the two types.
    """
    graph, int8, uint8 = model.graph, onnx.TensorProto.INT8, onnx.TensorProto.UINT8
    if not any(node.op_type in _PRODUCTS for node in graph.node):
        return
    values = [*graph.input, *onnx.shape_inference.infer_shapes(model).graph.value_info]
    signed = {value.name for value in values if value.type.tensor_type.elem_type == int8}
    signed |= {tensor.name for tensor in graph.initializer if tensor.data_type == int8}
    nodes, names = [], (f"unsigned/{number}" for number in count())

    def constant(value):
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), next(names)))
        return graph.initializer[-1].name

    def shifted(source, by, to, target=None):
        wide, moved, target = next(names), next(names), target or next(names)
        nodes.append(helper.make_node("Cast", [source], [wide], to=onnx.TensorProto.INT32))
        nodes.append(helper.make_node("Add", [wide, constant(np.int32(by))], [moved]))
        nodes.append(helper.make_node("Cast", [moved], [target], to=to))
        return target

    for node in graph.node:
        operands, result_zero = _PRODUCTS.get(node.op_type, ([], None))
        for codes, zero in operands:
            node.input.extend([""] * (zero + 1 - len(node.input)))
            if signed & {node.input[codes], node.input[zero]}:
                node.input[codes] = shifted(node.input[codes], 128, uint8)
                node.input[zero] = shifted(node.input[zero] or constant(np.int8(0)), 128, uint8)
        if result_zero and signed.intersection(node.input[result_zero : result_zero + 1]):
            node.input[result_zero] = shifted(node.input[result_zero], 128, uint8)
            result, node.output[0] = node.output[0], next(names)
            nodes.append(node)
            shifted(node.output[0], -128, int8, result)
        else:
            nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
