"""The runtime's thread pool on cores that this machine need not have, against a virtual clock.

The pool's code is the library's own. A step's iterations cost alike, give or take a tenth, and a
slow core takes a fixed multiple of the time for everything. Caches and the memory bus are left
out, except that an atomic word which another thread has written costs a miss.
"""

import ctypes
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import qcompile

C_FOLDER = Path(qcompile.__file__).parent / "codegen" / "c"


class StepCost(NamedTuple):
    iterations: int
    nanoseconds: float  # of them all, on a fast core
    halo: int = 0  # as in `qc_depth_first`
    threads: int = 0  # a `StepThreads`


class SimulatedCore(NamedTuple):
    slowness: float = 1
    later_slowness: float | None = None  # in the second half of the calls, if it changes
    capacity: float = 1  # what the system says of it


@dataclass(frozen=True)
class SimulatedCalls:
    nanoseconds: np.ndarray  # by call
    iterations: np.ndarray  # of the last call, by step and thread

    @property
    def settled(self) -> float:
        """The mean time of the last third of the calls."""
        return float(self.nanoseconds[-(len(self.nanoseconds) // 3) :].mean())


def built(source: Path, folder: Path) -> ctypes.CDLL:
    """A C file that includes the runtime's own, as a loaded library."""
    library = folder / f"{source.stem}.so"
    options = ["-shared", "-O2", "-D_GNU_SOURCE", f"-I{C_FOLDER}", str(source), "-o", str(library)]
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *options], check=True)
    return ctypes.CDLL(str(library))


class PoolSimulation:
    def __init__(self, folder: Path) -> None:
        self._simulate = built(Path(__file__).with_suffix(".c"), folder).simulate

    def __call__(
        self,
        steps: Sequence[StepCost],
        cores: Sequence[SimulatedCore],
        calls: int = 24,
        pause_ns: float = 0,
    ) -> SimulatedCalls:
        """The caller is on the first core."""
        costs = np.array(
            [(s.iterations, s.halo, s.threads, s.nanoseconds) for s in steps],
            np.dtype("i4, i4, i4, f8", align=True),
        )
        speeds = np.array([(c.slowness, c.later_slowness or c.slowness, c.capacity) for c in cores])
        speeds = speeds.astype(float)
        times, iterations = np.empty(calls), np.empty((len(steps), len(cores)), np.int64)
        given = len(steps), costs.ctypes, len(cores), speeds.ctypes, ctypes.c_double(pause_ns)
        if faults := self._simulate(*given, calls, times.ctypes, iterations.ctypes):
            raise AssertionError(f"{faults} pieces were missed, repeated or run out of turn")
        return SimulatedCalls(times, iterations)
