"""Builds a folder for each model and batch size, to be checked and timed on a machine with a GPU.

python -m benchmarks.gpu_pack resnet50_qdq.onnx --target cuda-sm90 --batches 1 32 -o build/gpu
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import qcompile
from qcompile import runtime
from qcompile.cli.bench import random_inputs
from qcompile.targets import find_target, runs_here

MOST_BYTES = 60_000_000
# Like a GPU, it rounds every float product, so that models with float layers have its bits too.
WITHOUT_FMA = "x86-64-sse4"


def pack(model: Path, target: str, batch: int, parent: Path) -> Path:
    """The folder holds one sample of each input, which its script repeats `batch` times."""
    folder = parent / f"{model.stem}-{batch}"
    folder.mkdir(parents=True, exist_ok=True)
    witness = WITHOUT_FMA if runs_here(find_target(WITHOUT_FMA)) else "host"
    with tempfile.TemporaryDirectory() as scratch:
        cpu = qcompile.load(qcompile.compile(model, Path(scratch, "1.so"), target=witness).library)
        samples, shapes = random_inputs(cpu.inputs), None
        if batch > 1:
            shapes = {port.name: (batch * port.shape[0], *port.shape[1:]) for port in cpu.inputs}
            report = qcompile.compile(model, Path(scratch, "n.so"), target=witness, shapes=shapes)
            cpu = qcompile.load(report.library)
    feeds = {name: np.concatenate([x] * batch) if shapes else x for name, x in samples.items()}
    qcompile.compile(model, folder / "model.so", target=target, shapes=shapes)
    np.savez(folder / "inputs.npz", *samples.values())
    np.savez_compressed(folder / "outputs.npz", *cpu.run(feeds).values())
    (folder / "case.json").write_text(json.dumps({"model": model.name, "batch": batch}))
    shutil.copy(runtime.__file__, folder)
    shutil.copy(Path(__file__).with_name("gpu_check.py"), folder / "check.py")
    if model.suffix == ".onnx" and _size(folder) + model.stat().st_size < MOST_BYTES:
        shutil.copyfile(model, folder / "model.onnx")  # for the peer
    return folder


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="cuda-sm90")
    parser.add_argument("--batches", nargs="+", type=int, default=[1])
    parser.add_argument("-o", "--output", type=Path, default=Path("build/gpu"))
    arguments = parser.parse_args()
    for model in arguments.models:
        for batch in arguments.batches:
            folder = pack(model, arguments.target, batch, arguments.output)
            print(f"{folder}: {_size(folder) / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
