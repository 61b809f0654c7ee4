"""Threads on more cores than two, and on cores of two kinds.

    python -m benchmarks.threads slowed FOLDER...     # measured, with one of two threads slowed
    python -m benchmarks.threads simulated FOLDER...  # on fast and slow cores, by a virtual clock
    python -m benchmarks.threads serial FOLDER...     # what limits each model's speed-up

The models must have fixed sizes and no loops, and the target one level. For `slowed` and
`simulated`, the exit status is 1 if a model whose call takes a fifth of a millisecond or more
misses a limit. Shorter ones have too few iterations in a step to give a slow core any.
"""

import argparse
import ctypes
import statistics
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

import qcompile
from benchmarks.models import add_models, compiled
from benchmarks.pool_simulation import PoolSimulation, SimulatedCore, StepCost, built
from benchmarks.tables import print_header, print_row
from qcompile.devices import open_device, random_inputs
from qcompile.tools.race.timing import turn

SLOWNESS = 5
IDEAL_SPEED_UP = 1 + 1 / SLOWNESS
LIMIT = 1.15  # times the ideal
SHORT_CALL_SECONDS = 2e-4
_SHORT_ROUNDS = 4  # that take about as long as a usual one

Libraries = Iterable[tuple[Path, Path]]


def _shim(folder: Path) -> ctypes.CDLL:
    return built(Path(__file__).with_name("slow_thread.c"), folder)


def _verdict(holds: bool, seconds: float) -> str:
    return "yes" if holds else "no, too short" if seconds < SHORT_CALL_SECONDS else "NO"


def slowed(libraries: Libraries, folder: Path, rounds: int) -> list[str]:
    shim, verdicts = _shim(folder), []
    cases = "Worker slowed, times the ideal", "Caller slowed"
    print_header("Model", "1 thread, ms", "2 equal threads, speed-up", *cases, "Holds")
    for source, library in libraries:
        model = qcompile.load(library, threads=1)
        if shim.wrap_stages(model._library.interface.description):
            sys.exit(f"cannot write to the steps of {library}")
        feeds, turns = random_inputs(model.inputs), []
        settings = (1, 1, 1), (2, 1, 1), (2, 1, SLOWNESS), (2, SLOWNESS, 1)
        contexts = [(model.context(threads), slowness) for threads, *slowness in settings]
        for _ in range(_SHORT_ROUNDS * rounds):
            times = []
            for context, slowness in contexts:
                shim.set_slowness(*slowness)
                times.append(turn(partial(context.run, feeds), seconds=0.04, pause=0.002))
            turns.append(times)
        # Ratios within a round, because a shared machine's speed drifts.
        one = statistics.median(times[0] for times in turns)
        _, two, *uneven = np.median([np.divide(times, times[0]) for times in turns], axis=0)
        ratios = [share * IDEAL_SPEED_UP for share in uneven]
        verdicts.append(_verdict(max(ratios) <= LIMIT, one))
        cells = (f"{x:.2f}" for x in (1 / two, *ratios))
        print_row(source.name, f"{1e3 * one:.3g}", *cells, verdicts[-1])
    return verdicts


def step_costs(library: Path, shim: ctypes.CDLL) -> list[StepCost]:
    """The steps as one thread runs them here. A depth-first group is one step."""
    with open_device("local") as device:
        loaded = device.load(library, 1)
        seconds = loaded.time_steps(random_inputs(loaded.variants[0][0]), 0.1, 5).min(axis=0)
    model, shapes = qcompile.load(library, threads=1), np.empty((len(seconds), 2), np.int32)
    shim.describe_steps(model._library.interface.description, shapes.ctypes)
    ends = np.flatnonzero(shapes[:, 0])
    times = np.diff(1e9 * seconds.cumsum()[ends], prepend=0)
    pairs = zip(shapes[ends].tolist(), times.tolist(), strict=True)
    return [StepCost(iterations, time, halo) for (iterations, halo), time in pairs]


def simulated(libraries: Libraries, folder: Path, rounds: int) -> list[str]:
    shim, simulate, verdicts = _shim(folder), PoolSimulation(folder), []
    fast, slow = SimulatedCore(), SimulatedCore(SLOWNESS)
    pairs = {"Fast + slow, times the ideal": [fast, slow], "Slow + fast": [slow, fast]}
    boards = {
        "4 fast, speed-up": [fast] * 4,
        "4 fast + 4 slow": [fast] * 4 + [slow] * 4,
        "4 slow + 4 fast": [slow] * 4 + [fast] * 4,
        "8 fast": [fast] * 8,
    }
    print_header("Model", *pairs, *boards, "Holds")
    for source, library in libraries:
        steps = step_costs(library, shim)
        one = sum(step.nanoseconds for step in steps)
        calls = 48 if one > 1e9 * SHORT_CALL_SECONDS else 1200  # until the pool has settled
        ratios = [simulate(steps, x, calls).settled * IDEAL_SPEED_UP / one for x in pairs.values()]
        gains = [one / simulate(steps, cores, calls).settled for cores in boards.values()]
        verdicts.append(_verdict(max(ratios) <= LIMIT and min(gains[1:]) > gains[0], one / 1e9))
        print_row(source.name, *(f"{x:.2f}" for x in (*ratios, *gains)), verdicts[-1])
    return verdicts


def serial(libraries: Libraries, folder: Path, rounds: int) -> list[str]:
    limits = "In steps of 2 to 7 iterations", "Predicted speed-up, 2 cores", "4 cores", "8 cores"
    print_header("Model", "Serial share", *limits)
    for source, library in libraries:
        scaling = qcompile.bench(library, threads=1, per_layer=True).variants[0].scaling
        assert scaling
        shares = f"{scaling.serial_share:.1%}", f"{scaling.narrow_share:.0%}"
        print_row(source.name, *shares, *(f"{x:.2f}" for x in scaling.speed_ups.values()))
    return []


def main() -> None:
    tables = {table.__name__: table for table in (slowed, simulated, serial)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=tables)
    add_models(parser)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        verdicts = tables[arguments.table](compiled(arguments), Path(folder), arguments.rounds)
    sys.exit("NO" in verdicts)


if __name__ == "__main__":
    main()
