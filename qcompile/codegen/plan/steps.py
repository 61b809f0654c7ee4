"""Turns kernel calls into the steps that the runtime takes, and places all their memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from itertools import groupby

from qcompile.codegen.plan.calls import Call, CallList, NestedRoutine
from qcompile.codegen.plan.counts import Binding, with_bindings
from qcompile.codegen.plan.depth_first import DepthFirstGroup, DepthFirstPlanner, kernel_footprints
from qcompile.codegen.plan.memory import (
    Block,
    Lifetime,
    MemorySpace,
    aligned,
    live_bytes,
    overlaps,
    place_by_lifetime,
    place_in_a_row,
)
from qcompile.codegen.plan.program import TargetProgram, Variant
from qcompile.codegen.plan.sizes import SizeTable, close_gaps
from qcompile.codegen.plan.stages import BuiltKernel, Launch
from qcompile.errors import CompileError
from qcompile.graph import dims
from qcompile.graph.dim_expressions import extents_as_text
from qcompile.layers import Layer
from qcompile.schedules.core.settings import label_of
from qcompile.targets import Gpu, Target

_SLOT_BYTES = 8
_NO_LAUNCH = Launch("", 0, 0, (), ())


class StepThreads(IntEnum):
    """Which threads may work on a step. It changes no bit."""

    ALL = 0
    FAST = 1  # those on the fastest kind of core
    ONE = 2


@dataclass(frozen=True)
class Step:
    launch: Launch
    blocks: tuple[Block, ...]
    layer: Layer
    offsets: Mapping[int, int] = field(default_factory=dict, kw_only=True)  # into those blocks
    group: DepthFirstGroup | None = None  # set on a group's last step, which runs all of its steps
    binds: Binding | None = None  # set on a step that runs no stage
    nests: tuple[NestedRoutine, int] | None = None  # likewise, with the steps of its body
    threads: StepThreads = StepThreads.ALL  # in a group, that of the last step counts


@dataclass(frozen=True)
class Routine:
    """The steps that run at load, or in one call of a variant."""

    steps: list[Step]
    arena_bytes: int
    thread_bytes: int  # of scratch, for each thread
    layers: list[Layer]
    sizes: SizeTable


@dataclass(frozen=True)
class Plan:
    """The steps and memory sizes of a library for one of its targets."""

    target: Target
    program: TargetProgram
    load: Routine
    runs: list[Routine]  # by variant
    packed_bytes: int
    state_bytes: int
    probes: tuple[tuple[str, int], ...] = ()  # the symbol and the multiply-adds of each

    @property
    def arena_bytes(self) -> int:
        return max(routine.arena_bytes for routine in self.runs) + self.state_bytes

    @property
    def thread_bytes(self) -> int:
        return max(routine.thread_bytes for routine in self.runs)


def make_plan(target: Target, program: TargetProgram, kernels: Sequence[BuiltKernel]) -> Plan:
    """Plans the steps, and sets the space and offset of every block except the constants."""
    packed: dict[Block, None] = {}  # in the order of use, which suits the prefetcher
    for variant in program.variants:
        used = [block for call in variant.walk() for block in call.blocks] + _live_out(variant)
        used += variant.all_counts().values()
        packed.update((block, None) for block in used if block.space == MemorySpace.PACKED)
    for call in program.load_calls:
        for block in call.blocks:
            if block.space == MemorySpace.PACKED and block not in packed:
                block.space = MemorySpace.ARENA  # the load has an arena of its own, which it frees

    footprints_of = kernel_footprints(program.functions, kernels)

    def run(variant: Variant) -> Routine:
        live_out, sizes = _live_out(variant), SizeTable(variant.variables)
        rule_for = partial(variant.settings.rule_for, target=target)
        planner = DepthFirstPlanner(footprints_of, rule_for, variant.threads)
        tiler = None if isinstance(target, Gpu) else planner
        steps = _Stepper(kernels, sizes, tiler).steps(variant, live_out)
        return _routine(_with_threads(steps, variant.settings.step_threads), live_out, sizes)

    load = _Stepper(kernels, SizeTable(), None).steps(CallList(calls=[*program.load_calls]), [])
    plan = Plan(
        target,
        program,
        load=_routine(load, [], SizeTable()),
        runs=[run(variant) for variant in program.variants],
        packed_bytes=place_in_a_row(packed),
        state_bytes=place_in_a_row(program.states),
    )
    needed = plan.packed_bytes + max(plan.arena_bytes, plan.load.arena_bytes)
    if target.architecture == "armv7" and needed >= 2**31:
        raise CompileError(f"the model needs {needed / 1e9:.1f} GB, too much for a 32-bit target")
    return plan


def step_labels(steps: Sequence[Step]) -> list[str]:
    """Names each step by its layer and its place there, for the tuning records."""
    runs = (run for _, run in groupby(steps, lambda step: id(step.layer)))
    return [f"{label_of(step.layer)} {n}" for run in runs for n, step in enumerate(run)]


def _with_threads(steps: Sequence[Step], tuned: Mapping[str, str]) -> list[Step]:
    return [
        replace(step, threads=StepThreads[tuned[label].upper()]) if label in tuned else step
        for step, label in zip(steps, step_labels(steps), strict=True)
    ]


def _live_out(variant: Variant) -> list[Block]:
    """The blocks that the runtime itself reads after the last step."""
    return [copy.source for copy in variant.copies] + [flag for flag, _ in variant.checks]


def _expect_outputs_written(call: Call, kernel: BuiltKernel) -> None:
    """TVM initializes a reduction inside its loop, so an empty reduction writes nothing."""
    touched = {index for launch in kernel.launches for index in launch.buffers}
    for index, block in enumerate(call.outputs, len(call.inputs)):
        if block.size and index not in touched:
            raise CompileError(
                f"{call.layer.tensor!r} reduces over an empty axis, which is not supported"
            )


def _steps(call: Call, kernel: BuiltKernel, sizes: SizeTable) -> list[Step]:
    _expect_outputs_written(call, kernel)
    steps, blocks = [], list(call.blocks)
    if kernel.sizes:
        first = sizes.run(kernel.sizes)
        blocks.append(
            Block(len(kernel.sizes) * _SLOT_BYTES, MemorySpace.SIZES, first * _SLOT_BYTES)
        )
    blocks += map(Block, kernel.scratch_bytes)
    for launch in kernel.launches:
        private = [Block(size, MemorySpace.THREAD) for size in launch.private_bytes]
        place_in_a_row(private)
        offsets = {n: call.views[i].offset for n, i in enumerate(launch.buffers) if i in call.views}
        own = *(blocks[i] for i in launch.buffers), *private
        steps.append(Step(launch, own, call.layer, offsets=offsets))
    return steps


def _scratch_bytes(steps: Sequence[Step]) -> int:
    own = (block for step in steps for block in step.blocks if block.space == MemorySpace.THREAD)
    return aligned(max((block.offset + block.size for block in own), default=0))


def _depth_first_steps(steps: Sequence[Step], group: DepthFirstGroup) -> list[Step]:
    """The steps of a group: all but the last are empty, and the last runs the group's tasks.

    The line buffers are placed after the scratch memory, which the steps take turns to use.
    """
    end, line_buffers = _scratch_bytes(steps), {t: w.block for t, w in group.line_buffers.items()}
    for block in line_buffers.values():
        block.offset, end = end, end + block.size
    *idle, last = (
        replace(s, blocks=tuple(line_buffers.get(b, b) for b in s.blocks)) for s in steps
    )
    return [
        *(replace(step, launch=replace(step.launch, extent=0)) for step in idle),
        replace(last, launch=replace(last.launch, extent=group.tasks), group=group),
    ]


@dataclass(frozen=True)
class _Stepper:
    kernels: Sequence[BuiltKernel]
    sizes: SizeTable
    tiler: DepthFirstPlanner | None

    def steps(self, work: CallList, live_out: Sequence[Block]) -> list[Step]:
        calls, bindings = with_bindings(work)
        ends = self._groups(calls, [*live_out, *work.counts.values()])
        steps: list[Step] = []

        def bind(position: int) -> None:
            for each in bindings.get(position, ()):
                layer = steps[-1].layer if steps else Layer(each.count.variable.name)
                steps.append(Step(_NO_LAUNCH, (each.block,), layer, binds=each))

        for position, call in enumerate(calls):
            bind(position)
            if isinstance(call, NestedRoutine):
                steps += self._nested_steps(call, steps[-1].layer if steps else Layer(call.name))
                continue
            steps += _steps(call, self.kernels[call.kernel], self.sizes)
            if group := ends.get(position):
                steps[-group.length :] = _depth_first_steps(steps[-group.length :], group)
        bind(len(calls))
        return steps

    def _nested_steps(self, nested: NestedRoutine, before: Layer) -> list[Step]:
        """The body between two empty steps, which keep blocks alive across its iterations."""
        body = self.steps(nested.body, nested.blocks)
        first, last = (body[0].layer, body[-1].layer) if body else (before, before)
        head = Step(_NO_LAUNCH, nested.lasting, first, nests=(nested, len(body)))
        return [head, *body, Step(_NO_LAUNCH, nested.blocks, last)]

    def _groups(
        self, calls: Sequence[Call | NestedRoutine], live_out: Sequence[Block]
    ) -> dict[int, DepthFirstGroup]:
        """The depth-first groups between nested routines, by the position of their last call."""
        found: dict[int, DepthFirstGroup] = {}
        live, end = list(live_out), len(calls)
        for _, backwards in groupby(reversed(calls), type):
            run = list(backwards)[::-1]
            plain, end = [call for call in run if isinstance(call, Call)], end - len(run)
            groups = self.tiler.groups(plain, live) if self.tiler else {}
            found |= {end + start + group.length - 1: group for start, group in groups.items()}
            live += (block for call in run for block in call.blocks)
        return found


def _routine(steps: list[Step], live_out: list[Block], sizes: SizeTable) -> Routine:
    lifetimes: dict[Block, Lifetime] = {}
    uses = [step.blocks for step in steps]
    for time, step in enumerate(steps):
        if step.group:
            together = slice(time + 1 - step.group.length, time + 1)
            uses[together] = [sum(uses[together], ())] * step.group.length
    for time, used in enumerate([*uses, tuple(live_out)]):
        for block in used:
            if block.space == MemorySpace.ARENA:
                lifetimes[block] = lifetimes.get(block, (time, time))[0], time
    layers = _layers(steps, live_bytes(lifetimes, len(steps)))
    arena_bytes = place_by_lifetime(lifetimes)
    if not dims.is_static(*(block.bytes for block in lifetimes)):
        counted = {step.binds.count.variable for step in steps if step.binds}
        close_gaps(overlaps(lifetimes)[0], sizes, counted)
    return Routine(steps, arena_bytes, _scratch_bytes(steps), layers, sizes)


def _layers(steps: list[Step], live: list[int]) -> list[Layer]:
    iterations = [1 if step.threads == StepThreads.ONE else step.launch.extent for step in steps]
    for end, step in enumerate(steps, 1):
        if step.group:
            iterations[end - step.group.length : end] = [iterations[end - 1]] * step.group.length
    runs = [[*run] for _, run in groupby(range(len(steps)), lambda n: id(steps[n].layer))]
    return [
        replace(
            steps[run[0]].layer,
            steps=len(run),
            live_bytes=max(live[n] for n in run),
            step_iterations=extents_as_text(iterations[n] for n in run),
        )
        for run in runs
    ]
