"""The tuner's loop: pick a layer, propose candidates, build them, and have a device measure them.

Building happens in the caller's thread, and measuring in the fleet's. TVM's MetaSchedule is not
used: it mutates the trace of a schedule, while our knobs also shape the tensor expression and the
packed weights.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from qcompile.errors import first_line, internal_errors
from qcompile.schedules.core.knobs import Choice, UnfitError
from qcompile.schedules.core.records import Outcome
from qcompile.support.cache import kept_in
from qcompile.tuning.batch import CandidateBatch, is_promising, record_library_failure
from qcompile.tuning.candidate_library import write_candidate_library
from qcompile.tuning.clock import Clock
from qcompile.tuning.fleet import Fleet
from qcompile.tuning.harness import LayerHarness
from qcompile.tuning.proposals import Proposer
from qcompile.tuning.tasks import TuningTask

BATCH_SIZE = 9  # new candidates in one library, which share the cost of linking
MOST_BATCHES = 10**6

# A batch is begun only if the time left is at least this share of the last one's build time.
_LEAST_TIME_LEFT = 0.8


class Search:
    def __init__(
        self,
        tasks: Sequence[TuningTask],
        model_bytes: int,
        fleet: Fleet,
        clock: Clock,
        folder: Path,
    ) -> None:
        self._fleet, self._clock, self._folder = fleet, clock, folder
        self._proposers = {task: Proposer(task, tasks) for task in tasks}
        self._harnesses = {task: LayerHarness(task, model_bytes) for task in tasks}
        self._unfinished = list(tasks)  # those that may have candidates left
        self._running: dict[TuningTask, tuple[CandidateBatch, Future[None]]] = {}
        self._batches = 0
        self._build_seconds = 0.0  # of the last batch

    def run(self, reserve: Callable[[], float]) -> None:
        """Runs batches until the candidates run out, or all but `reserve()` seconds of the time."""
        while self._batches < MOST_BATCHES and (task := self._next_task(reserve)):
            if candidates := self._next_candidates(task):
                self._batches += 1
                self._start_batch(task, candidates)
            else:
                self._unfinished.remove(task)
        for task in list(self._running):
            self._finish_batch(task)
        self._clock.reserved = 0

    def _next_task(self, reserve: Callable[[], float]) -> TuningTask | None:
        """Waits until another batch may be built, and picks its task. None ends the search."""
        while True:
            for task in [task for task, (_, job) in self._running.items() if job.done()]:
                self._finish_batch(task)
            self._clock.reserved = reserve()
            if self._clock.search_left <= _LEAST_TIME_LEFT * self._build_seconds:
                return None
            idle = [task for task in self._unfinished if task not in self._running]
            # While remote devices measure, one more batch is built, so that none of them waits.
            room = 1 if self._fleet.is_local else len(self._fleet.devices) + 1
            if idle and len(self._running) < room:
                return max(idle, key=_priority)
            if not self._running:
                return None
            wait([job for _, job in self._running.values()], return_when=FIRST_COMPLETED)

    def _next_candidates(self, task: TuningTask) -> list[Choice]:
        """The default, the winner so far, and those to compare with them. Empty if none is left."""
        if task.to_retry_alone:
            others = [task.to_retry_alone.pop()]
        else:
            # An earlier batch may have left a fast candidate without its re-measurement.
            promising = (c for c, ratio in task.ratios.items() if is_promising(task, c, ratio))
            others = sorted(promising, key=task.ratios.__getitem__)[:1]
            others += self._proposers[task].propose(BATCH_SIZE)
        if not others:
            return []
        return list(dict.fromkeys(filter(None, [task.default, task.fitted_winner, *others])))

    def _start_batch(self, task: TuningTask, candidates: Sequence[Choice]) -> None:
        path, start = self._folder / f"batch{self._batches}.so", self._clock.elapsed
        built = self._build(task, candidates, path)
        self._build_seconds = self._clock.elapsed - start
        if built:
            batch = CandidateBatch(task, built, path, self._fleet, self._clock)
            job = self._fleet.submit(batch)
            job.add_done_callback(lambda _: path.unlink())
            self._running[task] = batch, job

    def _finish_batch(self, task: TuningTask) -> None:
        """Waits for the task's batch, and raises what its job raised."""
        batch, job = self._running.pop(task)
        job.result()
        batch.update_task()

    def _build(self, task: TuningTask, candidates: Sequence[Choice], path: Path) -> list[Choice]:
        """Writes the library, and returns the candidates in it. Empty if there is no library."""
        harness, (default, *others) = self._harnesses[task], candidates
        with internal_errors("scheduling", task.layers[0].tensor):
            modules = {default: harness.module(default)}
        for choice in others:
            if self._clock.search_left < 0:
                return []
            try:
                modules[choice] = harness.module(choice)
            except UnfitError as error:
                if self._clock.stopped:  # the error is Ctrl-C, as it comes out of TVM
                    raise
                task.record(Outcome.FAILED, choice, note=_build_failure(error))
                task.ratios[choice] = math.inf
        try:
            with kept_in(self._folder / "cache"):
                write_candidate_library(list(modules.values()), task.setup.target, path)
        except RuntimeError as error:  # the type of TVM's errors
            if self._clock.stopped:
                raise
            new = [choice for choice in list(modules)[1:] if choice not in task.ratios]
            record_library_failure(task, new, _build_failure(error))
            task.ratios |= {choice: math.inf for choice in new if choice in task.decided}
            return []
        return list(modules)


def _priority(task: TuningTask) -> float:
    """Gives each task trials in proportion to its time.

    The constant is small, so a task's first batch, which gains the most, comes early.
    """
    return task.seconds * task.ratio / (len(task.ratios) + BATCH_SIZE / 3)


def _build_failure(error: Exception) -> str:
    return "it cannot be built: " + first_line(error)
