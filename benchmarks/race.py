"""Races qcompile against ONNX Runtime, LiteRT and OpenVINO, from Python, in one interleaved run.

    python -m benchmarks.race resnet18_qdq.onnx model.tflite --threads 1 2
    python -m benchmarks.race FOLDER... --avx2 --json race.json

The runtimes take turns for several rounds. A time is the median over rounds of a turn's median
call, and a speed-up is the fastest peer's time divided by ours. The difference is the largest one
from the format's own runtime on a random input, as a share of that output's range.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import qcompile
from benchmarks.chart import chart
from benchmarks.models import add_models, compiled
from benchmarks.peers import OURS, PEERS, READERS, Arrays, ours
from benchmarks.tables import cpu_name, print_header, print_row
from qcompile.layers import read_layers
from qcompile.tools.race.peers import difference
from qcompile.tools.race.timing import take_turns


def race(model: Path, library: Path, threads: int, rounds: int) -> tuple[dict[str, float], str]:
    """The time of each runtime that loads the model, and our difference as text."""
    feeds, readers = random_feeds(library), READERS.get(model.suffix, ())
    calls = {OURS: ours(library, feeds, threads)}
    first = {OURS: calls[OURS]()}
    for name in readers:
        try:
            call = PEERS[name](model, feeds, threads)
            first[name], calls[name] = call(), call
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().splitlines()[-1]
            print(f"{name} cannot run {model.name}: {cause}", file=sys.stderr)
    compared = readers and readers[0] in first
    times = dict(zip(calls, take_turns(calls.values(), rounds), strict=True))
    if not compared:
        return times, ""
    gap = difference(first[OURS], first[readers[0]])
    return times, f"{100 * gap:.2g}%" if gap else "0"


def random_feeds(library: Path) -> Arrays:
    """Bytes over their whole range; other types between 0 and 2, which suits masks and indices."""
    rng, feeds = np.random.default_rng(0), {}
    for port in qcompile.load(library, threads=1).inputs:
        high = 256 if port.dtype.itemsize == 1 else 2
        feeds[port.name] = rng.uniform(0, high, port.shape).astype(port.dtype)
    return feeds


def integer_share(library: Path, level: str) -> float:
    layers = read_layers(library)[level][0]
    integer = sum(layer.multiply_adds for layer in layers if "int" in layer.precision)
    return integer / (sum(layer.multiply_adds for layer in layers) or 1)


def hold_to_avx2() -> None:
    """Hides all later extensions from the runtimes that this process imports from now on."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("only_avx2.c"), Path(folder, "only_avx2.so")
        options = ["-shared", "-O1", source, "-o", library]
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *options], check=True)
        if ctypes.CDLL(library).hide_features():
            sys.exit("--avx2 needs a CPU and a kernel that can make `cpuid` fault")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_models(parser)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--avx2", action="store_true", help="hold every runtime to AVX2")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw them there, as SVG")
    arguments = parser.parse_args()
    if arguments.avx2:
        arguments.target = "x86-64-avx2"
        hold_to_avx2()

    names, cases, level = [OURS, *PEERS], [], ""
    print_header(
        "Model", "Integer", "Difference", "Threads", *(f"{n}, ms" for n in names), "Speed-up"
    )
    for model, library in compiled(arguments):
        level = qcompile.load(library, threads=1).level
        share = f"{integer_share(library, level):.0%}"
        for threads in arguments.threads:
            times, gap = race(model, library, threads, arguments.rounds)
            ms = {name: 1e3 * seconds for name, seconds in times.items()}
            speedup = min((ms[name] / ms[OURS] for name in PEERS if name in ms), default=None)
            cases.append({"model": model.stem, "threads": threads, "ms": ms, "speedup": speedup})
            cells = (f"{ms[name]:.3g}" if name in ms else "" for name in names)
            print_row(model.stem, share, gap, threads, *cells, f"{speedup:.2f}" if speedup else "")

    speedups = [case["speedup"] for case in cases if case["speedup"]]
    mean = statistics.geometric_mean(speedups) if speedups else None
    if mean:
        print(
            f"\nFor `{level}`, the geometric mean is {mean:.2f} and the least {min(speedups):.2f}."
        )
    results = {"cpu": cpu_name(), "level": level, "geometric_mean": mean, "cases": cases}
    if arguments.chart:
        arguments.chart.write_text("\n".join(chart(results)) + "\n", encoding="utf-8")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
