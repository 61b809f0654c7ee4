"""Measures a batch of candidates for one layer, and decides whether any of them wins.

A machine's speed drifts, so candidates are timed in rounds. In a round the default and the
candidates each run for one short turn, and only ratios of times within a round are used.
"""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from qcompile.devices.runner import RunnerDevice
from qcompile.schedules.core.knobs import Choice
from qcompile.schedules.core.records import Outcome
from qcompile.tuning.candidate_library import CandidateLibrary
from qcompile.tuning.clock import Clock
from qcompile.tuning.fleet import CONNECT_SECONDS, FAILURES, Fleet, cause_of
from qcompile.tuning.harness import TIMED_LAYER
from qcompile.tuning.tasks import TuningTask

T = TypeVar("T")

TURN_SECONDS = 0.003
TRIAL_ROUNDS, REMEASURE_ROUNDS = 5, 15
# To win, a candidate must take less than these shares of the default's and the winner's time.
WIN_OVER_DEFAULT, WIN_OVER_WINNER = 0.97, 0.985
# A candidate that takes this multiple of the default's time is not timed for a second round.
_GIVE_UP_RATIO = 1.5
# A candidate counts as hung after these seconds plus this multiple of the default's first call.
HANG_SECONDS, _HANG_RATIO = 3, 30
# How long after the end of the search a measurement may go on.
_OVERRUN_SECONDS = 1


class _CandidateError(Exception):
    """The device works, but what it ran has crashed, hung or given a wrong result."""


