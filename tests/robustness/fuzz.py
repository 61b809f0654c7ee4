"""Compiles damaged models, each of which must give a clean error or a library that runs.

python -m tests.robustness.fuzz onnx --cases 10000
"""

import argparse
import faulthandler
import gc
import multiprocessing
import random
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import tvm_ffi

import qcompile
from qcompile import compiler
from qcompile.codegen import toolchain
from qcompile.codegen.sources import C_FOLDER
from qcompile.graph import SIGNATURE, bindings_of, dtype_of, op_name, shape_of, signature_of
from tests.onnx_models import random_array
from tests.reference import OPS, evaluate
from tests.robustness import mutations, seeds

FORMATS = {
    "onnx": lambda: mutations.Onnx(seeds.onnx_seeds()),
    "tflite": lambda: mutations.Tflite(seeds.tflite_seeds()),
    "graphdef": lambda: mutations.GraphDef(seeds.graphdef_seeds()),
}
CPU_SECONDS = 20
SPARE_MEMORY = 2**31


class Repeat(BaseException):
    """The optimized graph is one that has already been built and run."""


def cap_memory(spare=SPARE_MEMORY):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))


def link_with_cc(triple, files, exports, folder):
    """Zig's start-up would take most of a case's time."""
    command = ["cc", "-shared", "-fPIC", "-pipe", "-Wl,-z,defs", f"-I{C_FOLDER}", *files, "-lm"]
    subprocess.run([*command, "-o", "library.so"], cwd=folder, check=True, capture_output=True)
    return (folder / "library.so").read_bytes()


def refusal(error, path):
    """Its kind, and whether the message is a clean one."""
    message, cause = str(error), error.__cause__
    if not message.startswith(f"{path}: ") or not message.isprintable():
        return "FAULT", f"a badly formed message: {message!r}"
    if isinstance(cause, MemoryError):
        return "FAULT", f"no limit applied: {origin(cause)}"
    return ("refused", "") if cause is None else ("refused by NumPy or TVM", origin(cause))


def origin(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [f for f in frames if "/tests/" not in f.filename and "-packages/" not in f.filename]
    places = (f"{Path(frame.filename).name}:{frame.lineno}" for frame in ours[-2:])
    return f"{' '.join(places)} {type(error).__name__}: {str(error).strip()[:150]!r}"


def run_library(path, graph):
    """On random inputs and on zeros. The outputs must be those of NumPy's run of the graph."""
    model, rng = qcompile.load(path, threads=1), np.random.default_rng(0)
    signature = signature_of(graph)
    states = graph["main"].params[len(model.inputs) :]
    states = [
        np.full(shape_of(x), s.initial, dtype_of(x)) for x, s in zip(states, signature.states)
    ]
    # The formulas of TensorFlow's eight-bit ops have no NumPy form.
    known = all(op_name(value) in {"", *OPS} for _, value in bindings_of(graph["main"]))
    for draw in partial(random_array, rng), np.zeros:
        inputs = [draw(port.shape, port.dtype) for port in model.inputs]
        results = evaluate(graph, *inputs, *states) if known else []
        checks = results[len(model.outputs) :][: len(signature.checks)]
        model.reset()
        try:
            outputs = model.run({port.name: x for port, x in zip(model.inputs, inputs)})
        except ValueError:
            assert not (known and all(checks)), "the call failed, but no check of the model's does"
        else:
            for found, expected in zip(outputs.values(), results):
                assert_close(found, expected)


def assert_close(found, expected):
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, strict=True)
    elif np.all(np.abs(expected) < 1e6):  # beyond that, the order of a float sum may decide
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3, strict=True)


def fingerprint(graph):
    """Of all but its names."""
    signature = signature_of(graph)
    encodings = [(port.scale, port.zero_point) for port in signature.inputs + signature.outputs]
    return tvm_ffi.structural_hash(graph["main"].without_attr(SIGNATURE)), repr(encodings)


def attempt(path, options, built):
    """The outcome, a detail of it, and the fingerprints of graphs that are now known to work."""
    optimize, keys, graphs = compiler.optimize, [], []

    def expect_new(*key):
        keys.append(key)
        if key in built:
            raise Repeat

    def optimize_once(source, *arguments, **more):
        expect_new(fingerprint(source), options.get("dequantize", False))
        graphs.append(optimize(source, *arguments, **more))
        expect_new(fingerprint(graphs[0]))
        return graphs[0]

    try:
        with mock.patch.object(compiler, "optimize", optimize_once):
            report = qcompile.compile(path, path.with_suffix(".so"), **options)
        run_library(report.library, *graphs)
    except Repeat:
        return "repeat", "", keys
    except qcompile.CompileError as error:
        return *refusal(error, path), []
    except Exception as error:
        return "FAULT", origin(error), []
    return "ran", "", keys


def work(source, numbers, path, built, pipe):
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    warnings.simplefilter("error", RuntimeWarning)
    toolchain.link, compiler.find_target = link_with_cc, cache(compiler.find_target)
    gc.freeze()
    cap_memory()
    for number in numbers:
        content, options = source.case(random.Random(number))
        path.write_bytes(content)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        *outcome, keys = attempt(path, options, built)
        signal.setitimer(signal.ITIMER_PROF, 0)
        built.update(keys)
        pipe.send((*outcome, keys))


def outcomes(source, numbers, folder):
    """Each case's number, outcome and detail. A worker that dies costs only its case."""
    processes, built, pending = multiprocessing.get_context("fork"), set(), list(numbers)
    toolchain.runtime_object(compiler.find_target("host").triple)
    while pending:
        results, pipe = processes.Pipe(duplex=False)
        arguments = source, pending, folder / "case", built, pipe
        worker = processes.Process(target=work, args=arguments, daemon=True)
        worker.start()
        pipe.close()
        try:
            while pending:
                outcome, detail, keys = results.recv()
                built.update(keys)
                yield pending.pop(0), outcome, detail
        except EOFError:
            worker.join()
            hung = worker.exitcode == -signal.SIGPROF
            yield pending.pop(0), "FAULT", "a hang" if hung else f"exit status {worker.exitcode}"
        worker.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+", choices=FORMATS)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--only", type=int, nargs="+", help="run just the cases of these numbers")
    parser.add_argument("--verbose", action="store_true", help="list what NumPy or TVM refused")
    options = parser.parse_args()
    numbers, faults = options.only or range(options.first, options.first + options.cases), 0
    with tempfile.TemporaryDirectory() as name:
        for kind in options.formats:
            counts = Counter()
            for number, outcome, detail in outcomes(FORMATS[kind](), numbers, Path(name)):
                counts[outcome] += 1
                if outcome == "FAULT" or (detail and options.verbose):
                    print(kind, number, outcome, detail, flush=True)
            print(kind, dict(counts), flush=True)
            faults += counts["FAULT"]
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
