"""Races qcompile against ONNX Runtime and OpenVINO, called from Python, in one interleaved run.

    python -m benchmarks.race resnet18_qdq.onnx resnet50_qdq.onnx --threads 1 2

The contestants take turns for several rounds. A time is the median over rounds of a turn's median
call, and a speed-up is the faster peer's time divided by ours.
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
from benchmarks.contestants import PEERS, Call, Feeds, ours

OURS = "qcompile"
TURN_SECONDS = 0.3
# Lets the last contestant's threads stop spinning, so that they take no core from the next.
PAUSE_SECONDS = 0.15


def turn(call: Call) -> float:
    time.sleep(PAUSE_SECONDS)
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(model: Path, library: Path, threads: int, rounds: int) -> dict[str, float]:
    feeds = random_feeds(library)
    calls = {OURS: ours(library, feeds, threads)}
    for name, prepare in PEERS.items():
        try:
            calls[name] = prepare(model, feeds, threads)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            print(f"{name} cannot load {model.name}: {cause}", file=sys.stderr)
    turns = [{name: turn(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(times[name] for times in turns) for name in calls}


def random_feeds(library: Path) -> Feeds:
    rng = np.random.default_rng(0)
    inputs = qcompile.load(library, threads=1).inputs
    return {port.name: rng.uniform(0, 2, port.shape).astype(port.dtype) for port in inputs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    names, speedups = [OURS, *PEERS], []
    print(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0], end="\n\n")
    print(f"| Model | Threads | {' | '.join(f'{name}, ms' for name in names)} | Speed-up |")
    print("|---" * (len(names) + 3) + "|")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "model.so")
            print(qcompile.compile(model, library, target=arguments.target), file=sys.stderr)
            for threads in arguments.threads:
                times = race(model, library, threads, arguments.rounds)
                speedups.append(min(times[n] for n in PEERS if n in times) / times[OURS])
                cells = [f"{1e3 * times[n]:.2f}" if n in times else "fails" for n in names]
                print(f"| {model.stem} | {threads} | {' | '.join(cells)} | {speedups[-1]:.2f} |")
    print(f"\nGeometric mean {statistics.geometric_mean(speedups):.2f}, least {min(speedups):.2f}")


if __name__ == "__main__":
    main()
