"""The content of a file of one op. In TFLite and GraphDef, `...` stands for its input."""

import numpy as np

from tests import onnx_models, tflite_models
from tests.frontends.checks import one_node
from tests.tensorflow.graphs import Graph


def node(op, *operands, **attributes):
    return one_node(op, *operands, **attributes)[0].SerializeToString()


def of_input(shape, op="Neg", *operands, dtype="float32", **attributes):
    b = onnx_models.ModelBuilder()
    y = b.node(op, b.input("x", shape, dtype), *operands, **attributes)
    return b.model(y).SerializeToString()


def tflite(op, *operands, shape=(1, 2, 2, 1), **options):
    b = tflite_models.ModelBuilder()
    x = b.input("x", shape)
    return b.model(b.op(op, [x if each is ... else each for each in operands], **options))


def graphdef(op, *operands, **attributes):
    g = Graph()
    x = g.feed(np.ones((1, 2, 2, 1), "float32"))
    g.node(op, *(x if each is ... else each for each in operands), **attributes)
    return g.proto.SerializeToString()
