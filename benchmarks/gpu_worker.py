"""Runs one job of a GPU pack, and prints its result as JSON. check.py starts it."""

import json
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from time import perf_counter

import gpu_peers
import numpy as np
import runtime

# A library replays a CUDA graph only once it has seen a call before, and a race may show rarely.
PASSES = 3


def median_seconds(call, seconds):
    call()
    times, deadline = [], perf_counter() + seconds
    while (start := perf_counter()) < deadline or not times:
        call()
        times.append(perf_counter() - start)
    return float(np.median(times))


def recorded_calls(folder):
    """For each call, its inputs and the outputs of a CPU."""
    with np.load(folder / "calls.npz") as arrays:
        calls = {}
        for key, array in arrays.items():
            call, side, _ = key.split("_")
            calls.setdefault(call, {"in": [], "out": []})[side].append(array)
    return [(call["in"], call["out"]) for call in calls.values()]


def difference(found, expected):
    """How two arrays' bits differ, or None. Any NaN is as good as another."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype}{list(found.shape)} for {expected.dtype}{list(expected.shape)}"
    found, expected, bits = found.ravel(), expected.ravel(), f"u{found.itemsize}"
    both_nan = (found != found) & (expected != expected)
    wrong = np.flatnonzero((found.view(bits) != expected.view(bits)) & ~both_nan)
    if not wrong.size:
        return None
    first = wrong[0]
    return f"{wrong.size} of {found.size} differ; at {first}, {found[first]} for {expected[first]}"


def compare(job, folder, to_gpu=np.asarray, to_host=np.asarray):
    """The result of the recorded calls, and the first call for timing."""
    model, calls, wrong = runtime.load(folder / "model.so"), recorded_calls(folder), []
    for turn in range(PASSES):
        model.reset()
        for number, (inputs, outputs) in enumerate(calls):
            found = map(to_host, outputs_of(model, map(to_gpu, inputs)))
            for label, how in zip(job["outputs"], map(difference, found, outputs)):  # noqa: B905
                if how:
                    wrong.append(f"pass {turn}, call {number}, {label}: {how}")
    note = wrong[0] if wrong else f"outputs: {len(job['outputs'])}, calls: {len(calls)}"
    result = {"status": "wrong" if wrong else "ok", "note": note, "wrong": wrong}
    return result, partial(model, *calls[0][0])


def outputs_of(model, inputs):
    outputs = model(*inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def bits(job, folder, seconds):
    result, call = compare(job, folder)
    return result | ({"seconds": median_seconds(call, seconds)} if job["timed"] else {})


def on_device(job, folder, seconds):
    """The same calls with another library's tensors, on a stream that is not the default one."""
    to_gpu, to_host, stream = gpu_peers.ARRAY_LIBRARIES[job["arrays"]]()
    with stream:
        return compare(job, folder, to_gpu, to_host)[0]


def peer(job, folder, seconds):
    call = gpu_peers.PEERS[job["peer"]](job, folder, recorded_calls(folder)[0][0])
    return {"status": "ok", "seconds": median_seconds(call, seconds)}


def candidates(job, folder, seconds):
    """Times the variants of a layer's library in turn. The first has the default knobs."""
    model = runtime.load(folder / "model.so")
    interface = model._library.interface
    inputs = [[np.zeros(port.shape, port.dtype) for port in ports] for ports, _ in model.variants]
    outputs = [outputs_of(model, each) for each in inputs]
    # Templates give the same bytes different shapes.
    contents = [[array.tobytes() for array in each] for each in outputs]
    right = [each == contents[0] for each in contents]

    def time_layer(variant):
        addresses = np.uintp([x.ctypes.data for x in (*inputs[variant], *outputs[variant])])
        steps, error = (
            np.empty(interface.step_count(model._context, variant), "i8"),
            runtime.ErrorText(),
        )
        call = model._context, variant, addresses.tobytes(), steps.ctypes.data, error
        if status := interface.time_steps(*call):
            raise runtime.call_error(status, error.value)
        return max(steps[job["steps"][variant]].sum(), 1) / 1e9

    rounds, deadline = [], perf_counter() + seconds / 4
    while perf_counter() < deadline or not rounds:
        rounds.append([time_layer(variant) for variant in range(len(inputs))])
    default, *others = np.median(rounds, axis=0).tolist()
    failed = {"outcome": "failed", "note": "its output differs from the default's"}
    records = [
        record | ({"seconds": time, "default_seconds": default} if agrees else failed)
        for record, time, agrees in zip(job["candidates"], others, right[1:])  # noqa: B905
    ]
    return {"status": "ok" if all(right) else "wrong", "records": records}


def main():
    job, seconds = json.loads(sys.argv[1]), float(sys.argv[2])
    run = {each.__name__: each for each in (bits, on_device, peer, candidates)}[job["kind"]]
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(Path(__file__).with_name(job["archive"])) as archive:
            archive.extractall(folder)
        try:
            result = run(job, Path(folder), seconds)
        except ModuleNotFoundError as error:
            result = {"status": "absent", "note": str(error)}
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
