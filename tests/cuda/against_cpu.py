"""Makes the same calls on a CPU's library and on a GPU's, and compares every bit and message."""

import inspect

import numpy as np

import qcompile
from qcompile.runtime import host_architecture
from tests.cuda.conftest import TARGET

RESET = None  # in the place of a call's inputs
# Without an FMA, even float matmuls have a GPU's bits.
PLAIN_CPU = "x86-64-sse4" if host_architecture() == "x86_64" else "host"


def outcomes(model, calls):
    """For each call, its outputs by name or the message that refuses it."""

    def outcome(feeds):
        try:
            return model.reset() if feeds is None else dict(model.run(feeds))
        except ValueError as error:
            return str(error)

    return [outcome(feeds) for feeds in calls]


def on_gpu(gpu, library, calls, **settings):
    code = (
        inspect.getsource(outcomes) + "result = outcomes(runtime.load(arguments[0]), arguments[1])"
    )
    return gpu.evaluate(code, str(library), calls, **settings)


def assert_same_outcomes(found, expected):
    for call, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if not isinstance(ours, dict) or not isinstance(theirs, dict):
            assert ours == theirs, f"call {call}"
            continue
        for name, array in theirs.items():
            np.testing.assert_array_equal(ours[name], array, f"{name}, call {call}", strict=True)
            if array.dtype.kind == "f":  # the signs of zeros too; those of NaNs are not promised
                assert (np.signbit(ours[name]) == np.signbit(array))[~np.isnan(array)].all(), name


def compare(gpu, model, calls, folder, **options):
    """Compiles an ONNX model for both. Returns the outcomes, and the GPU's report."""
    path, calls = folder / "model.onnx", list(calls)
    path.write_bytes(model.SerializeToString())
    cpu = qcompile.compile(path, folder / "cpu.so", target=PLAIN_CPU, **options)
    report = qcompile.compile(path, folder / "gpu.so", target=TARGET, **options)
    expected = outcomes(qcompile.load(cpu.library, threads=1), calls)
    assert_same_outcomes(on_gpu(gpu, report.library, calls), expected)
    return expected, report
