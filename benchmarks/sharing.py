"""Checks that a library is a good neighbour: idle between calls, and unharmed by crowded cores.

    python -m benchmarks.sharing model.so

The exit status is 1 if a case is over its limit.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

import qcompile
from benchmarks.tables import print_header, print_row
from qcompile.devices import random_inputs
from qcompile.tools.race.timing import take_turns

ROUNDS = 5


def caller(library: Path, threads: int | None = None) -> Callable[[], object]:
    model = qcompile.load(library, threads)
    return partial(model.run, random_inputs(model.inputs))


def idle_share(library: Path) -> float:
    """The share of one core that is used in the pauses between ten calls a second."""
    call, threads = caller(library), qcompile.load(library).threads
    working, before = 0.0, time.process_time()
    for _ in range(20):
        started = time.perf_counter()
        call()
        working += time.perf_counter() - started
        time.sleep(0.1)
    # A running worker's time is booked late, so the pauses cannot be measured by themselves.
    return max(0, time.process_time() - before - threads * working) / 2


def too_many_threads(library: Path) -> float:
    many, usual = take_turns([caller(library, 1024), caller(library)], ROUNDS)
    return many / usual


def keep_calling(library: Path, started: Event) -> None:
    call = caller(library)
    while True:
        call()
        started.set()


def two_processes(library: Path) -> float:
    """The slowdown beside a second process, ideally 2. It uses means, which show every stall."""

    def mean_seconds() -> float:
        started, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < 1:
            call()
            calls += 1
        return elapsed / calls

    call, started = caller(library), multiprocessing.Event()
    alone = mean_seconds()
    other = multiprocessing.Process(target=keep_calling, args=(library, started), daemon=True)
    other.start()
    started.wait()
    crowded = mean_seconds()
    other.terminate()
    return crowded / alone


CASES = {
    "share of a core between 10 calls a second": (idle_share, 0.02),
    "time with 1,024 threads, against the default": (too_many_threads, 1.2),
    "time beside a second process, against alone": (two_processes, 3),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", type=Path)
    library, within = parser.parse_args().library, []
    print_header("Case", "Figure", "Limit")
    for title, (measure, limit) in CASES.items():
        figure = measure(library)
        print_row(title, f"{figure:.3f}", limit)
        within.append(figure <= limit)
    sys.exit(not all(within))


if __name__ == "__main__":
    main()
