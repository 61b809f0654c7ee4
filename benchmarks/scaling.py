"""Checks that ten times the batch, or the pixels, takes at most 11 times the time.

    python -m benchmarks.scaling resnet18_qdq.onnx mobilenetv2-12-int8.onnx --threads 1 2

It takes ONNX models of one NCHW input, and frees the sizes that the file fixes. The larger image
is twice as high and five times as wide. The exit status is 1 if a case is over the limit.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import qcompile
from benchmarks.tables import print_header, print_row
from qcompile.devices import random_inputs
from qcompile.tools.race.timing import take_turns

FACTORS = {"batch": (10, 1, 1, 1), "pixels": (1, 1, 2, 5)}
LIMIT = 11


def freed(source: Path, copy: Path) -> tuple[str, list[int]]:
    """Writes the model with no fixed sizes, and returns its input's name and shape."""
    model = onnx.load(source)
    stored = {tensor.name for tensor in model.graph.initializer}
    (image,) = (each for each in model.graph.input if each.name not in stored)
    shape = [dim.dim_value or 1 for dim in image.type.tensor_type.shape.dim]
    for axis, dim in enumerate(image.type.tensor_type.shape.dim):
        dim.dim_param = f"axis{axis}"
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    del model.graph.value_info[:]
    onnx.save(model, copy)
    return image.name, shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    print_header("Model", "Threads", "ms", *(f"10 x {what}" for what in FACTORS), "Holds")
    holds = []
    for source in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            copy, library = Path(folder, "model.onnx"), Path(folder, "model.so")
            name, shape = freed(source, copy)
            shapes = [shape, *(np.multiply(shape, factors) for factors in FACTORS.values())]
            qcompile.compile(copy, library, target=arguments.target, shapes={name: shapes})
            for threads in arguments.threads:
                model = qcompile.load(library, threads)
                calls = [partial(model.run, random_inputs(ports)) for ports, _ in model.variants]
                one, *tens = take_turns(calls, arguments.rounds, pause=0)
                holds.append(max(tens) <= LIMIT * one)
                ratios = (f"{ten / one:.1f}" for ten in tens)
                verdict = "yes" if holds[-1] else "NO"
                print_row(source.stem, threads, f"{1e3 * one:.3g}", *ratios, verdict)
    sys.exit(not all(holds))


if __name__ == "__main__":
    main()
