"""The settings that are in force for the model, and the one way in which others replace them.

Settings come into force only after their library, built as `compile` builds it, has given the
default's bits and has clearly beaten both the default library and the one in force. So wherever a
run ends, the records hold nothing that the whole model has not confirmed.
"""

import filecmp
import shutil
from collections.abc import Hashable, Sequence

import numpy as np

from qcompile.errors import InternalCompileError, first_line
from qcompile.schedules.core.records import ModelRecord, append_record
from qcompile.schedules.core.settings import ModelSettings
from qcompile.tuning.clock import Clock
from qcompile.tuning.fleet import Fleet
from qcompile.tuning.model_builds import ModelBuild, ModelBuilds
from qcompile.tuning.model_timer import BuildFailedError, ModelTimer, SurveyedBuild
from qcompile.tuning.report import ModelTrial
from qcompile.tuning.significance import LOOKS, is_faster
from qcompile.tuning.tasks import TuningSetup

_NO_TIME = "no time"


class WholeModel:
    def __init__(
        self, key: str, builds: ModelBuilds, setup: TuningSetup, fleet: Fleet, clock: Clock
    ) -> None:
        """Builds and runs the default library. `key` names the model in the records."""
        self._key, self._builds, self._setup, self._clock = key, builds, setup, clock
        self._default = self.best = builds.library(setup.default_settings)
        self._timer = ModelTimer(self._default, setup, fleet, clock)
        self.default_seconds = self.seconds = self._timer.seconds
        self.trials: list[ModelTrial] = []
        self._is_recorded = False

    @property
    def settings(self) -> ModelSettings:
        return self.best.settings

    @property
    def ran_out_of_time(self) -> bool:
        """Whether the last trial was skipped or cut short."""
        return any(trial.verdict == _NO_TIME for trial in self.trials[-1:])

    def resume(self, settings: ModelSettings, *, own: bool) -> None:
        """Checks the settings that the records put in force, and withdraws them unless they hold.

        The model's `own` have passed the test once, so they need only still be ahead. If there is
        no time to tell, they stay in the file.
        """
        if settings == self._default.settings:
            self._is_recorded = own
        elif not self.challenge("the records so far", settings, proven=own):
            self._is_recorded = own and self.ran_out_of_time
            self.finish()

    def finish(self) -> None:
        """Records the defaults if nothing beat them, so that no other model's wins replace them."""
        if not self._is_recorded:
            self._record()

    def challenge(self, title: str, settings: ModelSettings, *, proven: bool = False) -> bool:
        """Puts the settings in force if they win. Returns whether they did."""
        if settings == self.settings:
            return False
        rivals = [self._default] if self.best is self._default else [self.best, self._default]
        if not self._has_time([settings], self._timer.comparison_seconds(1 + len(rivals))):
            return self.note(title, _NO_TIME)
        build = None
        try:
            build = self._builds.library(settings)
            if filecmp.cmp(build.path, self.best.path, shallow=False):
                return self.note(title, "the same library")
            return self._decide(title, build, self._timer.compare([build, *rivals]), proven)
        except (BuildFailedError, InternalCompileError) as error:
            return self._fail(title, error)
        finally:
            for loser in filter(None, [build, rivals[0]]):
                if loser is not self.best and loser is not self._default:
                    shutil.rmtree(loser.path.parent)

    def survey(self, title: str, candidates: Sequence[ModelSettings]) -> list[SurveyedBuild]:
        """Times each step with the settings in force, which come first, and with each candidate.

        A candidate whose steps repeat another's is left out. Empty if there is no time.
        """
        everyone = [self.settings, *candidates]
        if not self._has_time(everyone, self._timer.survey_seconds(len(everyone))):
            self.note(title, _NO_TIME)
            return []
        try:
            builds = self._builds.joint_library(everyone) if candidates else [self.best]
            plans = [_steps_of(build) for build in builds]
            distinct = [n for n, plan in enumerate(plans) if plans.index(plan) == n]
            if candidates and len(distinct) == 1:
                self.note(title, "the same library")
                return []
            return self._timer.survey(builds, distinct)
        except (BuildFailedError, InternalCompileError) as error:
            self._fail(title, error)
            return []

    def seconds_to_decide(self, candidates: int, new_kernels: float) -> float:
        """Estimates a survey of candidates that need scheduling, and the challenge after it."""
        building = self._builds.seconds_at(1 + candidates, new_kernels, candidates)
        timing = self._timer.survey_seconds(1 + candidates) + 2 * self._timer.comparison_seconds(3)
        return building + self._builds.seconds_at(1, schedulings=1) + timing

    def _has_time(self, candidates: Sequence[ModelSettings], timing_seconds: float) -> bool:
        # The first test saves the scheduling that the second needs.
        least = timing_seconds + self._builds.seconds_at(len(candidates))
        if self._clock.left <= least:
            return False
        return timing_seconds + self._builds.seconds_for(candidates) < self._clock.left

    def _decide(self, title: str, build: ModelBuild, times: np.ndarray, proven: bool) -> bool:
        """`times` has columns for the build, for the one in force, and last for the default."""
        if len(times) < LOOKS[0]:
            return self.note(title, _NO_TIME)
        ratio = float(np.median(times[:, 0] / times[:, 1]))
        won = ratio < 1 if proven else is_faster(times)
        # The settings in force are measured anew here, and may turn out to be slower after all.
        if not won and self.best is not self._default and is_faster(times[:, [2, 1]]):
            self.best = self._default
            self.default_seconds = self.seconds = float(np.median(times[:, 2]))
            self._record()
            return self.note(title, "no clear gain, and what was kept is withdrawn", 1 / ratio)
        if won or self.best is self._default:
            self.default_seconds = self.seconds = float(np.median(times[:, -1]))
        if won:
            self.seconds *= float(np.median(times[:, 0] / times[:, -1]))
            self.best = build
            self._record()
        self.note(title, "kept" if won else "no clear gain", 1 / ratio)
        return won

    def _record(self) -> None:
        setup = self._setup
        times = (float(f"{x:.4g}") for x in (self.seconds, self.default_seconds))
        record = ModelRecord(self._key, setup.target.name, setup.threads, self.settings, *times)
        append_record(setup.records, record)
        self._is_recorded = True

    def _fail(self, title: str, error: Exception) -> bool:
        if self._clock.stopped:  # the error is Ctrl-C, as it comes out of TVM
            raise error
        return self.note(title, f"failed: {first_line(error)}")

    def note(self, title: str, verdict: str, speedup: float | None = None) -> bool:
        """Adds a line to the report. Returns False, for a challenge that has not won."""
        self.trials.append(ModelTrial(title, verdict, speedup))
        return False


def _steps_of(build: ModelBuild) -> list[Hashable]:
    """What a build runs, in a form that can be compared."""
    return [
        (step.launch, step.threads, step.group and step.group.length)
        for routine in build.routines
        for step in routine.steps
    ]
