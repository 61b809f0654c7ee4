"""Races qcompile against ONNX Runtime, LiteRT and OpenVINO, from Python, in one interleaved run.

    python -m benchmarks.race resnet18_qdq.onnx model.tflite --threads 1 2
    python -m benchmarks.race FOLDER... --avx2 --json race.json
    python -m benchmarks.race FOLDER... --against a7d9134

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
from benchmarks.earlier import Revision, gain
from benchmarks.models import add_models, compiled, options_of
from benchmarks.peers import OURS, PEERS, READERS, Arrays, ours
from benchmarks.tables import cpu_name, print_header, print_row
from qcompile.layers import read_layers
from qcompile.tools.race.peers import Call, difference
from qcompile.tools.race.timing import take_turns


def race(
    model: Path, feeds: Arrays, own: Call, threads: int, rounds: int
) -> tuple[dict[str, float], str]:
    """The time of our `own` call and of each peer that loads the model, and our difference."""
    calls, readers = {OURS: own}, READERS.get(model.suffix, ())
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
    parser.add_argument("--against", metavar="REVISION", help="also race that git revision")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw them there, as SVG")
    arguments = parser.parse_args()
    if arguments.avx2:
        arguments.target = "x86-64-avx2"
        hold_to_avx2()

    with tempfile.TemporaryDirectory() as scratch:
        earlier = None
        if arguments.against:
            kept = (arguments.libraries or Path(scratch)) / Path(arguments.target).stem
            earlier = Revision(arguments.against, kept / arguments.against)
        report(arguments, earlier)


def report(arguments: argparse.Namespace, earlier: Revision | None) -> None:
    names, cases, level = [OURS, *PEERS], [], ""
    over_title = [f"Over {arguments.against}"] if earlier else []
    times_ms = (f"{name}, ms" for name in names)
    print_header("Model", "Integer", "Difference", "Threads", *times_ms, "Speed-up", *over_title)
    gains = []
    for model, library in compiled(arguments):
        level, feeds = qcompile.load(library, threads=1).level, random_feeds(library)
        share = f"{integer_share(library, level):.0%}"
        for threads in arguments.threads:
            own = ours(library, feeds, threads)
            times, gap = race(model, feeds, own, threads, arguments.rounds)
            ms = {name: 1e3 * seconds for name, seconds in times.items()}
            speedup = min((ms[name] / ms[OURS] for name in PEERS if name in ms), default=None)
            cases.append({"model": model.stem, "threads": threads, "ms": ms, "speedup": speedup})
            cells = [f"{ms[name]:.3g}" if name in ms else "" for name in names]
            cells.append(f"{speedup:.2f}" if speedup else "")
            if earlier:
                options = ["--target", arguments.target, *options_of(model, arguments)]
                gains.append(gain(own, earlier.call(model, options, feeds, threads)))
                cells.append(f"{gains[-1]:.2f}")
            print_row(model.stem, share, gap, threads, *cells)

    speedups = [case["speedup"] for case in cases if case["speedup"]]
    mean = statistics.geometric_mean(speedups) if speedups else None
    if mean:
        print(
            f"\nFor `{level}`, the geometric mean is {mean:.2f} and the least {min(speedups):.2f}."
        )
    if gains:
        over, least = statistics.geometric_mean(gains), min(gains)
        print(f"Over {arguments.against}, the mean is {over:.2f} and the least {least:.2f}.")
    results = {"cpu": cpu_name(), "level": level, "geometric_mean": mean, "cases": cases}
    if arguments.chart:
        arguments.chart.write_text("\n".join(chart(results)) + "\n", encoding="utf-8")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
