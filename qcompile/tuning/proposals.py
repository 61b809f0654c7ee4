"""Which knobs to try next.

Some come from the templates' own cost models. The rest are near the best so far, and are picked by
Thompson sampling from a Bayesian linear model of how each change of a knob affects the time. The
model is fitted to the measurements of all layers.
"""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, combinations, islice, zip_longest
from typing import Any

import numpy as np

from qcompile.schedules.core.knobs import Choice, Space, Value
from qcompile.tuning.tasks import TuningTask, defaults_for_other_cpus

# A layer's first batch is small, so that all layers soon have one.
_FIRST_BATCH_SIZE = 5
_PARENTS = 3  # how many of the fastest candidates are mutated and crossed
_MUTATIONS = 80
_HOPELESS_RATIO = 1.4
_MOST_SAMPLES = 400  # measurements that the linear model is fitted to
# The linear model predicts the logarithm of a candidate's time over the default's.
_EXPECTED_LOSS = 0.03  # prior mean of changing a knob: the defaults are good, so it is a slowdown
_EFFECT_DEVIATION = 0.04  # prior standard deviation of a feature's weight
_NOISE_DEVIATION = 0.04  # standard deviation of a measurement
_MOST_LOG_RATIO = 0.4  # slower and failed candidates count as this, so that they do not dominate