class CandidateBatch:
    """A job for the fleet. If its device is lost, it continues on another where it left off."""

    def __init__(
        self, task: TuningTask, candidates: Sequence[Choice], path: Path, fleet: Fleet, clock: Clock
    ) -> None:
        """`path` is the library of `candidates`, of which the first is the default.

        Candidates that an earlier batch measured are here only for re-measurement.
        """
        self._task, self._candidates, self._path = task, candidates, path
        self._fleet, self._clock = fleet, clock
        self._ratios = {c: task.ratios[c] for c in candidates if c in task.ratios}
        self._ratios[candidates[0]] = 1
        self._failed: dict[Choice, str] = {}  # each with its cause
        self._library_failure: str | None = None

    def update_task(self) -> None:
        """Gives the task the new ratios and failures. Call it from the search's thread, at the end.

        That thread reads the ratios of all tasks to propose candidates. It is also the one that
        Ctrl-C interrupts. The job's thread may see the runner die of the same Ctrl-C before that,
        and cannot tell it from a crash.
        """
        for choice, cause in self._failed.items():
            self._task.record(Outcome.FAILED, choice, note=cause)
        if self._library_failure is not None:
            record_library_failure(self._task, self._unmeasured(), self._library_failure)
        for choice in self._candidates[1:]:
            if choice in self._ratios:
                self._task.ratios[choice] = self._ratios[choice]
            elif choice in self._task.decided:  # it failed; the others ran out of time
                self._task.ratios[choice] = math.inf

    def __call__(self, device: RunnerDevice) -> None:
        self._device = device
        self._loaded: CandidateLibrary | None = None
        try:
            while (unmeasured := self._unmeasured()) and self._clock.search_left > 0:
                self._measure(self._load(), unmeasured[0])
            if not self._clock.stopped and (best := self._best_promising()):
                self._remeasure(self._load(), best)
        except _CandidateError as error:
            self._library_failure = str(error)

    def _unmeasured(self) -> list[Choice]:
        return [c for c in self._candidates if c not in self._ratios and c not in self._failed]

    def _load(self) -> CandidateLibrary:
        """Loads the library if need be. A call of the default gives the outputs to expect."""

        def load() -> CandidateLibrary:
            self._device.timeout = self._clock.timeout(CONNECT_SECONDS)
            library = CandidateLibrary(
                self._device, self._path, self._task.setup.threads, [self._task.sizes]
            )
            start = time.monotonic()
            self._expected = library.outputs(0)
            limit = HANG_SECONDS + _HANG_RATIO * (time.monotonic() - start)
            self._device.timeout = self._clock.timeout(limit)
            return library

        if not self._loaded:
            try:
                self._loaded = self._guarded(load)
            except _CandidateError:  # only the default has run, so the failure may be transient
                self._loaded = self._guarded(load)
        return self._loaded

    def _guarded(self, action: Callable[[], T]) -> T:
        try:
            return action()
        except FAILURES as error:
            self._loaded = None  # the failure may have corrupted the process's memory
            self._fleet.reconnect(self._device)
            raise _CandidateError(cause_of(error, self._device)) from None

    def _measure(self, library: CandidateLibrary, choice: Choice) -> None:
        def measure() -> np.ndarray:
            if library.outputs(self._candidates.index(choice)) != self._expected:
                raise ValueError("its output differs from the default's")
            times = self._time_rounds(library, [choice], 1)
            if times[0, 1] > _GIVE_UP_RATIO * times[0, 0]:
                return times
            return self._time_rounds(library, [choice], TRIAL_ROUNDS)

        try:
            self._record(Outcome.MEASURED, choice, self._guarded(measure), 1)
        except _CandidateError as error:
            self._fail(choice, error)

    def _best_promising(self) -> Choice | None:
        promising = [c for c in self._ratios if is_promising(self._task, c, self._ratios[c])]
        return min(promising, key=self._ratios.__getitem__, default=None)

    def _remeasure(self, library: CandidateLibrary, best: Choice) -> None:
        """Times `best` again and decides, since the least of many noisy times is biased low."""
        task = self._task
        winner = [task.fitted_winner] if task.fitted_winner else []
        try:
            times = self._guarded(
                lambda: self._time_rounds(library, [best, *winner], REMEASURE_ROUNDS)
            )
        except _CandidateError as error:
            return self._fail(best, error)
        if len(times) < TRIAL_ROUNDS:
            return  # the budget ended, so the next run will re-measure it
        # The time of `best` as a share of the default's, of its own and of the winner's.
        shares = times[:, 1:2] / times
        won = np.median(shares[:, 0]) < WIN_OVER_DEFAULT and np.quantile(shares[:, 0], 0.75) < 1
        if winner:
            won = won and np.median(shares[:, 2]) < WIN_OVER_WINNER
        self._record(Outcome.FASTER if won else Outcome.LOST, best, times, 1)
        if won:
            task.withdraw("another was faster", but=best)
        elif winner:
            self._record(Outcome.MEASURED, winner[0], times, 2)

    def _time_rounds(
        self, library: CandidateLibrary, choices: Sequence[Choice], rounds: int
    ) -> np.ndarray:
        """A row of seconds for each round: the default's, and then those of `choices`.

        There are fewer rows than `rounds` if the budget ends.
        """
        numbers = [0, *map(self._candidates.index, choices)]
        times = np.empty((rounds, len(numbers)))
        for done, row in enumerate(times):
            # Each round starts with another candidate, so that no position favors one.
            for column in np.roll(range(len(numbers)), done):
                layers = library.time_layers(numbers[column], TURN_SECONDS)
                own = [layer.tensor == TIMED_LAYER for layer in library.layers[numbers[column]]]
                row[column] = max(layers[own].sum(), 1e-9)
            if self._clock.stopped or self._clock.search_left < -_OVERRUN_SECONDS:
                return times[: done + 1]
        return times

    def _record(self, outcome: Outcome, choice: Choice, times: np.ndarray, column: int) -> None:
        self._ratios[choice] = ratio = float(np.median(times[:, column] / times[:, 0]))
        seconds = float(np.median(times[:, 0]))
        self._task.record(outcome, choice, (ratio * seconds, seconds))

    def _fail(self, choice: Choice, error: Exception) -> None:
        self._ratios.pop(choice, None)
        self._failed[choice] = str(error)


def is_promising(task: TuningTask, choice: Choice, ratio: float) -> bool:
    """Whether a measured candidate is fast enough to be re-measured for a win."""
    winner = task.fitted_winner
    to_beat = WIN_OVER_WINNER * task.ratios.get(winner, task.ratio) if winner else 1
    return choice not in task.decided and ratio < min(WIN_OVER_DEFAULT, to_beat)


def record_library_failure(task: TuningTask, choices: Sequence[Choice], cause: str) -> None:
    """A library failed to build or load. With several new candidates, each is retried alone."""
    if len(choices) == 1:
        task.record(Outcome.FAILED, choices[0], note=cause)
    else:
        task.to_retry_alone += choices
