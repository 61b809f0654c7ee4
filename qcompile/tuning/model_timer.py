"""Times builds of the whole model on a device, in rounds in which each has one short turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from qcompile.devices.runner import RunnerDevice
from qcompile.errors import DeviceError
from qcompile.tuning.candidate_library import CandidateLibrary
from qcompile.tuning.clock import GRACE_SECONDS, Clock
from qcompile.tuning.fleet import FAILURES, Fleet, cause_of
from qcompile.tuning.model_builds import ModelBuild
from qcompile.tuning.significance import LOOKS, is_settled
from qcompile.tuning.tasks import TuningSetup

T = TypeVar("T")

TURN_SECONDS = 0.01
SURVEY_ROUNDS = 15
LEAST_TIMEOUT_SECONDS = 10
_SURVEY_SECONDS = 2.0  # after which it ends, once it has had the fewest rounds
_FEWEST_SURVEY_ROUNDS = 3
_HANG_RATIO = 30  # of the default's first turn


class BuildFailedError(DeviceError):
    """The device works, but a build of the model has crashed, hung or given other bits."""


@dataclass(frozen=True)
class SurveyedBuild:
    build: ModelBuild
    ratio: float  # of its calls' time to that of the survey's first build
    steps: Sequence[np.ndarray]  # by variant, the seconds of each step


class ModelTimer:
    def __init__(self, default: ModelBuild, setup: TuningSetup, fleet: Fleet, clock: Clock) -> None:
        """Runs the default build, whose outputs all others must give."""
        self._setup, self._fleet, self._clock = setup, fleet, clock
        self._variants = range(len(default.routines))
        self._timeout = max(clock.left, LEAST_TIMEOUT_SECONDS)
        self._expected = self._on_device(lambda device: self._outputs(device, default))
        start = clock.elapsed
        self.seconds = self._on_device(lambda device: self._turn(device, default))
        self._turn_seconds = clock.elapsed - start
        self._timeout = LEAST_TIMEOUT_SECONDS + _HANG_RATIO * self._turn_seconds

    def comparison_seconds(self, builds: int) -> float:
        """Estimates `compare`, up to its first look."""
        return (LOOKS[0] * builds + 1) * self._turn_seconds

    def survey_seconds(self, builds: int) -> float:
        one_round = 2 * builds * max(self.seconds, TURN_SECONDS * len(self._variants))
        usual = min(SURVEY_ROUNDS * one_round, _SURVEY_SECONDS)
        return self._turn_seconds + max(usual, _FEWEST_SURVEY_ROUNDS * one_round)

    def compare(self, builds: Sequence[ModelBuild]) -> np.ndarray:
        """Times libraries until it is settled whether the first is the fastest, or time is up.

        Returns seconds by round and build. Each turn loads its library anew, since the place that
        it gets in memory can change its speed by more than the gains that are looked for.
        """

        def job(device: RunnerDevice) -> np.ndarray:
            if self._outputs(device, builds[0]) != self._expected:
                raise ValueError("its output differs from the default's")
            times = np.empty((0, len(builds)))
            while not is_settled(times) and not self._is_overdue():
                row = np.empty(len(builds))
                for column in np.roll(range(len(builds)), len(times)):
                    row[column] = self._turn(device, builds[column])
                times = np.vstack([times, row])
            return times

        return self._on_device(job)

    def survey(self, builds: Sequence[ModelBuild], among: Sequence[int]) -> list[SurveyedBuild]:
        """Times the calls and the steps of some builds of one joint library.

        This is quicker than `compare`, but only fit to choose what to compare.
        """

        def turn(library: CandidateLibrary, build: int) -> tuple[float, list[np.ndarray]]:
            seconds, steps = 0.0, []
            for variant in (build * len(self._variants) + n for n in self._variants):
                # The steps are timed first, which warms the caches for timing whole calls.
                steps.append(library.time_steps(variant, TURN_SECONDS))
                seconds += library.time_call(variant, TURN_SECONDS)
            return seconds, steps

        def job(device: RunnerDevice) -> list[SurveyedBuild]:
            library, end = self._load(device, builds[0]), self._clock.elapsed + _SURVEY_SECONDS
            turns: dict[int, list[tuple[float, list[np.ndarray]]]] = {n: [] for n in among}
            for done in range(SURVEY_ROUNDS):
                for build in np.roll(among, done).tolist():
                    turns[build].append(turn(library, build))
                enough = done + 1 >= _FEWEST_SURVEY_ROUNDS and self._clock.elapsed > end
                if enough or self._is_overdue():
                    break
            surveyed, first = [], [seconds for seconds, _ in turns[among[0]]]
            for build, own in turns.items():
                calls, steps = zip(*own, strict=True)
                medians = [np.median(each, axis=0) for each in zip(*steps, strict=True)]
                ratio = float(np.median(np.divide(calls, first)))
                surveyed.append(SurveyedBuild(builds[build], ratio, medians))
            return surveyed

        return self._on_device(job)

    def _turn(self, device: RunnerDevice, build: ModelBuild) -> float:
        """The seconds of a call, summed over the variants."""
        library, seconds = self._load(device, build), 0.0
        for variant in self._variants:
            library.time_call(variant, TURN_SECONDS)  # it faults the pages in, and wakes the cores
            seconds += library.time_call(variant, 2 * TURN_SECONDS)
        return seconds

    def _outputs(self, device: RunnerDevice, build: ModelBuild) -> list[list[bytes]]:
        library = self._load(device, build)
        return [library.outputs(variant) for variant in self._variants]

    def _load(self, device: RunnerDevice, build: ModelBuild) -> CandidateLibrary:
        return CandidateLibrary(device, build.path, self._setup.threads, self._setup.sizes)

    def _is_overdue(self) -> bool:
        return self._clock.stopped or self._clock.left < -GRACE_SECONDS

    def _on_device(self, action: Callable[[RunnerDevice], T]) -> T:
        """Raises `BuildFailedError` if the action fails twice, since once may be the device."""

        def job(device: RunnerDevice) -> T:
            for _ in range(2):
                device.timeout = self._timeout
                try:
                    return action(device)
                except FAILURES as error:
                    self._fleet.reconnect(device)
                    cause = cause_of(error, device)
            raise BuildFailedError(f"cannot time the whole model: {cause}")

        return self._fleet.submit(job).result()
