"""Races one library with run-time sizes against libraries for fixed sizes, and against the peers.

    python -m benchmarks.sizes minilm_dynamic.onnx ppocr_rec_qdq.onnx yolo11n_dynamic_qdq.onnx

All take turns at each size. Compile times are CPU seconds with the cache off. Resident memory is a
fresh process's growth from loading the library and making one call.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import qcompile
from benchmarks.peers import PEERS, READERS, Arrays, ours
from benchmarks.race import random_feeds
from benchmarks.tables import print_header, print_row, print_titles
from qcompile.tools.race.timing import take_turns


@dataclass(frozen=True)
class Sweep:
    shape: str  # for every input, with a {} for each size
    ranges: tuple[str, ...]
    sizes: tuple[tuple[int, ...], ...]


SWEEPS = {
    "minilm_dynamic": Sweep("{},{}", ("1..8", "1..256"), ((1, 7), (1, 128), (3, 45), (8, 256))),
    "ppocr_rec_qdq": Sweep(
        "{},3,48,{}", ("1..6", "32..960"), ((1, 32), (1, 320), (3, 200), (1, 960))
    ),
    "yolo11n_dynamic_qdq": Sweep(
        "1,3,{},{}", ("32..960", "32..960"), ((32, 32), (224, 320), (640, 640), (960, 960))
    ),
}

_RESIDENT = """
import mmap, sys, numpy, qcompile

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

feeds, before = dict(numpy.load(sys.argv[2])), resident()
model = qcompile.load(sys.argv[1], 1)
model.run(feeds)
print(resident() - before)
"""


def build(model: Path, shape: str, library: Path) -> float:
    """Compiles unless the library is there already, and returns the CPU seconds that it took."""
    note = library.with_suffix(".seconds")
    if not note.exists():
        command = [sys.executable, "-m", "qcompile", "compile", model, "-o", library]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        environment = os.environ | {"QCOMPILE_CACHE": "off"}
        command.append(f"--shape=*={shape}")
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
        note.write_text(str(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before))
    return float(note.read_text())


def resident_megabytes(library: Path, feeds: Arrays) -> str:
    np.savez(stored := library.with_suffix(".npz"), **feeds)
    grown = subprocess.check_output([sys.executable, "-c", _RESIDENT, library, stored])
    return f"{int(grown) / 1e6:.0f}"


def sweep(model: Path, folder: Path, arguments: argparse.Namespace) -> list[object]:
    """Prints a row for each size and thread count, and returns the model's summary."""
    plan, ranged = SWEEPS[model.stem], folder / f"{model.stem}.so"
    seconds = build(model, plan.shape.format(*plan.ranges), ranged)
    fixed_seconds, ratios, speedups = [], [], []
    for size in plan.sizes:
        shape = plan.shape.format(*size)
        fixed = folder / f"{model.stem}-{shape}.so"
        fixed_seconds.append(build(model, shape, fixed))
        feeds = random_feeds(fixed)
        found, expected = (qcompile.load(each, 1).run(feeds) for each in (ranged, fixed))
        if any(found[name].tobytes() != expected[name].tobytes() for name in expected):
            sys.exit(f"{model.name} at {shape} differs from the library for that size")
        memory = " / ".join(resident_megabytes(each, feeds) for each in (ranged, fixed))
        for threads in arguments.threads:
            calls = [ours(each, feeds, threads) for each in (ranged, fixed)]
            calls += [PEERS[name](model, feeds, threads) for name in READERS[".onnx"]]
            own, of_fixed, *peers = times = take_turns(calls, arguments.rounds, seconds=0.1)
            ratios.append(own / of_fixed)
            speedups.append(min(peers) / own)
            cells = [f"{1e3 * each:.3g}" for each in times]
            print_row(
                model.stem,
                shape,
                threads,
                *cells,
                f"{ratios[-1]:.2f}",
                f"{speedups[-1]:.2f}",
                memory,
            )
    figures = statistics.geometric_mean(ratios), min(speedups)
    compiling = seconds, statistics.median(fixed_seconds)
    return [model.stem, *(f"{x:.2f}" for x in figures), *(f"{x:.0f}" for x in compiling)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path, help=f"any of {', '.join(SWEEPS)}")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--libraries", type=Path, metavar="FOLDER", help="keep the libraries here")
    arguments = parser.parse_args()
    times = (f"{name}, ms" for name in ("Ranges", "Fixed", *READERS[".onnx"]))
    print_header(
        "Model", "Shape", "Threads", *times, "Over fixed", "Speed-up", "MB: ranges / fixed"
    )
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (arguments.libraries or Path(scratch)) / "sizes").mkdir(
            parents=True, exist_ok=True
        )
        summaries = [sweep(model, folder, arguments) for model in arguments.models]
    print()
    print_titles("Model", "Over fixed, mean", "Least speed-up", "Compiling, s", "Fixed, s")
    for summary in summaries:
        print_row(*summary)


if __name__ == "__main__":
    main()
