"""Each runtime, at its default settings, as a function without arguments that runs a model.

Each is imported only when it is asked for. A call reads what `feeds` holds at that time.
"""

from collections.abc import Callable
from pathlib import Path

from qcompile.tools.race.peers import OWN_RUNTIMES, Arrays, Call
from qcompile.tools.runtimes import import_runtime

OURS = "qcompile"


def ours(library: Path, feeds: Arrays, threads: int) -> Call:
    import qcompile

    model = qcompile.load(library, threads=threads)
    return lambda: model.run(feeds)


def openvino(model: Path, feeds: Arrays, threads: int, **settings: str) -> Call:
    ov = import_runtime("openvino")
    compiled = ov.Core().compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads, **settings})
    request = compiled.create_infer_request()
    return lambda: request.infer(dict(feeds), share_inputs=True)


PEERS: dict[str, Callable[..., Call]] = {**OWN_RUNTIMES, "OpenVINO": openvino}

# Who reads which format; the format's own runtime comes first.
READERS = {".onnx": ("ONNX Runtime", "OpenVINO"), ".tflite": ("LiteRT", "OpenVINO")}
