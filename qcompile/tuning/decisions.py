"""What is decided by timing the whole model. Each function proposes settings to a `WholeModel`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qcompile.codegen.plan.steps import step_labels
from qcompile.schedules.core.knobs import Choice
from qcompile.schedules.core.records import Outcome
from qcompile.schedules.core.settings import DepthFirstRule, ModelSettings, label_of
from qcompile.tuning.cores import CoreKind, bytes_text, caches_to_try
from qcompile.tuning.mixing import (
    mix_depth_first,
    mix_layers,
    mix_step_threads,
    task_seconds,
    with_choices,
)
from qcompile.tuning.model_timer import SurveyedBuild
from qcompile.tuning.significance import LEAST_GAIN
from qcompile.tuning.tasks import TuningSetup, TuningTask
from qcompile.tuning.whole_model import WholeModel

# A step that runs alone moves data between the cores' caches, which slows the steps after it. So a
# mix of all steps that gained is proposed, and one of only those that gained much.
_THREAD_MARGINS = 1.05, 1.4
# A template is tried for all layers if, in one layer, it took at most this multiple of the default.
_CLOSE_RATIO = 1.05


def decide_caches(whole: WholeModel, setup: TuningSetup, kinds: Sequence[CoreKind]) -> None:
    """Tries the default schedules for the device's own caches, in place of the profile's."""
    for l1, l2 in caches_to_try(kinds, setup.threads):
        assumed = whole.settings.applied_to(setup.target)
        if (l1, l2) != (assumed.l1_bytes, assumed.l2_bytes):
            title = f"defaults for L1 {bytes_text(l1)}, L2 {bytes_text(l2)}"
            whole.challenge(title, replace(whole.settings, l1_bytes=l1, l2_bytes=l2))


def decide_balance(whole: WholeModel, setup: TuningSetup) -> None:
    """Tries the default schedules for the very count of threads that is measured."""
    title = f"defaults for --threads {setup.threads}"
    whole.challenge(title, replace(whole.settings, threads=setup.threads))


def decide_depth_first(whole: WholeModel, setup: TuningSetup, kinds: Sequence[CoreKind]) -> None:
    """Times the model under each of several rules, and picks among their groups."""
    _, cache = caches_to_try(kinds, setup.threads)[0]
    rules = [DepthFirstRule(0), DepthFirstRule(cache, 2), DepthFirstRule(cache, 32)]
    rules += [DepthFirstRule(min(cache << n >> 2, 2**30), eager=True) for n in range(5)]
    labels = [label_of(layer) for routine in whole.best.routines for layer in routine.layers]
    candidates = [replace(whole.settings, depth_first=dict.fromkeys(labels, r)) for r in rules]
    if surveyed := whole.survey(title := "depth-first tiling", candidates):
        mixed = mix_depth_first(surveyed, setup.target)
        _try_in_turn(whole, title, {"group by group": mixed}, surveyed)


def decide_step_threads(whole: WholeModel, setup: TuningSetup, kinds: Sequence[CoreKind]) -> None:
    """Times each step on all threads, on one, and on the fast cores, and picks for each."""
    if setup.threads == 1:
        return
    needs_slow_cores = bool(kinds[1:]) and 1 < kinds[0].count < setup.threads
    labels = [label for routine in whole.best.routines for label in step_labels(routine.steps)]
    candidates = [
        replace(whole.settings, step_threads=dict.fromkeys(labels, threads))
        for threads in ("all", "one", *["fast"] * needs_slow_cores)
    ]
    if surveyed := whole.survey(title := "threads", candidates):
        mixes = {
            f"where a step gains {margin - 1:.0%}": mix_step_threads(surveyed, margin)
            for margin in _THREAD_MARGINS
        }
        _try_in_turn(whole, title, mixes, surveyed)


def weigh_tasks(whole: WholeModel, tasks: Sequence[TuningTask]) -> None:
    """Replaces the guesses of the tasks' times by their times in the model."""
    for surveyed in whole.survey("timing the layers", []):
        for task, seconds in zip(tasks, task_seconds(surveyed, tasks), strict=True):
            task.seconds = seconds


def layer_candidates(whole: WholeModel, tasks: Sequence[TuningTask]) -> list[ModelSettings]:
    """The settings with all layers' winners, and then with each switch that shows promise.

    A switch moves all layers that it can from one template to another, or to another instruction.
    Layers may gain together where none gains alone.
    """
    won = with_choices(whole.settings, {task: task.winner for task in tasks if task.winner})
    close = {
        (task.default.template, choice.template): None
        for task in sorted(tasks, key=lambda task: -task.seconds)
        for choice, ratio in task.ratios.items()
        if choice.template != task.default.template and ratio < _CLOSE_RATIO
    }
    candidates = [won, *(with_choices(won, _switched(tasks, *switch)) for switch in close)]
    return [x for n, x in enumerate(candidates) if x not in (whole.settings, *candidates[:n])]


def _switched(
    tasks: Sequence[TuningTask], default: str, template: str
) -> dict[TuningTask, Choice | None]:
    choices: dict[TuningTask, Choice | None] = {}
    for task in (task for task in tasks if task.default.template == default):
        if template in task.spaces and template != (task.winner or task.default).template:
            tried = (choice for choice in task.ratios if choice.template == template)
            untried = Choice(template, vars(task.spaces[template].default))
            choices[task] = min(tried, key=task.ratios.__getitem__, default=untried)
    return {task: x for task, x in choices.items() if x and task.ratios.get(x, 1) < float("inf")}


def decide_layers(
    whole: WholeModel, tasks: Sequence[TuningTask], candidates: Sequence[ModelSettings]
) -> None:
    """Times the candidates' layers within the model, and rules on the search's winners."""
    if not candidates or not (surveyed := whole.survey(title := "layers' schedules", candidates)):
        return
    mixed = mix_layers(surveyed, tasks)
    _try_in_turn(whole, title, {"one by one": mixed}, surveyed)
    if whole.ran_out_of_time:
        return  # the next run decides
    for task in (task for task in tasks if task.wins):
        win = task.wins[0]
        if task.choice_in(whole.settings) != win.choice:
            task.withdraw("it gained too little in the whole model")
        elif win.outcome != Outcome.WON:
            task.confirm(win)


def _try_in_turn(
    whole: WholeModel,
    title: str,
    mixes: Mapping[str, ModelSettings],
    surveyed: Sequence[SurveyedBuild],
) -> None:
    """Tries the mixes until one wins, and last the fastest surveyed build as it is."""
    proposals, best = dict(mixes), min(surveyed, key=lambda each: each.ratio)
    if best.ratio < 1 - LEAST_GAIN:
        proposals["the best as a whole"] = best.build.settings
    tried = [whole.settings]
    for name, settings in proposals.items():
        if settings not in tried:
            tried.append(settings)
            if whole.challenge(f"{title}: {name}", settings):
                return
    if len(tried) == 1:
        whole.note(title, "nothing was faster")
