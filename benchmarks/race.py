"""Races qcompile against ONNX Runtime, LiteRT and OpenVINO, from Python, in one interleaved run.

    python -m benchmarks.race resnet18_qdq.onnx model.tflite --threads 1 2

The contestants take turns for several rounds. A time is the median over rounds of a turn's median
call, and a speed-up is the fastest peer's time divided by ours. The difference is the largest one
from the format's own runtime on a random input, as a share of that output's range.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import qcompile
from benchmarks.contestants import OURS, PEERS, READERS, Arrays, Call, ours
from qcompile.report import Report

TURN_SECONDS = 0.2
# Lets the last contestant's threads stop spinning, so that they take no core from the next.
PAUSE_SECONDS = 0.1


def turn(call: Call, seconds: float = TURN_SECONDS, pause: float = PAUSE_SECONDS) -> float:
    time.sleep(pause)
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(model: Path, library: Path, threads: int, rounds: int) -> tuple[dict[str, float], str]:
    """The time of each contestant that loads the model, and our difference as text."""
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
    turns = [{name: turn(call) for name, call in calls.items()} for _ in range(rounds)]
    times = {name: statistics.median(each[name] for each in turns) for name in calls}
    return times, difference(first[OURS], first[readers[0]]) if compared else ""


def random_feeds(library: Path) -> Arrays:
    """Bytes over their whole range; other types between 0 and 2, which suits masks and indices."""
    rng, feeds = np.random.default_rng(0), {}
    for port in qcompile.load(library, threads=1).inputs:
        high = 256 if port.dtype.itemsize == 1 else 2
        feeds[port.name] = rng.uniform(0, high, port.shape).astype(port.dtype)
    return feeds


def difference(actual: Arrays, expected: Arrays) -> str:
    pairs = [(actual[name].astype(float), expected[name].astype(float)) for name in actual]
    largest = max(np.abs(a - b).max() / (np.ptp(b) or 1) for a, b in pairs)
    return f"{100 * largest:.2g}%" if largest else "0"


def compile_model(model: Path, library: Path, arguments: argparse.Namespace) -> Report:
    """`--shape` is for those of the models that need it."""
    try:
        return qcompile.compile(model, library, target=arguments.target)
    except qcompile.CompileError:
        if not arguments.shape:
            raise
        pairs = (each.rsplit("=", 1) for each in arguments.shape)
        shapes = {name: [int(size) for size in sizes.split(",")] for name, sizes in pairs}
        return qcompile.compile(model, library, target=arguments.target, shapes=shapes)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shape", action="append", metavar="NAME=1,128")
    arguments = parser.parse_args()

    names, speedups = [OURS, *PEERS], []
    print(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0], end="\n\n")
    titles = ["Model", "Integer", "Difference", "Threads", *(f"{n}, ms" for n in names), "Speed-up"]
    print_row(*titles)
    print_row(*["---"] * len(titles))
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "model.so")
            share = compile_model(model, library, arguments).integer_share
            for threads in arguments.threads:
                times, gap = race(model, library, threads, arguments.rounds)
                ratios = [times[name] / times[OURS] for name in PEERS if name in times]
                speedups += sorted(ratios)[:1]
                cells = (f"{1e3 * times[n]:.3g}" if n in times else "" for n in names)
                speedup = f"{min(ratios):.2f}" if ratios else ""
                print_row(model.stem, f"{share or 0:.0%}", gap, threads, *cells, speedup)
    if speedups:
        mean = statistics.geometric_mean(speedups)
        print(f"\nGeometric mean {mean:.2f}, least {min(speedups):.2f}")


if __name__ == "__main__":
    main()
