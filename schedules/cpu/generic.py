"""The rule for any group: its plain expression, threaded and vectorized.

Vectors run along the last axis, and on through the axes before it while every buffer is contiguous.
Short rows are split into planes instead, and an input that runs the other way is transposed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import numpy as np
import tvm_ffi
from tvm import ir, relax, s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from qcompile.graph import Extent, Shape, dims, shape_of
from qcompile.ops.registry import CUTS, extents
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Kernel, Program
from qcompile.schedules.tir import planes
from qcompile.schedules.tir.accesses import accesses_of, counted_in, tested_in
from qcompile.schedules.tir.loops import cuts_of, extent_of
from qcompile.schedules.tir.strips import SHORT_VECTOR, vectorize
from qcompile.schedules.tir.transposes import transpose
from qcompile.targets import Target

# Below this many vector operations, waking a second thread costs more than it saves.
_PARALLEL_VECTORS = 2048
_ENOUGH_TASKS = 32
_UNROLLED_REDUCTION = 32
# Last axes with fewer elements than this are unrolled, and the axis before them takes the lanes.
FEWEST_LANES = 4
# From this many `_operations`, splitting a row into planes pays; from that many, more lanes do.
_SOME_OPERATIONS, _MANY_OPERATIONS = 12, 16
STORED = "stored"  # the name of a tensor that is never inlined


def lower(group: Group, program: Program) -> Sequence[relax.Expr]:
    kernel, outputs = declare(group, program)
    return kernel.call(outputs, partial(schedule, program.target))


def declare(
    group: Group, program: Program, expression: Callable[[Group, Kernel], te.Tensor] | None = None
) -> tuple[Kernel, list[te.Tensor]]:
    """The kernel and its results. `expression` replaces the anchor's plain one."""
    kernel = group.kernel(program, group.op.rpartition(".")[2] or "elementwise")
    if group.anchor is None:
        merge = axis_merger(group)
        outputs = group.finish(kernel, merge(group.shape), None, reshape=merge)
    else:
        anchor = expression(group, kernel) if expression else group.tensor(kernel, group.anchor)
        rank = len(group.shape)
        # A scalar is seen as one element, so that there is a loop to mark.
        outputs = group.finish(kernel, group.shape or (1,), lambda *i: anchor(*i[:rank]))
    return kernel, outputs


def axis_merger(group: Group) -> Callable[[Shape], Shape]:
    """Gives the shapes of an elementwise group's tensors the fewest axes that they can share."""
    return partial(_merge_axes, _mergeable_axes(group), len(group.shape))


def _mergeable_axes(group: Group) -> list[list[int]]:
    """Runs of adjacent axes along which each operand is either whole or broadcast throughout."""
    rank = len(group.shape)
    shapes = [(1,) * rank + shape_of(param) for param in group.mapped_params]
    axes = [axis for axis in range(rank) if group.shape[axis] != 1]
    runs = groupby(axes, lambda axis: [shape[axis - rank] != 1 for shape in shapes])
    return [list(run) for _, run in runs] or [[]]


def _merge_axes(runs: Sequence[Sequence[int]], rank: int, shape: Shape) -> Shape:
    aligned = (1,) * (rank - len(shape)) + shape
    return tuple(math.prod(aligned[axis] for axis in run) for run in runs)


def _is_procedure(body: s_tir.SBlock) -> bool:
    """Whether the block comes with its own loops, and so reads and writes only whole buffers."""
    return not isinstance(body.body, tirx.BufferStore)


def schedule(target: Target, sch: s_tir.Schedule, lanes: int | None = None) -> None:
    for block in inline(sch):
        schedule_block(sch, block, target, lanes=lanes)


def inline(sch: s_tir.Schedule) -> list[SBlockRV]:
    """Inlines what is neither a reduction nor an output, and returns the remaining blocks."""
    outputs = set(sch.mod["main"].params)
    kept = []
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        body = sch.get(block)
        if _is_procedure(body):
            continue
        readers, cuts = sch.get_consumers(block), body.annotations.get(CUTS)
        # A reduction's loops cannot be cut where its input is pieced together.
        pieced = cuts and any(sch.get(reader).init is not None for reader in readers)
        stored = pieced or any(_is_procedure(sch.get(reader)) for reader in readers)
        stored |= body.name_hint == STORED
        if body.init is not None or body.writes[0].source in outputs or stored:
            kept.append(block)
            continue
        for reader in readers if cuts else ():
            sch.annotate(reader, CUTS, cuts)
        sch.compute_inline(block)
    return kept


