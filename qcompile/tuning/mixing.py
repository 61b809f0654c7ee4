"""From the step times of a few builds, settings that take each part from where it ran fastest.

Such a mix is only a proposal: parts that are fast apart may be slow together.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from qcompile.codegen.plan.steps import Routine, Step, step_labels
from qcompile.schedules.core.knobs import Choice
from qcompile.schedules.core.settings import DepthFirstRule, ModelSettings, label_of
from qcompile.targets import Target
from qcompile.tuning.model_timer import SurveyedBuild
from qcompile.tuning.tasks import TuningTask, layer_key

# A part from another build counts as this much slower, since the least of noisy times is too low.
_DOUBT = 1.015

_Stretch = tuple[int, int, float]  # the first of some layers, the one after them, and their seconds


def mix_depth_first(surveyed: Sequence[SurveyedBuild], target: Target) -> ModelSettings:
    """Covers the layers with the quickest sequence of any builds' groups and untiled layers.

    The builds have the same kernels. It is a shortest path over the boundaries between layers.
    """
    first, rules = surveyed[0].build, dict[str, DepthFirstRule]()
    for variant, routine in enumerate(first.routines):
        stretches = [
            (*stretch, each.build)
            for each in surveyed
            for stretch in _stretches(each.build.routines[variant], each.steps[variant])
        ]
        # best[n] is the least time of the first n layers, and the rules that differ to get it.
        best: dict[int, tuple[float, dict[str, DepthFirstRule]]] = {0: (0, {})}
        for start, end, seconds, build in sorted(stretches, key=lambda stretch: stretch[0]):
            total = best[start][0] + seconds * (1 if build is first else _DOUBT)
            if total < best.get(end, (np.inf,))[0]:
                layers = routine.layers[start:end]
                own = {label_of(x): build.settings.rule_for(x, target) for x in layers}
                own = own if layers[1:] else dict.fromkeys(own, DepthFirstRule(0))
                best[end] = total, best[start][1] | own
        rules |= best[len(routine.layers)][1]
    return replace(first.settings, depth_first=rules)


def _stretches(routine: Routine, seconds: np.ndarray) -> Iterator[_Stretch]:
    """The runs of layers that depth-first groups join, and each other layer alone."""
    joined = {n - back for n, step in enumerate(routine.steps) for back in range(1, _length(step))}
    start, first_step = 0, 0
    for end, steps in enumerate(accumulate(layer.steps for layer in routine.layers), 1):
        if steps - 1 not in joined:
            yield start, end, float(seconds[first_step:steps].sum())
            start, first_step = end, steps


def _length(step: Step) -> int:
    return step.group.length if step.group else 1


def mix_step_threads(surveyed: Sequence[SurveyedBuild], margin: float) -> ModelSettings:
    """Gives each step the threads that ran it faster by the factor `margin`, if any did."""
    times = [_step_seconds(each) for each in surveyed]
    chosen = {}
    for label in times[0]:
        seconds = [own[label] * (margin if n else 1) for n, own in enumerate(times)]
        best = seconds.index(min(seconds))
        if (threads := surveyed[best].build.settings.step_threads.get(label, "all")) != "all":
            chosen[label] = threads
    return replace(surveyed[0].build.settings, step_threads=chosen)


def _step_seconds(surveyed: SurveyedBuild) -> dict[str, float]:
    """Of the steps that threads can share. A depth-first group's time is its last step's."""
    times: dict[str, float] = {}
    for routine, seconds in zip(surveyed.build.routines, surveyed.steps, strict=True):
        for n, (label, step) in enumerate(
            zip(step_labels(routine.steps), routine.steps, strict=True)
        ):
            if step.launch.extent not in (0, 1):
                times[label] = times.get(label, 0) + seconds[n + 1 - _length(step) : n + 1].sum()
    return times


def mix_layers(surveyed: Sequence[SurveyedBuild], tasks: Sequence[TuningTask]) -> ModelSettings:
    """Gives each task the choice of the build in which its layers were fastest."""
    times = np.array([task_seconds(each, tasks) for each in surveyed])
    times[1:] *= _DOUBT
    choices = {
        task: task.choice_in(surveyed[best].build.settings)
        for task, best in zip(tasks, times.argmin(axis=0), strict=True)
    }
    return with_choices(surveyed[0].build.settings, choices)


def task_seconds(surveyed: SurveyedBuild, tasks: Sequence[TuningTask]) -> list[float]:
    """For each task, the seconds of all its layers."""
    times = Counter[object]()
    for routine, seconds in zip(surveyed.build.routines, surveyed.steps, strict=True):
        ends = np.cumsum([layer.steps for layer in routine.layers])
        for layer, own in zip(routine.layers, np.split(seconds, ends)[:-1], strict=True):
            times[layer_key(layer)] += own.sum()
    return [float(sum(times[key] for key in {*map(layer_key, task.layers)})) for task in tasks]


def with_choices(
    settings: ModelSettings, choices: dict[TuningTask, Choice | None]
) -> ModelSettings:
    """The settings with these choices for those tasks. None stands for the default."""
    layers = {workload: dict(own) for workload, own in settings.layers.items()}
    for task, choice in choices.items():
        own = layers.setdefault(task.workload, {})
        own.pop(task.default.template, None)
        own |= {task.default.template: choice} if choice else {}
    return replace(settings, layers={workload: own for workload, own in layers.items() if own})
