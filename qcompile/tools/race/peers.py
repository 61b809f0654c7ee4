"""Each format's own runtime, at its default settings, as a function that runs a model.

Each is imported only when it is asked for. A call reads what `feeds` holds at that time.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType

import numpy as np

from qcompile.tools.runtimes import import_runtime

Arrays = Mapping[str, np.ndarray]
Call = Callable[[], Arrays]

ONNX_RUNTIME, LITERT = "ONNX Runtime", "LiteRT"


def onnxruntime(model: Path, feeds: Arrays, threads: int) -> Call:
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = ort.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda: dict(zip(names, session.run(names, feeds)))


def litert(model: Path, feeds: Arrays, threads: int) -> Call:
    runtime = import_runtime(f"{package_of(LITERT).__name__}.interpreter")
    interpreter = runtime.Interpreter(str(model), num_threads=threads)
    for port in interpreter.get_input_details():
        if (shape := feeds[port["name"]].shape) != tuple(port["shape"]):
            interpreter.resize_tensor_input(port["index"], shape)
    interpreter.allocate_tensors()
    inputs = [(port["index"], port["name"]) for port in interpreter.get_input_details()]
    outputs = [(port["name"], port["index"]) for port in interpreter.get_output_details()]

    def call() -> Arrays:
        for index, name in inputs:
            interpreter.set_tensor(index, feeds[name])
        interpreter.invoke()
        return {name: interpreter.get_tensor(index) for name, index in outputs}

    return call


OWN_RUNTIMES = {ONNX_RUNTIME: onnxruntime, LITERT: litert}


def package_of(runtime: str) -> ModuleType:
    """Raises `ImportError`. Older boards have LiteRT under its former name."""
    if runtime == ONNX_RUNTIME:
        return import_runtime("onnxruntime")
    try:
        return import_runtime("ai_edge_litert")
    except ImportError:
        return import_runtime("tflite_runtime")


def difference(actual: Arrays, expected: Arrays) -> float:
    """The largest one, as a share of its output's range. It is infinite if the shapes differ."""
    largest = 0.0
    for name in actual:
        a, b = np.asarray(actual[name], float), np.asarray(expected[name], float)
        if a.shape != b.shape:
            return np.inf
        if (unequal := (a != b) & ~(np.isnan(a) & np.isnan(b))).any():
            finite = b[np.isfinite(b)]
            gap = np.nan_to_num(np.abs(a[unequal] - b[unequal]).max(), nan=np.inf, posinf=np.inf)
            largest = max(largest, float(gap / ((finite.size and np.ptp(finite)) or 1)))
    return largest
