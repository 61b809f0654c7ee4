"""Writes float.onnx and labels.txt: timm's ImageNet ResNet-18, from the Hugging Face Hub.

It needs `pip install huggingface_hub safetensors`. The graph is spelled out here to spare you
PyTorch; a model from `torch.onnx.export` serves as well.
"""

import json
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

nodes: list[onnx.NodeProto] = []
weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def add(op: str, name: str, *inputs: str, **attributes: object) -> str:
    nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
    return name


def conv_and_norm(x: str, conv: str, norm: str, stride: int = 1) -> str:
    margin = weights[f"{conv}.weight"].shape[-1] // 2
    x = add("Conv", conv, x, f"{conv}.weight", strides=[stride] * 2, pads=[margin] * 4)
    statistics = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
    return add("BatchNormalization", norm, x, *statistics)


def block(x: str, name: str) -> str:
    halves = f"{name}.downsample.0.weight" in weights
    y = conv_and_norm(x, f"{name}.conv1", f"{name}.bn1", 2 if halves else 1)
    y = conv_and_norm(add("Relu", f"{name}.act1", y), f"{name}.conv2", f"{name}.bn2")
    if halves:
        x = conv_and_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
    return add("Relu", f"{name}.act2", add("Add", f"{name}.sum", y, x))


x = add("Relu", "act1", conv_and_norm("image", "conv1", "bn1", 2))
x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
for stage in range(1, 5):
    x = block(block(x, f"layer{stage}.0"), f"layer{stage}.1")
x = add("Flatten", "features", add("GlobalAveragePool", "global_pool", x))
add("Gemm", "logits", x, "fc.weight", "fc.bias", transB=1)

graph = helper.make_graph(
    nodes,
    "resnet18",
    [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])],
    [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
    [numpy_helper.from_array(value, name) for name, value in weights.items() if value.ndim],
)
opsets = [helper.make_opsetid("", 17)]
onnx.save(helper.make_model_gen_version(graph, opset_imports=opsets), "float.onnx")

# timm's files have no class names; this model has the same classes.
config = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())
names = "".join(config["id2label"][str(index)] + "\n" for index in range(1000))
Path("labels.txt").write_text(names, encoding="utf-8")
print("wrote float.onnx and labels.txt")
