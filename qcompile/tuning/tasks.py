"""A model's distinct layers that have knobs, and what is known of each."""

import math
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NoReturn

import numpy as np
import tvm
from tvm import ir, relax

from qcompile.errors import internal_errors
from qcompile.graph import Dim, attributes_of, operands_of, shape_of
from qcompile.graph.bodies import all_bindings, functions_of
from qcompile.graph.dims import SizeVariable, variables_of
from qcompile.layers import Layer
from qcompile.lowering.layer_facts import describe_group
from qcompile.schedules import RULES
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Program
from qcompile.schedules.core.knobs import Choice, Space, UnfitError
from qcompile.schedules.core.problem import problem_of
from qcompile.schedules.core.records import (
    AnyRecord,
    Outcome,
    Record,
    append_record,
    layer_records,
    standing_wins,
)
from qcompile.schedules.core.settings import ModelSettings
from qcompile.schedules.core.workload import workload_of
from qcompile.schedules.cpu.instructions import DOTS, with_only
from qcompile.support.input_sizes import Sizes
from qcompile.targets import Gpu, Target

# A rough speed that ranks the tasks until the whole model has been timed.
_SECONDS_PER_MULTIPLY_ADD = 1e-11
_WINS = Outcome.FASTER, Outcome.WON


@dataclass(frozen=True)
class TuningSetup:
    """What a run tunes for, and the file that it keeps its records in."""

    target: Target
    threads: int  # the count that candidates are measured with
    compile_threads: int  # the count that `compile` gives the cost models, with the same flags
    records: str | os.PathLike[str]
    sizes: Sequence[Sizes] = ({},)  # for each variant, the run-time sizes to measure at
    caches: ModelSettings = field(default_factory=ModelSettings)  # whose cache sizes to assume

    @property
    def assumed(self) -> Target:
        """The target as the cost models see it."""
        return self.caches.applied_to(self.target)

    @property
    def default_settings(self) -> ModelSettings:
        return ModelSettings(threads=self.compile_threads)