def _operations(body: s_tir.SBlock) -> int:
    """An estimate of a block's arithmetic: the number of its conversions and intrinsics."""
    found: list[ir.Expr] = []
    tvm_ffi.structural_walk(body.body, [(ir.Call, found.append), (tirx.Cast, found.append)])
    return len(found)


def lanes_of(sch: s_tir.Schedule, block: SBlockRV, target: Target) -> int:
    """As many lanes as fill a register with the block's narrowest streamed type.

    A long dependency chain takes four registers of floats, to hide each operation's latency.
    """
    body = sch.get(block)
    if _operations(body) >= _MANY_OPERATIONS:
        return target.vector_bytes
    buffers = [region.source for region in (*body.reads, *body.writes)]
    streamed = [b for b in buffers if math.prod(extents(b)) != 1] or buffers
    return target.vector_bytes // min(np.dtype(str(b.dtype)).itemsize for b in streamed)


def _work(sch: s_tir.Schedule, loops: Sequence[LoopRV]) -> int:
    """The iterations of a nest, at the typical sizes."""
    return math.prod(dims.typical(extent_of(sch, loop)) for loop in loops)


def worth_threads(elements: Extent, target: Target) -> bool:
    return dims.typical(elements) >= _PARALLEL_VECTORS * target.vector_bytes // 4


def parallelize(sch: s_tir.Schedule, loops: Sequence[LoopRV], depth: int, target: Target) -> None:
    """Threads as few of a nest's first `depth` loops as give enough tasks, if that pays."""
    if not worth_threads(_work(sch, loops), target) or _work(sch, loops[:depth]) == 1:
        return
    batch = dims.least(extent_of(sch, loops[0]))  # a run-time one is often 1
    enough = (n for n in range(1, depth) if batch * _work(sch, loops[1:n]) >= _ENOUGH_TASKS)
    count = next(enough, depth)
    sch.parallel(sch.fuse(*loops[:count]))


def _is_short(length: Extent, limit: int) -> bool:
    """A run-time length never counts as short, since short loops are unrolled."""
    return isinstance(length, int) and length < limit


def vector_axis(shape: Shape) -> int:
    """The axis that takes the lanes: the last, or the one before a few short ones."""
    wide = (
        axis for axis in range(len(shape)) if not _is_short(math.prod(shape[axis:]), FEWEST_LANES)
    )
    return max(wide, default=len(shape) - 1)


def _input_rows_axis(body: s_tir.SBlock, axis: int) -> int | None:
    """If `axis` strides across an input's rows, the axis that is contiguous in that input."""
    variables = [each.var for each in body.iter_vars]
    for read in body.reads:
        positions = [span.min for span in read.region]
        if any(position.same_as(variables[axis]) for position in positions[:-1]):
            return next((n for n, var in enumerate(variables) if var.same_as(positions[-1])), None)
    return None


def _run_of(sch: s_tir.Schedule, block: SBlockRV, shape: Shape, lanes: int) -> list[int]:
    """The last axes that are contiguous in every buffer, up to as many as fill whole vectors."""
    body, length = sch.get(block), 1
    accesses, counted = accesses_of(body.body), counted_in(body.body.value)
    run: list[int] = []
    streamed: list[bool] = []
    for axis in reversed([axis for axis, extent in enumerate(shape) if extent != 1]):
        var, cuts = body.iter_vars[axis].var, cuts_of(sch, block, axis)
        strides = [access.stride(var) for access in accesses]
        streamed = streamed or [bool(stride) for stride in strides]
        if strides != [length * each for each in streamed] or (run and var in counted and not cuts):
            break
        run, length = [axis, *run], length * shape[axis]
        if var in counted or not length % lanes:
            break
    return run


