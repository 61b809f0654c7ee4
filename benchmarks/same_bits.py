"""Checks that whole models give this machine's bits on emulated CPUs, with two threads.

python -m benchmarks.same_bits resnet18_qdq.onnx mobilenet_v2_224_int8.tflite --rounding fp32
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import qcompile
from qcompile.devices import open_device, random_inputs

TARGETS = {
    "cortex-a7": "armv7",
    "cortex-a53": "aarch64-neon",
    "cortex-a72": "raspberry-pi-4",
    "cortex-a76": "raspberry-pi-5",
    "max": "aarch64-i8mm",
    "Nehalem": "x86-64-sse4",
    "Haswell": "x86-64-avx2",
}


def differences(model: Path, rounding: str, cpus: Sequence[str]) -> Iterator[int]:
    """For each CPU, how many bytes of the outputs differ from this machine's."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "model.so")
        qcompile.compile(model, library, rounding=rounding)
        here = qcompile.load(library, threads=1)
        inputs = random_inputs(here.inputs)
        expected = _bytes_of(here.run(inputs))
        for cpu in cpus:
            qcompile.compile(model, library, target=TARGETS[cpu], rounding=rounding)
            with open_device(f"qemu:{cpu}") as device:
                found = _bytes_of(device.load(library, threads=2).run(inputs))
            yield int(np.sum(found != expected))


def _bytes_of(outputs: dict[str, np.ndarray]) -> np.ndarray:
    return np.frombuffer(b"".join(array.tobytes() for array in outputs.values()), np.uint8)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--rounding", default="fp32")
    parser.add_argument("--cpus", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments = parser.parse_args()

    print(f"| Model | {' | '.join(arguments.cpus)} |\n" + "|---" * (len(arguments.cpus) + 1) + "|")
    failed = False
    for model in arguments.models:
        counts = list(differences(model, arguments.rounding, arguments.cpus))
        cells = (f"{count} bytes differ" if count else "same" for count in counts)
        print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)
        failed |= any(counts)
    return failed


if __name__ == "__main__":
    sys.exit(main())