@dataclass(eq=False)
class TuningTask:
    """All layers of one workload, and the state of the search for their knobs."""

    setup: TuningSetup
    workload: str
    group: Group  # the fused ops of the first layer
    varying: set[relax.Var]  # the parameters of `group` that change from call to call
    default_spaces: dict[str, Space[Any]]  # one entry: the default template and its knobs
    # The size to measure at for each run-time dimension of `group`, by its name.
    sizes: Sizes = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    # The time of all `layers` with default knobs. It is a guess until the model has been timed.
    seconds: float = 0
    # Each tried candidate's time over the default's. It is infinite if the candidate failed.
    ratios: dict[Choice, float] = field(default_factory=dict)
    wins: list[Record] = field(default_factory=list)  # not withdrawn, the fastest first
    # The candidates that have won, lost, failed or been withdrawn.
    decided: set[Choice] = field(default_factory=set)
    # The candidates of a library that failed, where it is not known which one caused that.
    to_retry_alone: list[Choice] = field(default_factory=list)
    earlier: set[Choice] = field(default_factory=set)  # the candidates that earlier runs tried
    written: list[Record] = field(default_factory=list)  # the records of this run

    @cached_property
    def spaces(self) -> dict[str, Space[Any]]:
        """The knobs of every template that can take the layer, also if only when asked to.

        A template that works differently with another instruction is there again, for that one.
        """
        asked = _SpaceFinder(self.setup.assumed, self.setup.compile_threads, knobs={})
        others = (
            name for name in RULES[type(asked.target)].templates if name not in self.default_spaces
        )
        spaces = self.default_spaces | {
            name: s for name, s in _spaces_by_template(self.group, asked, others) if s
        }
        return spaces | dict(_spaces_by_instruction(self.group, asked, spaces))

    @property
    def default(self) -> Choice:
        template, space = next(iter(self.default_spaces.items()))
        return Choice(template, vars(space.default))

    @property
    def winner(self) -> Choice | None:
        return self.wins[0].choice if self.wins else None

    @property
    def fitted_winner(self) -> Choice | None:
        """The winner in today's knobs. Its record may come from another version."""
        return self.winner and self.fitted(self.winner)

    @property
    def ratio(self) -> float:
        return self.wins[0].ratio if self.wins else 1

    def choice_in(self, settings: ModelSettings) -> Choice | None:
        return settings.layers.get(self.workload, {}).get(self.default.template)

    def fitted(self, choice: Choice) -> Choice | None:
        """`choice` with exactly the knobs that its template has, or None if it is not valid."""
        try:
            return Choice(choice.template, vars(self.spaces[choice.template].member(choice.knobs)))
        except (KeyError, UnfitError):
            return None

    def resume(self, records: Sequence[Record]) -> None:
        """Restores what earlier runs found, so that no trial is repeated."""
        self.wins = standing_wins(records, _WINS)
        for record in records:
            if choice := self.fitted(record.choice):
                if record.outcome != Outcome.WITHDRAWN:
                    failed = record.outcome == Outcome.FAILED
                    self.ratios[choice] = math.inf if failed else record.ratio
                if record.outcome != Outcome.MEASURED:
                    self.decided.add(choice)
        self.earlier = {*self.ratios, *(record.choice for record in records)}
        for win in self.wins:
            if not self.fitted(win.choice):
                self.record(Outcome.WITHDRAWN, win.choice, note="it no longer fits the template")

    def record(
        self, outcome: Outcome, choice: Choice, times: Sequence[float] = (), note: str = ""
    ) -> None:
        """Appends a line to the records. `times` are the seconds of `choice` and the default."""
        key = self.workload, self.default.template, self.setup.target.name, self.setup.threads
        seconds, default_seconds = [float(f"{time:.4g}") for time in times] or (None, None)
        record = Record(*key, outcome, choice, seconds, default_seconds, note)
        append_record(self.setup.records, record)
        self.written.append(record)
        self.wins = standing_wins([*self.wins, record], _WINS)
        if outcome != Outcome.MEASURED:
            self.decided.add(choice)

    def confirm(self, win: Record) -> None:
        """Records that a win has held in the whole model, which lets other models use it."""
        assert win.seconds and win.default_seconds
        self.record(Outcome.WON, win.choice, (win.seconds, win.default_seconds))

    def withdraw(self, note: str, *, but: Choice | None = None) -> None:
        """Withdraws all wins except that of `but`."""
        for win in self.wins:
            if win.choice != but:
                self.record(Outcome.WITHDRAWN, win.choice, note=note)


def tasks_of(
    fused: Iterable[tvm.IRModule], setup: TuningSetup, known: Iterable[AnyRecord]
) -> list[TuningTask]:
    """One task for each set of identical layers, resumed from the `known` records."""
    tasks: dict[tuple[str, str], TuningTask] = {}
    groups = (
        (*each, sizes)
        for module, sizes in zip(fused, cycle(setup.sizes))
        for each in groups_of(module)
    )
    for group, varying, sizes in groups:
        with internal_errors("scheduling", group.results[0].name):
            spaces = default_space(group, setup.assumed, setup.compile_threads)
        if spaces:
            own = {x.name: sizes.get(x.name, x.typical) for x in dimensions_of(group)}
            new = TuningTask(setup, workload_of(group), group, varying, spaces, own)
            task = tasks.setdefault((new.workload, new.default.template), new)
            task.layers.append(layer := describe_group(group.function))
            work = layer.at(sizes).multiply_adds + 8 * layer.at(sizes).moved_bytes
            task.seconds += _SECONDS_PER_MULTIPLY_ADD * work
    earlier: dict[tuple[str, str], list[Record]] = {}
    for record in layer_records(known, setup.target.name, setup.threads):
        earlier.setdefault((record.workload, record.default_template), []).append(record)
    for key, task in tasks.items():
        task.resume(earlier.get(key, []))
    return list(tasks.values())


