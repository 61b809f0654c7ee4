"""Turns kernel calls into the steps that the runtime takes, and places all their memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from qcompile.codegen.memory import (
    Block,
    Lifetime,
    Space,
    live_bytes,
    place_by_lifetime,
    place_in_a_row,
)
from qcompile.codegen.program import Call, Program, Variant
from qcompile.codegen.stages import Kernel, Launch
from qcompile.errors import CompileError
from qcompile.layers import Layer
from qcompile.targets import Target


@dataclass(frozen=True)
class Step:
    launch: Launch
    blocks: tuple[Block, ...]
    layer: Layer


@dataclass(frozen=True)
class Routine:
    """What runs at load, or in one variant's call."""

    steps: list[Step]
    arena_bytes: int
    thread_bytes: int  # of scratch, for each thread
    layers: list[Layer]


@dataclass(frozen=True)
class Plan:
    """One level of a library."""

    target: Target
    program: Program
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


def make_plan(target: Target, program: Program, kernels: Sequence[Kernel]) -> Plan:
    """Sets the space and offset of every block of `program`, but for the constants."""
    packed: dict[Block, None] = {}  # in the order of use, which suits the prefetcher
    for variant in program.variants:
        used = [block for call in variant.calls for block in call.blocks] + _read_last(variant)
        packed.update((block, None) for block in used if block.space == Space.PACKED)
    for call in program.load_calls:
        for block in call.blocks:
            if block.space == Space.PACKED and block not in packed:
                block.space = Space.ARENA  # the load has an arena of its own, which it frees
    plan = Plan(
        target,
        program,
        load=_routine(program.load_calls, [], kernels),
        runs=[_routine(v.calls, _read_last(v), kernels) for v in program.variants],
        packed_bytes=place_in_a_row(packed),
        state_bytes=place_in_a_row(program.states),
    )
    needed = plan.packed_bytes + max(plan.arena_bytes, plan.load.arena_bytes)
    if target.architecture == "armv7" and needed >= 2**31:
        raise CompileError(f"the model needs {needed / 1e9:.1f} GB, too much for a 32-bit target")
    return plan


def _read_last(variant: Variant) -> list[Block]:
    """The blocks that the runtime itself reads after the last step."""
    return [source for source, _ in variant.copies] + [flag for flag, _ in variant.checks]


def _expect_outputs_written(call: Call, kernel: Kernel) -> None:
    """TVM sets a reduction's first value inside its loop, so an empty one writes nothing."""
    touched = {index for launch in kernel.launches for index in launch.buffers}
    for index, block in enumerate(call.outputs, len(call.inputs)):
        if block.size and index not in touched:
            raise CompileError(
                f"{call.layer.tensor!r} reduces over an empty axis, which is not supported"
            )


def _routine(calls: list[Call], read_last: list[Block], kernels: Sequence[Kernel]) -> Routine:
    steps, thread_bytes = [], 0
    for call in calls:
        kernel = kernels[call.kernel]
        _expect_outputs_written(call, kernel)
        blocks = [*call.blocks, *(Block(size) for size in kernel.scratch_bytes)]
        for launch in kernel.launches:
            private = [Block(size, Space.THREAD) for size in launch.private_bytes]
            thread_bytes = max(thread_bytes, place_in_a_row(private))
            steps.append(Step(launch, (*(blocks[i] for i in launch.buffers), *private), call.layer))

    lifetimes: dict[Block, Lifetime] = {}
    for time, used in enumerate([*(step.blocks for step in steps), tuple(read_last)]):
        for block in used:
            if block.space == Space.ARENA:
                lifetimes[block] = lifetimes.get(block, (time, time))[0], time
    layers = _layers(steps, live_bytes(lifetimes, len(steps)))
    return Routine(steps, place_by_lifetime(lifetimes), thread_bytes, layers)


def _layers(steps: list[Step], live: list[int]) -> list[Layer]:
    runs = [list(run) for _, run in groupby(zip(steps, live), lambda pair: id(pair[0].layer))]
    return [
        replace(run[0][0].layer, steps=len(run), live_bytes=max(size for _, size in run))
        for run in runs
    ]
