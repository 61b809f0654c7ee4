"""`tune`: the stages of a run, in order."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm

from qcompile.codegen import check_profile
from qcompile.codegen.plan.input_sizes import input_sizes_of
from qcompile.compiler import DEFAULT_THREADS
from qcompile.errors import CompileError, internal_errors, located
from qcompile.frontends import model_files, model_options, read_model
from qcompile.graph import signature_of
from qcompile.lowering.layer_facts import describe_group
from qcompile.lowering.pipeline import fuse
from qcompile.passes.analysis.input_stats import input_stats_of
from qcompile.passes.caches import keep_caches_in_place
from qcompile.passes.pipeline import optimize
from qcompile.runtime import MOST_THREADS
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.records import (
    AnyRecord,
    Outcome,
    choices_for,
    model_key,
    model_record,
    read_records,
)
from qcompile.schedules.core.settings import ModelSettings
from qcompile.schedules.core.workload import workload_of
from qcompile.support.files import expect_unread, fingerprint, temporary_folder
from qcompile.support.input_sizes import Sizes
from qcompile.targets import Gpu, find_target, profile_files
from qcompile.tuning import decisions
from qcompile.tuning.clock import GRACE_SECONDS, Clock
from qcompile.tuning.cores import CoreKind
from qcompile.tuning.fleet import Fleet
from qcompile.tuning.model_builds import ModelBuilds
from qcompile.tuning.report import TunedLayer, TuningReport
from qcompile.tuning.search import Search
from qcompile.tuning.tasks import TuningSetup, TuningTask, groups_of, tasks_of
from qcompile.tuning.whole_model import WholeModel

_MOST_LAYER_CANDIDATES = 3  # the layers' winners, and two switches


def tune(
    model: str | os.PathLike[str],
    records: str | os.PathLike[str],
    *,
    budget: float = 300,
    target: str | os.PathLike[str] = "host",
    platform: str | None = None,
    device: str = "local",
    threads: int | None = None,
    input_stats: Mapping[str, tuple[float, float]] | None = None,
    at: Mapping[str, int] | None = None,
    **options: Any,
) -> TuningReport:
    """Searches for faster schedules for `budget` seconds, and appends to the file `records`.

    `threads` defaults to the device's cores. `at` gives run-time dimensions the sizes to measure
    at, in place of typical ones. The other options are those of `compile` that say how to read the
    model. Raises `CompileError` or `DeviceError`; the records until then are kept.
    """
    if not 0 < budget < math.inf:
        raise CompileError(f"the budget must be a positive number of seconds, not {budget}")
    if threads is not None and not 1 <= threads <= MOST_THREADS:
        raise CompileError(f"threads must be from 1 to {MOST_THREADS}, not {threads}")
    clock, profile, reading = Clock(budget), find_target(target, platform), model_options(**options)
    check_profile(profile)
    expect_unread(records, [*model_files(model), *profile_files(target)])
    known = read_records(records) if Path(records).exists() else []
    with (
        clock.running(),
        internal_errors("tuning"),
        temporary_folder() as folder,
        Fleet(device, folder, clock) as fleet,
    ):
        with located(Path(model)):
            sources = read_model(model, reading)
            input_stats_of(signature_of(sources[0]), input_stats or {})
            sizes = _sizes_to_measure(sources, at or {})
            graphs = [optimize(graph, [], reading.dequantize) for graph in sources]
            graphs = keep_caches_in_place(graphs)
        level, count = fleet.probe(profile, threads)
        kinds = [] if isinstance(level, Gpu) else fleet.core_kinds()
        _expect_writable(records)
        setup = TuningSetup(level, count, threads or DEFAULT_THREADS, records, sizes)
        key = model_key(fingerprint(*model_files(model)), vars(reading), level)
        run = _Run(graphs, setup, kinds, known, fleet, clock, folder)
        whole = run.start(key)
        tasks = run.search(whole)

    outcomes = [record.outcome for task in tasks for record in task.written]
    layers = (_summary(task, whole) for task in sorted(tasks, key=lambda task: -task.seconds))
    return TuningReport(
        records=str(records),
        target=level.name,
        device=device,
        threads=count,
        cores=tuple(kinds),
        sizes={name: size for each in sizes for name, size in each.items()},
        trials=_trials(tasks),
        failures=outcomes.count(Outcome.FAILED),
        seconds=clock.elapsed,
        default_ms=1000 * whole.default_seconds if whole else None,
        tuned_ms=1000 * whole.seconds if whole else None,
        layers=tuple(layers),
        model_trials=tuple(whole.trials) if whole else (),
    )


def _sizes_to_measure(sources: Sequence[tvm.IRModule], given: Sizes) -> list[Sizes]:
    """For each variant. One that lacks a dimension ignores it, unless all do."""
    variants = [input_sizes_of(source) for source in sources]
    unknown = given.keys() - {name for variant in variants for name in variant.ranges}
    try:
        return [
            variant.exactly({x: n for x, n in given.items() if x in {*variant.ranges, *unknown}})
            for variant in variants
        ]
    except ValueError as error:
        raise CompileError(f"--at: {error}" if given else str(error)) from None


def _expect_writable(path: str | os.PathLike[str]) -> None:
    try:
        Path(path).open("ab").close()
    except OSError as error:
        raise CompileError(f"cannot write {path}: {error.strerror}") from None


@dataclass(frozen=True)
class _Run:
    graphs: Sequence[tvm.IRModule]
    setup: TuningSetup
    kinds: Sequence[CoreKind]
    known: Sequence[AnyRecord]
    fleet: Fleet
    clock: Clock
    folder: Path

    def start(self, key: str) -> WholeModel | None:
        """Makes the decisions for the whole model, unless the budget has no room to build it."""
        setup, target = self.setup, self.setup.target
        builds = ModelBuilds(self.graphs, target, self.clock, self.folder)
        if self.clock.left <= 0 or builds.seconds_for([setup.default_settings]) > self.clock.left:
            return None
        whole = WholeModel(key, builds, setup, self.fleet, self.clock)
        self.clock.status = lambda: f"{whole.default_seconds / whole.seconds:.2f}x"
        if own := model_record(self.known, key, setup.threads):
            threads = own.settings.threads or setup.compile_threads
            whole.resume(replace(own.settings, threads=threads), own=True)
            if whole.ran_out_of_time:  # nothing may replace settings that it has not beaten
                return None
        else:
            wins = choices_for(self.known, target.name, setup.threads)
            workloads = {workload_of(group) for group in _groups(self._fused()) if wins}
            layers = {workload: wins[workload] for workload in wins if workload in workloads}
            whole.resume(replace(setup.default_settings, layers=layers), own=False)
        self.decide_for_the_board(whole)
        return whole

    def decide_for_the_board(self, whole: WholeModel) -> None:
        """The caches go first, since they gain the most where a profile is wrong."""
        if not isinstance(self.setup.target, Gpu):
            decisions.decide_caches(whole, self.setup, self.kinds)
            decisions.decide_depth_first(whole, self.setup, self.kinds)
            decisions.decide_step_threads(whole, self.setup, self.kinds)
            decisions.decide_balance(whole, self.setup)

    def search(self, whole: WholeModel | None) -> list[TuningTask]:
        """Searches the knobs around the defaults in force, and has the model confirm winners."""
        settings, fused = whole.settings if whole else self.setup.default_settings, self._fused()
        assert settings.threads
        setup = replace(self.setup, compile_threads=settings.threads, caches=settings)
        tasks = tasks_of(fused, setup, self.known)
        layers = (describe_group(group.function).at(setup.sizes[0]) for group in _groups(fused))
        model_bytes = sum(layer.moved_bytes for layer in layers) // len(fused)
        search = Search(tasks, model_bytes, self.fleet, self.clock, self.folder)
        if not whole:
            search.run(lambda: 0)
            return tasks

        def seconds_for(candidates: Sequence[ModelSettings]) -> float:
            pairs = {(task, task.choice_in(each)) for each in candidates for task in tasks}
            new = sum(choice != task.choice_in(whole.settings) for task, choice in pairs)
            return whole.seconds_to_decide(max(1, len(candidates)), new / max(1, len(tasks)))

        def candidates() -> list[ModelSettings]:
            return decisions.layer_candidates(whole, tasks)[:_MOST_LAYER_CANDIDATES]

        self.clock.status = lambda: (
            f"{_trials(tasks)} trials, {whole.default_seconds / whole.seconds:.2f}x confirmed"
        )
        if tasks:
            decisions.weigh_tasks(whole, tasks)
            search.run(lambda: seconds_for(candidates()))
            affordable = candidates()
            while affordable[1:] and seconds_for(affordable) > self.clock.left + GRACE_SECONDS:
                affordable.pop()
            decisions.decide_layers(whole, tasks, affordable)
        whole.finish()
        return tasks

    def _fused(self) -> list[tvm.IRModule]:
        return [fuse(graph, self.setup.target) for graph in self.graphs]


def _groups(fused: Sequence[tvm.IRModule]) -> list[Group]:
    return [group for module in fused for group, _ in groups_of(module)]


def _trials(tasks: Sequence[TuningTask]) -> int:
    """How many candidates this run has tried for the first time."""
    return sum(len({r.choice for r in task.written} - task.earlier) for task in tasks)


def _summary(task: TuningTask, whole: WholeModel | None) -> TunedLayer:
    winner = task.choice_in(whole.settings) if whole else None
    return TunedLayer(
        tensor=task.layers[0].tensor,
        workload=task.workload,
        count=len(task.layers),
        trials=len(task.ratios),
        default_ms=1000 * task.seconds if whole else None,
        speedup=1 / task.ratio if winner and winner == task.winner else 1,
        default=task.default,
        winner=winner,
    )