def _planes_of(body: s_tir.SBlock, shape: Shape, length: Extent) -> tuple[int, list[int]] | None:
    """The axes of rows and of columns, if planes beat vectors along a run of that length."""
    ragged = _is_short(length, planes.WIDEST_ROW) and length % SHORT_VECTOR
    if not _is_short(length, FEWEST_LANES) and not (
        ragged and _operations(body) >= _SOME_OPERATIONS
    ):
        return None
    sizes = [dims.typical(extent) for extent in shape]
    for axis in sorted(range(len(shape)), key=lambda axis: -sizes[axis]):
        columns = planes.columns_of(body, axis) if sizes[axis] >= planes.FEWEST_ROWS else None
        if columns is not None and dims.is_static(*(shape[n] for n in columns if n < len(shape))):
            return axis, columns
    return None


def schedule_block(
    sch: s_tir.Schedule,
    block: SBlockRV,
    target: Target,
    *,
    threaded: bool = True,
    lanes: int | None = None,
) -> None:
    """Threads and vectorizes one block.

    Lanes take adjacent results, so each result of a reduction adds its elements in their order.
    """
    body, lanes = sch.get(block), lanes or lanes_of(sch, block, target)
    rank = sum(var.iter_type == tirx.IterVar.DataPar for var in body.iter_vars)
    loops = sch.get_loops(block)[-len(body.iter_vars) :]
    kept, reduced = loops[:rank], loops[rank:]
    if not rank:
        sch.decompose_reduction(block, reduced[0])
        return
    shape = tuple(extent_of(sch, loop) for loop in kept)
    run = _run_of(sch, block, shape, lanes)
    thread = partial(_thread, sch, target) if threaded else lambda *_, **__: None
    if found := _planes_of(body, shape, math.prod(shape[axis] for axis in run)):
        axis, columns = found
        outer = [loop for n, loop in enumerate(loops[:axis]) if n not in columns]
        inner = [loops[n] for n in (axis, *columns)]
        sch.reorder(*outer, *inner)
        thread(outer, inner)
        if reduced:
            sch.decompose_reduction(block, reduced[0])
        planes.vectorize(sch, inner[0], lanes)
        return
    merges = len(run) > 1
    axis = run[0] if merges else vector_axis(shape)
    if not cuts_of(sch, block, axis) and body.iter_vars[axis].var in tested_in(body.body):
        axis = rank - 1
    along, short, cuts = kept[axis], kept[axis + 1 :], cuts_of(sch, block, axis)
    across = None if reduced or short else _input_rows_axis(body, axis)
    if across is not None and not _is_short(shape[across], FEWEST_LANES):
        outer = [*kept[:across], *kept[across + 1 : axis]]
        sch.reorder(*outer, kept[across], along)
        thread(outer, [kept[across], along])
        transpose(sch, kept[across], str(body.reads[0].source.dtype), lanes)
        return
    thread(kept[:axis], loops[axis:], divisible=not reduced)
    if reduced:
        if not merges and _is_short(shape[axis], target.vector_bytes + 1):
            lanes = target.vector_bytes  # a loop of a few vectors would keep storing accumulators
        sch.reorder(*reduced, along, *short)
        start = sch.decompose_reduction(block, reduced[0])
        vectorize(sch, sch.get_loops(start)[axis - rank], lanes, runs_on=merges)
        # LLVM unrolls too late to drop each iteration's store: a slow masked one for a maximum.
        if len(reduced) == 1 and _is_short(extent_of(sch, reduced[0]), _UNROLLED_REDUCTION + 1):
            sch.unroll(reduced[0])
    for loop in () if merges else short:
        sch.unroll(loop)
    vectorize(sch, along, lanes, cuts, runs_on=merges)


def _thread(
    sch: s_tir.Schedule,
    target: Target,
    outer: Sequence[LoopRV],
    inner: Sequence[LoopRV],
    *,
    divisible: bool = True,
) -> None:
    """Threads the outer loops, or if they run once and it is `divisible`, the first inner one."""
    if _work(sch, outer) > 1:
        parallelize(sch, [*outer, *inner], len(outer), target)
    elif divisible and worth_threads(_work(sch, inner), target):
        sch.parallel(inner[0])
