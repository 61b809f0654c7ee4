"""The rule for any group: its plain expression, threaded, and vectorized along the last axis."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import numpy as np
from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from qcompile.graph import Shape, shape_of
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Lowered, Program
from qcompile.schedules.loops import cuts_of, extent_of
from qcompile.schedules.strips import vectorize
from qcompile.targets import Target

# Below this many vector operations, waking a second thread costs more than it saves.
_PARALLEL_VECTORS = 2048
_ENOUGH_TASKS = 32


def lower(group: Group, program: Program) -> Lowered:
    kernel = group.kernel(program, group.op.rpartition(".")[2] or "elementwise")
    if group.anchor is None:
        runs = _mergeable_axes(group)
        merge = partial(_merge_axes, runs, len(group.shape))
        outputs = group.finish(kernel, merge(group.shape), None, reshape=merge)
    else:
        anchor, rank = group.tensor(kernel, group.anchor), len(group.shape)
        # A scalar is seen as one element, so that there is a loop to mark.
        outputs = group.finish(kernel, group.shape or (1,), lambda *i: anchor(*i[:rank]))
    results = kernel.call(outputs, partial(schedule, program.target))
    return Lowered(results, kernel.name)


def _mergeable_axes(group: Group) -> list[list[int]]:
    """Runs of adjacent axes along which each operand is either whole or broadcast throughout."""
    rank = len(group.shape)
    shapes = [(1,) * rank + shape_of(param) for param in group.mapped_params]
    axes = [axis for axis in range(rank) if group.shape[axis] > 1]
    runs = groupby(axes, lambda axis: [shape[axis - rank] > 1 for shape in shapes])
    return [list(run) for _, run in runs] or [[]]


def _merge_axes(runs: Sequence[Sequence[int]], rank: int, shape: Shape) -> Shape:
    aligned = (1,) * (rank - len(shape)) + shape
    return tuple(math.prod(aligned[axis] for axis in run) for run in runs)


def schedule(target: Target, sch: s_tir.Schedule) -> None:
    """Inlines what is neither a reduction nor an output, and gives the rest a loop nest each."""
    outputs = set(sch.mod["main"].params)
    kept = []
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        body = sch.get(block)
        if body.init is None and body.writes[0].source not in outputs:
            sch.compute_inline(block)
        else:
            kept.append(block)
    for block in kept:
        if sch.get_loops(block):
            (_schedule_map if sch.get(block).init is None else schedule_reduction)(
                sch, block, target
            )


def lanes_of(sch: s_tir.Schedule, block: SBlockRV, target: Target) -> int:
    """As many lanes as fill a register with the block's narrowest streamed type."""
    body = sch.get(block)
    buffers = [region.source for region in (*body.reads, *body.writes)]
    streamed = [b for b in buffers if math.prod(map(int, b.shape)) > 1] or buffers
    return target.vector_bytes // min(np.dtype(str(b.dtype)).itemsize for b in streamed)


def _work(sch: s_tir.Schedule, loops: Sequence[LoopRV]) -> int:
    return math.prod(extent_of(sch, loop) for loop in loops)


def _worth_threads(sch: s_tir.Schedule, loops: Sequence[LoopRV], target: Target) -> bool:
    return _work(sch, loops) >= _PARALLEL_VECTORS * target.vector_bytes // 4


def parallelize(sch: s_tir.Schedule, loops: Sequence[LoopRV], depth: int, target: Target) -> None:
    """Threads as few of a nest's first `depth` loops as give enough tasks, if that pays."""
    if not _worth_threads(sch, loops, target) or _work(sch, loops[:depth]) == 1:
        return
    count = next((n for n in range(1, depth) if _work(sch, loops[:n]) >= _ENOUGH_TASKS), depth)
    sch.parallel(sch.fuse(*loops[:count]))


def _schedule_map(sch: s_tir.Schedule, block: SBlockRV, target: Target) -> None:
    loops = sch.get_loops(block)
    lanes, cuts = lanes_of(sch, block, target), cuts_of(sch, block, -1)
    if _work(sch, loops[:-1]) > 1:
        parallelize(sch, loops, len(loops) - 1, target)
    elif _worth_threads(sch, loops, target):
        sch.parallel(loops[-1])
    vectorize(sch, loops[-1], lanes, cuts)


def schedule_reduction(sch: s_tir.Schedule, block: SBlockRV, target: Target) -> None:
    """Lanes take adjacent results, so each result keeps the order of its own terms."""
    loops = sch.get_loops(block)
    rank = sum(var.iter_type == tirx.IterVar.DataPar for var in sch.get(block).iter_vars)
    if not rank:
        return
    inner, reduced, lanes = loops[rank - 1], loops[rank:], lanes_of(sch, block, target)
    parallelize(sch, loops, rank - 1, target)
    sch.reorder(*reduced, inner)
    start = sch.decompose_reduction(block, reduced[0])
    vectorize(sch, sch.get_loops(start)[-1], lanes)
    vectorize(sch, inner, lanes)
