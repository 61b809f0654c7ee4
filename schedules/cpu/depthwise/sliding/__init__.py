"""The template for depthwise layers of fixed size, which reads its input where it lies.

    for each band of a few output rows, span of columns and slice of channels:     threads
        for each block of channels:
            for each column:
                load the window's new column, and interleave its rows into words
                accumulate each of the band's rows over the window
                run the epilogue

The window's other columns stay in registers, and so do the weights if there is room. A row above or
below the image is read from a row of padding, and the columns at either end have code of their own.
Each block takes the fastest instruction that is exact for its own weights.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from tvm import ir, relax, te, tirx

from qcompile.graph import constant, dtype_of
from qcompile.ops.registry import compute
from qcompile.schedules.core.dot import Dot
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.core.operands import Operands
from qcompile.schedules.core.problem import Geometry, Problem, problem_of
from qcompile.schedules.cpu import epilogue, generic
from qcompile.schedules.cpu.blockwise.statements import Buffers, written_by
from qcompile.schedules.cpu.depthwise.sliding.bands import BandWriter, BlockSet
from qcompile.schedules.cpu.depthwise.sliding.knobs import SlidingKnobs, is_faster, sliding_space
from qcompile.schedules.cpu.depthwise.sliding.layout import WindowSweep, block_starts
from qcompile.schedules.cpu.depthwise.sliding.products import dots_of, weight_parts
from qcompile.schedules.cpu.depthwise.sliding.results import PixelEpilogue, deferred_lookup
from qcompile.schedules.cpu.packing import Channels, pack
from qcompile.targets import Target

# The window is unrolled, so this bounds the size of the code.
_LARGEST_WINDOW = 5


def lower(group: Group, program: Program) -> Lowered | Declined:
    problem = problem_of(group)
    if problem is None or not problem.geometry.is_depthwise:
        return Declined()
    geometry, dots = problem.geometry, dots_of(program.target, problem.x_type)
    if reason := _why_not(group, geometry, dots[0]):
        return Declined(reason)
    operands = Operands(problem, dots[0])
    # Whichever instruction takes them, the weights are centered.
    centered = replace(operands, dot=replace(dots[0], w_type=dots[-1].w_type))
    initial = epilogue.initial_accumulators(group, centered)
    if initial.values is None and not problem.is_float:
        return Declined("its weights or zero points are given at run time")
    if program.knobs is None and not is_faster(problem, program.target):
        return Declined("a staged copy of its input is faster")
    deferred = deferred_lookup(group, program.target)
    limits = program.target, program.threads
    knobs = program.choose(
        sliding_space(problem, dots[0], *limits, whole_rows=deferred is not None)
    )

    kernel = group.kernel(program, "depthwise")
    sets = [
        _pack(group, kernel, operands, sweep, starts, initial.values)
        for sweep, starts in _blocks_by_sweep(problem, dots, knobs, program.target).items()
    ]
    x = kernel.read(group.operands[0])
    padding = kernel.read(_padding_row(group, program, problem, knobs.block))
    accumulated = group.anchor if initial.bias_add is None else initial.bias_add
    epilogues = [
        PixelEpilogue(group, kernel, accumulated, group.results if deferred is None else [deferred])
    ]
    if deferred is not None:
        epilogues.append(PixelEpilogue(group, kernel, deferred, group.results))

    def write(sources: Buffers, results: Buffers) -> None:
        buffers = {each.op: buffer for each, buffer in zip(kernel.inputs, sources, strict=True)}
        BandWriter(operands, knobs, sets, x, padding, epilogues, buffers, results).write()

    types = [(group.shape, dtype_of(result)) for result in group.results]
    outputs = written_by("depthwise", kernel.inputs, types, write)
    most_used = max(sets, key=lambda each: each.count * each.sweep.block).sweep.dot
    return Lowered(kernel.call(outputs, lambda _: None), f"sliding depthwise {most_used.name}")


def _why_not(group: Group, geometry: Geometry, dot: Dot) -> str:
    window = geometry.window
    reasons = {
        "its size is given at run time": lambda: not geometry.is_static,
        "it has a depth multiplier": lambda: geometry.group_outputs > 1,
        "its channels do not fill a vector": lambda: geometry.outputs < dot.lanes,
        "its window is one row": lambda: window.size[0] == 1,
        "its window is large": lambda: max(window.size) > _LARGEST_WINDOW,
        "its padding is wider than its window": lambda: (
            max(window.padding[1::2]) >= window.reach(1)
        ),
        "it has both a stride and a dilation": lambda: (
            min(max(window.strides), max(window.dilation)) > 1
        ),
        "its epilogue has booleans": lambda: (
            "bool" in map(dtype_of, (*group.mapped_params, *group.results))
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds()), "")


def _blocks_by_sweep(
    problem: Problem, dots: Sequence[Dot], knobs: SlidingKnobs, target: Target
) -> dict[WindowSweep, list[int]]:
    """The first channels of the blocks that each sweep takes."""
    geometry, weights = problem.geometry, problem.known_weights(True)
    sweeps = defaultdict(list)
    for block, start in block_starts(geometry.outputs, knobs.block, dots[0].lanes):
        own = None if weights is None else weights[start : start + block].reshape(block, -1)
        options = ((dot, 1 if own is None else weight_parts(dot, own)) for dot in dots)
        dot, parts = next((dot, parts) for dot, parts in options if parts)
        sweeps[WindowSweep(geometry.window, dot, block, knobs.phases, target, parts)].append(start)
    return sweeps


def _pack(
    group: Group,
    reader: Kernel,
    operands: Operands,
    sweep: WindowSweep,
    starts: list[int],
    initial: np.ndarray | None,
) -> BlockSet:
    operands, block, size = replace(operands, dot=sweep.dot), sweep.block, sweep.window.size
    firsts, shifts = (constant(each, "int32") for each in (starts, sweep.shifts))
    parts = sweep.weight_parts

    def weight(kernel: Kernel, _: ir.Expr, at: ir.Expr, word: Sequence[ir.Expr], k: int) -> ir.Expr:
        channel = kernel.read(firsts)(at // block) + at % block
        row = kernel.read(shifts)(word[0]) + k
        value = operands.centered_weight(kernel, 0, channel, row, word[1] // parts, 0)
        if parts > 1:
            value = (value + word[1] % parts) // parts
        return te.if_then_else(
            tirx.all(row >= 0, row < size[0]), value, tirx.const(0, str(value.ty))
        )

    channels = Channels(len(starts) * block, block, block)
    words = len(sweep.shifts), size[1] * parts
    packed = pack(group, reader.program, operands, channels, words, weight, with_weight_sums=False)
    weights = reader.read(packed.words, (len(starts), *words, block))
    blocks = BlockSet(sweep, len(starts), reader.read(firsts), weights, None)
    if initial is None:
        return blocks
    copies = [[initial[start : start + block]] * sweep.finished_together for start in starts]
    return replace(blocks, initial=reader.read(constant(np.array(copies))))


def _padding_row(group: Group, program: Program, problem: Problem, block: int) -> relax.Expr:
    """A row of the zero point, as far as one block of channels reads it."""
    kernel, geometry = group.kernel(program, "pack_padding"), problem.geometry
    length = (geometry.width - 1) * geometry.inputs + block
    row = compute((length,), lambda _: problem.x_zero(kernel, 0), "padding")
    return kernel.call([row], partial(generic.schedule, program.target))[0]
