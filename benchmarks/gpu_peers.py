"""The other libraries that a GPU pack uses if its machine has them.

Each function raises `ModuleNotFoundError` if its library is missing. A peer returns a call from
host memory to host memory. Its weights are random, which keeps the folder small.
"""

import os
from contextlib import suppress
from functools import partial

import numpy as np


def onnxruntime(provider, options, job, folder, inputs):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    if provider not in ort.get_available_providers():
        raise ModuleNotFoundError(f"ONNX Runtime has no {provider}")
    with suppress(ImportError):
        import torch  # noqa: F401  It loads the cuDNN that its wheels bring.
    weights = np.random.default_rng(0).integers(-127, 128, job["weight_bytes"], np.int8)
    weights.tofile(folder / "weights.bin")
    session = ort.InferenceSession(str(folder / "peer.onnx"), providers=[(provider, options)])
    if session.get_providers()[0] != provider:
        raise RuntimeError("it fell back to the CPU")
    session.disable_fallback()
    return partial(session.run, None, dict(zip(job["inputs"], inputs)))  # noqa: B905


def _pytorch(job, folder, inputs):
    """torchvision's network of the same architecture, under a CUDA graph."""
    import torch
    import torchvision

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    network = torchvision.models.get_model(job["architecture"]).eval().half().cuda()
    network = network.to(memory_format=torch.channels_last)
    images = torch.from_numpy(inputs[0])
    on_gpu, graph = images.cuda(), torch.cuda.CUDAGraph()

    def forward():
        return network(on_gpu.to(torch.half, memory_format=torch.channels_last))

    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            forward()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        output = forward()

    def call():
        on_gpu.copy_(images)
        graph.replay()
        return output.cpu()

    return call


PEERS = {
    "PyTorch float16": _pytorch,
    "ONNX Runtime CUDA": partial(onnxruntime, "CUDAExecutionProvider", {}),
    "TensorRT": partial(
        onnxruntime,
        "TensorrtExecutionProvider",
        {"trt_int8_enable": True, "trt_fp16_enable": True},
    ),
}


def _torch_arrays():
    import torch

    def to_host(tensor):
        return torch.from_dlpack(tensor).cpu().numpy()

    return lambda x: torch.from_numpy(x).cuda(), to_host, torch.cuda.stream(torch.cuda.Stream())


def _cupy_arrays():
    import cupy

    return cupy.asarray, lambda x: cupy.from_dlpack(x).get(), cupy.cuda.Stream(non_blocking=True)


# Each gives a copy to the GPU, a copy of any DLPack tensor from it, and a stream to work on.
ARRAY_LIBRARIES = {"PyTorch": _torch_arrays, "CuPy": _cupy_arrays}