class Proposer:
    def __init__(self, task: TuningTask, tasks: Sequence[TuningTask]) -> None:
        self._task, self._tasks = task, tasks
        self._random = random.Random(f"{task.workload} {len(task.ratios)}")
        self._from_cost_models = _from_cost_models(task)

    def propose(self, count: int) -> list[Choice]:
        """At most `count` untried candidates. Empty once the space is used up."""
        chosen: list[Choice] = []

        def add_from_cost_models(most: int) -> None:
            chosen.extend(islice(self._untried(self._from_cost_models, chosen), most))

        if self._task.ratios:
            add_from_cost_models(count // 3)
        else:
            count = min(count, _FIRST_BATCH_SIZE)
            add_from_cost_models(count)
        neighbors = chain(self._borrowed(), self._crossed(), self._mutated())
        pool = list(self._untried(neighbors, chosen))
        for times in self._sampled_log_ratios(pool, min(count - len(chosen), len(pool))):
            chosen.append(next(pool[n] for n in np.argsort(times) if pool[n] not in chosen))
        add_from_cost_models(count - len(chosen))
        return chosen

    def _untried(self, choices: Iterable[Choice], chosen: Sequence[Choice]) -> Iterator[Choice]:
        task, hopeless = self._task, self._hopeless_templates()
        seen = {task.default, *task.ratios, *task.to_retry_alone, *chosen}
        for choice in choices:
            if choice not in seen and (fitted := task.fitted(choice)) and fitted not in seen:
                seen.add(fitted)
                if fitted.template not in hopeless:
                    yield fitted

    def _hopeless_templates(self) -> set[str]:
        """Those that were far slower than the default, in several layers and in all that tried."""
        best: dict[str, dict[TuningTask, float]] = defaultdict(dict)
        for task in self._tasks:
            if task.default.template == self._task.default.template:
                for choice, ratio in task.ratios.items():
                    own = best[choice.template]
                    own[task] = min(ratio, own.get(task, ratio))
        slow = (
            x for x, own in best.items() if len(own) > 1 and min(own.values()) > _HOPELESS_RATIO
        )
        return set(slow) - {self._task.default.template}

    def _best(self) -> list[Choice]:
        ratios = self._task.ratios | {self._task.default: 1}
        working = (choice for choice in ratios if ratios[choice] < math.inf)
        return sorted(working, key=ratios.__getitem__)[:_PARENTS]

    def _borrowed(self) -> Iterator[Choice]:
        """The best candidate, with those knob changes of another layer's winner that fit here."""
        best = self._best()[0]
        for other in self._tasks:
            if (winner := other.winner) and winner.template == best.template:
                free = self._task.spaces[best.template].free
                changes = {
                    k: v for k, v in _changes(other, winner).items() if v in free.get(k, [v])
                }
                yield Choice(best.template, {**best.knobs, **changes})

    def _crossed(self) -> Iterator[Choice]:
        """Each of the best candidates, with the knob changes of another of them."""
        for first, second in combinations(self._best(), 2):
            if first.template == second.template:
                yield Choice(first.template, {**first.knobs, **_changes(self._task, second)})
                yield Choice(first.template, {**second.knobs, **_changes(self._task, first)})

    def _mutated(self) -> Iterator[Choice]:
        """The best candidates with one or two knobs changed, most often to a nearby value."""
        parents, pick = self._best(), self._random
        values = {name: _values(space) for name, space in self._task.spaces.items()}
        for parent in pick.choices(parents, [3**-n for n in range(len(parents))], k=_MUTATIONS):
            knobs, among = dict(parent.knobs), values[parent.template]
            for name in pick.sample(list(among), min(len(among), pick.choice((1, 1, 2)))):
                at = among[name].index(knobs[name]) if knobs[name] in among[name] else -1
                nearness = [abs(n - at) ** -1.5 if n != at else 0 for n in range(len(among[name]))]
                (knobs[name],) = pick.choices(among[name], nearness)
            yield Choice(parent.template, knobs)

    def _sampled_log_ratios(self, pool: Sequence[Choice], count: int) -> np.ndarray:
        """`count` rows of predictions for `pool`, each by one draw from the model's posterior."""
        tasks = [*(task for task in self._tasks if task is not self._task), self._task]
        samples = [(t, *each) for t in tasks for each in t.ratios.items()][-_MOST_SAMPLES:]
        cases = [*(sample[:2] for sample in samples), *((self._task, choice) for choice in pool)]
        rows = [set(_features(*case)) for case in cases]
        columns = {feature: n for n, feature in enumerate(set[Hashable]().union(*rows))}
        matrix = np.zeros((len(rows), len(columns)))
        for row, features in zip(matrix, rows, strict=True):
            row[[columns[feature] for feature in features]] = 1
        measured, unknown = matrix[: len(samples)], matrix[len(samples) :]
        times = np.minimum(np.log([ratio for *_, ratio in samples]), _MOST_LOG_RATIO)

        # A draw from the prior, corrected by its noisy residuals, is a draw from the posterior.
        draw = np.random.default_rng(self._random.getrandbits(64)).normal
        prior = draw(_EXPECTED_LOSS / 3, _EFFECT_DEVIATION, (len(columns), count))
        noise = draw(0, _NOISE_DEVIATION, (len(samples), count))
        residuals = times[:, None] - measured @ prior + noise
        ridge = (_NOISE_DEVIATION / _EFFECT_DEVIATION) ** 2
        covariance = measured @ measured.T + np.eye(len(samples)) * ridge
        return (unknown @ (prior + measured.T @ np.linalg.solve(covariance, residuals))).T


def _from_cost_models(task: TuningTask) -> Iterator[Choice]:
    """Every template's default, the defaults for other CPUs, and the cost model's runners-up."""
    yield from (Choice(template, vars(space.default)) for template, space in task.spaces.items())
    template, space = next(iter(task.spaces.items()))
    yield from defaults_for_other_cpus(task)
    # For each value of each knob, the best-ranked option that has it. The knobs then alternate.
    firsts: dict[str, dict[Value, Any]] = {name: {} for name in vars(space.default)}
    for knobs in map(vars, space.ranked):
        for name, value in knobs.items():
            firsts[name].setdefault(value, knobs)
    turns = zip_longest(*(options.values() for options in firsts.values()))
    yield from (Choice(template, knobs) for turn in turns for knobs in turn if knobs)


def _values(space: Space[Any]) -> dict[str, list[Value]]:
    """The values that each knob can take, for the knobs that have more than one."""
    values = {
        name: list(space.free.get(name) or sorted({getattr(k, name) for k in space.ranked}))
        for name in vars(space.default)
    }
    return {name: among for name, among in values.items() if len(among) > 1}


def _changes(task: TuningTask, choice: Choice) -> dict[str, Value]:
    """The knobs in which `choice` differs from its template's default."""
    defaults = vars(task.spaces[choice.template].default)
    return {name: v for name, v in choice.knobs.items() if v != defaults.get(name, v)}


def _features(task: TuningTask, choice: Choice) -> Iterator[Hashable]:
    """For each changed knob: its direction, its value, and its value in this very task."""
    template, defaults = choice.template, vars(task.spaces[choice.template].default)
    if template != task.default.template:
        yield from ((template, task.default.template), (template, task))
    for name, value in _changes(task, choice).items():
        yield template, name, "raised" if value > defaults[name] else "lowered"
        yield template, name, value
        yield template, name, value, task