def groups_of(fused: tvm.IRModule) -> Iterator[tuple[Group, set[relax.Var]]]:
    """The fused groups that run in every call, each with its parameters that are not constant."""
    varying = {param for function in functions_of(fused).values() for param in function.params}
    for var, value in all_bindings(fused):
        if not varying.intersection(operands_of(value)):
            continue
        varying.add(var)
        if isinstance(value, relax.Call) and isinstance(value.op, ir.GlobalVar):
            function = fused[value.op]
            group = Group(function, dict(zip(function.params, operands_of(value), strict=True)))
            if math.prod(shape_of(group.results[0])):
                yield group, {param for param, x in group.arguments.items() if x in varying}


def dimensions_of(group: Group) -> list[SizeVariable]:
    """The run-time dimensions in the group's shapes and attributes."""
    extents = [x for tensor in (*group.arguments, *group.calls) for x in shape_of(tensor)]
    for value in (x for call in group.calls.values() for x in attributes_of(call).values()):
        extents += [x for x in np.array(value, object).flat if isinstance(x, Dim)]
    return variables_of(*extents)


def layer_key(layer: Layer) -> Hashable:
    """Identifies a layer of a model, and is the same before and after lowering."""
    return layer.tensor, layer.ops, layer.shape, layer.multiply_adds


class _SpaceFoundError(Exception):
    """Carries a template's space of knobs out of the template, or None if it has no knobs."""


class _SpaceFinder(Program):
    """Stops a template before it builds any kernel, which would be slow."""

    def choose(self, space: Space[Any]) -> NoReturn:
        raise _SpaceFoundError(space)

    def function(self, *_: Any, **__: Any) -> NoReturn:
        raise _SpaceFoundError(None)


def _spaces_by_template(
    group: Group, finder: _SpaceFinder, names: Iterable[str]
) -> Iterator[tuple[str, Any]]:
    """The templates that take the group, each with its space or None."""
    for name in names:
        try:
            RULES[type(finder.target)].templates[name](group, finder)
        except _SpaceFoundError as found:
            yield name, found.args[0]


def _spaces_by_instruction(
    group: Group, finder: _SpaceFinder, spaces: dict[str, Space[Any]]
) -> Iterator[tuple[str, Space[Any]]]:
    """The templates' spaces for the instructions that they do not choose by themselves."""
    problem, target = problem_of(group), finder.target
    if problem is None or problem.is_float or isinstance(target, Gpu):
        return
    general: set[str] = set()  # the templates that take the first instruction
    unmatched = set(spaces)
    for instruction in target.instructions:
        asked = replace(finder, target=with_only(target, instruction))
        # An instruction that is not general is offered beside the first, which those would take.
        skipped = general if DOTS[instruction].int16_products else ()
        names = [name for name in spaces if name not in skipped]
        for name, space in _spaces_by_template(group, asked, names):
            general |= {name} if instruction == target.instructions[0] else set()
            # A template does not say which it chooses. That is the first with the same ranking.
            if space and name in unmatched and space.ranked == spaces[name].ranked:
                unmatched.remove(name)
            elif space:
                yield f"{name}:{instruction}", space


def default_space(group: Group, target: Target, threads: int) -> dict[str, Space[Any]]:
    """The default template's name and space, as one entry. Empty if it has no knobs."""
    spaces = _spaces_by_template(
        group, _SpaceFinder(target, threads), RULES[type(target)].templates
    )
    return {name: space for name, space in islice(spaces, 1) if space}


def defaults_for_other_cpus(task: TuningTask) -> Iterator[Choice]:
    """The cost models' choices for the measured thread count, and for other caches and registers.

    These are good candidates where the profile describes the CPU wrongly.
    """
    target, threads = task.setup.assumed, task.setup.threads
    chips = [
        (replace(target, vector_registers=registers, l1_bytes=l1 << 10, l2_bytes=l2 << 10), count)
        for l1, l2, count in ((32, 1024, threads), (64, 4096, threads), (32, 256, 2 * threads))
        for registers in (32, 16)
    ]
    for chip in (target, threads), *chips:
        for template, space in default_space(task.group, *chip).items():
            yield Choice(template, vars(space.default))
