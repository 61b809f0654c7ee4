"""Races a quantization-aware-trained MobileNetV2 GraphDef against the same network in QDQ form.

    python -m benchmarks.trained_graph FOLDER --threads 1

The weights are random. The GraphDef has a batch norm after each convolution; the ONNX model has it
folded into its scales and biases. FOLDER keeps the libraries until it is emptied.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save

from benchmarks.peers import ours
from benchmarks.tables import print_header, print_row
from benchmarks.tensorflow_ops import compiled, load_tensorflow
from qcompile.tools.race.timing import turn

SHAPE = 1, 224, 224, 3
# Expansion, channels, repeats and the first one's stride.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]

# A tensor in TensorFlow, its name in ONNX, and its scale.
Twin = tuple[Any, str, float]


class Twins:
    """Builds both models, layer by layer."""

    def __init__(self, tf: Any) -> None:
        self.tf, self.rng = tf, np.random.default_rng(0)
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def quantized(self, x: Any, name: str, low: float, high: float) -> Twin:
        scale = np.float32((high - low) / 255)
        encoding = scale, np.uint8(round(-low / scale))
        name = self.node(
            "DequantizeLinear", self.node("QuantizeLinear", name, *encoding), *encoding
        )
        return self.tf.quantization.fake_quant_with_min_max_vars(x, low, high), name, scale

    def conv(
        self, twin: Twin, outputs: int, size: int = 1, stride: int = 1, relu: bool = True
    ) -> Twin:
        """Adds a convolution to both models. It is depthwise if `outputs` is 0."""
        tf, (x, name, x_scale), channels = self.tf, twin, twin[0].shape[3]
        groups, outputs = (1, outputs) if outputs else (channels, channels)
        quantized = self.rng.integers(-127, 128, (size, size, channels // groups, outputs), np.int8)
        scale = np.float32(self.rng.uniform(0.5, 1, outputs) / 70 / np.sqrt(quantized[..., 0].size))
        gain, shift = (
            np.float32(self.rng.uniform(0.8, 1.2, outputs)),
            np.float32(self.rng.normal(0, 0.2, outputs)),
        )

        w = tf.quantization.fake_quant_with_min_max_vars_per_channel(
            quantized * scale, -127 * scale, 127 * scale, narrow_range=True
        )
        if groups == 1:
            y = tf.nn.conv2d(x, w, stride, "SAME")
        else:
            y = tf.nn.depthwise_conv2d(
                x, tf.reshape(w, (size, size, -1, 1)), [1, stride, stride, 1], "SAME"
            )
        moments = np.zeros_like(gain), np.full_like(gain, 0.999)
        y = tf.compat.v1.nn.fused_batch_norm(y, gain, shift, *moments, is_training=False)[0]

        scale = scale * gain
        weights = self.node("DequantizeLinear", quantized.transpose(3, 2, 0, 1), scale, axis=0)
        bias = self.node(
            "DequantizeLinear",
            np.int32(np.rint(shift / (scale * x_scale))),
            scale * x_scale,
            axis=0,
        )
        name = self.node(
            "Conv", name, weights, bias, strides=[stride] * 2, group=groups, auto_pad="SAME_UPPER"
        )
        return (
            self.quantized(tf.nn.relu6(y), name, 0, 6)
            if relu
            else self.quantized(y, name, -4.1, 4.3)
        )

    def network(self) -> str:
        tf = self.tf
        image = tf.compat.v1.placeholder(tf.float32, SHAPE, "image")
        x = self.quantized(image, self.node("Transpose", "image", perm=[0, 3, 1, 2]), -1.1, 2.1)
        x = self.conv(x, 32, size=3, stride=2)
        for expansion, channels, repeats, stride in STAGES:
            for repeat in range(repeats):
                y = self.conv(x, expansion * x[0].shape[3]) if expansion > 1 else x
                y = self.conv(y, 0, size=3, stride=1 if repeat else stride)
                y = self.conv(y, channels, relu=False)
                x = (
                    self.quantized(x[0] + y[0], self.node("Add", x[1], y[1]), -5.2, 5.5)
                    if repeat
                    else y
                )
        features, name, _ = self.conv(x, 1280)
        pooled = (
            tf.reduce_mean(features, [1, 2], keepdims=True),
            self.node("GlobalAveragePool", name),
        )
        return self.conv(self.quantized(*pooled, 0, 6), 1000, relu=False)[1]


def write_models(frozen: Path, qdq: Path) -> None:
    twins = Twins(load_tensorflow(1))
    with twins.tf.Graph().as_default() as graph:
        output = twins.network()
    frozen.write_bytes(graph.as_graph_def().SerializeToString())
    ports = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("image", SHAPE), (output, (1, 1000, 1, 1)))
    )
    proto = helper.make_graph(twins.nodes, "mobilenet", *ports, twins.constants)
    save(helper.make_model(proto, opset_imports=[helper.make_opsetid("", 21)]), qdq)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    models = arguments.folder / "trained.pb", arguments.folder / "qdq.onnx"
    if not all(model.exists() for model in models):
        write_models(*models)
    feeds = {"image": np.random.default_rng(0).uniform(-1, 2, SHAPE).astype(np.float32)}
    calls = [ours(compiled(model), feeds, arguments.threads) for model in models]
    turns = [[turn(call) for call in calls] for _ in range(arguments.rounds)]
    trained, qdq = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    print_header("GraphDef, ms", "QDQ, ms", "Ratio")
    print_row(*(f"{cell:.2f}" for cell in (trained, qdq, trained / qdq)))


if __name__ == "__main__":
    main()
