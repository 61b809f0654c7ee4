"""Each runtime as a function that runs one model once, at the runtime's default settings."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import qcompile

Feeds = dict[str, np.ndarray]
Call = Callable[[], object]


def ours(library: Path, feeds: Feeds, threads: int) -> Call:
    model = qcompile.load(library, threads=threads)
    return lambda: model.run(feeds)


def onnxruntime(model: Path, feeds: Feeds, threads: int) -> Call:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def openvino(model: Path, feeds: Feeds, threads: int) -> Call:
    import openvino as ov

    compiled = ov.Core().compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True)


PEERS = {"ONNX Runtime": onnxruntime, "OpenVINO": openvino}
