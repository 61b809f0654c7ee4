"""Non-maximum suppression, with a block for each class of each image.

Nothing is sorted. Each thread has its own candidates. In a round, the block keeps the best of all
of them, and each thread drops those of its own that overlap that one.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, te, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Extent, dims, shape_of
from qcompile.ops.detection import overlap_exceeds
from qcompile.ops.ranking import merit
from qcompile.ops.rounding import f32, is_nan
from qcompile.ops.serial import Variable, held, store, when
from qcompile.schedules.cuda.collectives import across_block
from qcompile.schedules.cuda.epilogue import Epilogue
from qcompile.schedules.cuda.ranking.compaction import joined_parts, put
from qcompile.schedules.cuda.ranking.sorting import RowSort, write_sort
from qcompile.schedules.cuda.statements import expression, grid, workspace
from qcompile.schedules.cuda.threads import WARP
from qcompile.schedules.tir.loops import round_up

_MOST_THREADS = 256
_LAST_BOX = 2**31 - 1


@dataclass(frozen=True)
class _Candidates:
    """The boxes of several lists. The functions take a list and a box."""

    lists: Extent
    boxes: Extent
    score: Callable[[ir.Expr, ir.Expr], ir.Expr]
    passes: Callable[[ir.Expr, ir.Expr], ir.Expr]
    corner: Callable[[ir.Expr, ir.Expr, int], ir.Expr]  # also takes a side


def _write_lists(
    candidates: _Candidates, most: Extent, room: ir.Expr, most_overlap: ir.Expr
) -> tuple[ir.Var, ir.Var]:
    """The boxes that each list keeps, best first, and their count: at most `most` and `room`."""
    lists, boxes, none = candidates.lists, candidates.boxes, tirx.min_value("int64")
    count = min(_MOST_THREADS, round_up(max(dims.greatest(boxes), 1), WARP))
    kept, counts = workspace("int32", lists, most), workspace("int32", lists)
    # A candidate is one int64: its score, and then its box.
    waiting = workspace("int64", lists, dims.ceil_div(boxes, count), count)
    with grid(lists, count) as (own, threads):
        left, best, found, going = Variable(0), Variable(none), Variable(0), Variable(1)

        def wait(candidate: ir.Expr) -> None:
            store(waiting, own, left.value, threads.index, candidate)
            left.set(left.value + 1)
            best.set(tirx.max(best.value, candidate))

        def corners(candidate: ir.Expr) -> list[ir.Expr]:
            box = _LAST_BOX - candidate.astype("int32")
            return [held(candidates.corner(own, box, side)) for side in range(4)]

        with threads.share(boxes) as box, when(candidates.passes(own, box)):
            key = merit(held(candidates.score(own, box))).astype("int64")
            wait(held(key << 32 | (_LAST_BOX - box).astype("int64")))
        limit = held(tirx.min(room, expression(most)))
        with T.While(tirx.all(going.value > 0, found.value < limit)):
            top = across_block(threads, best.value, tirx.Max)
            going.set((top != none).astype("int32"))
            with when(going.value > 0):
                with when(threads.index == 0):
                    store(kept, own, found.value, _LAST_BOX - top.astype("int32"))
                found.set(found.value + 1)
                winner, before = corners(top), held(left.value)
                left.set(0)
                best.set(none)
                with T.serial(0, before) as n:
                    candidate = held(waiting[own, n, threads.index])
                    dropped = overlap_exceeds(winner, corners(candidate), most_overlap)
                    with when(candidate != top, tirx.Not(dropped)):
                        wait(candidate)
        with when(threads.index == 0):
            store(counts, own, found.value)
    return kept, counts


def write_suppress_each(epilogue: Epilogue) -> None:
    group, read = epilogue.group, epilogue.operand
    images, classes, boxes = shape_of(group.operands[0])
    most, lowest = dims.minimum(boxes, group.attributes["most"]), read(4)

    def score(own: ir.Expr, box: ir.Expr) -> ir.Expr:
        return read(0, own // classes, own % classes, box)

    candidates = _Candidates(
        images * classes,
        boxes,
        score,
        lambda own, box: tirx.any(score(own, box) > lowest, is_nan(lowest)),
        lambda own, box, side: read(1, own // classes, box, side),
    )
    kept, counts = _write_lists(candidates, most, read(2), read(3))
    with (
        joined_parts(epilogue, counts, candidates.lists, most) as (own, threads, start),
        threads.share(counts[own]) as n,
    ):
        put(epilogue, start + n, own * boxes + kept[own, n])


def write_suppress(epilogue: Epilogue) -> None:
    """Classes do not affect each other, so the best detections are the best of their lists."""
    group, read, attributes = epilogue.group, epilogue.operand, epilogue.group.attributes
    (boxes, classes), count = shape_of(group.operands[0]), group.shape[1]
    room, lowest = int(attributes["per_class"]), f32(attributes["lowest_score"])
    most = max(min(room, count, boxes), 1)
    candidates = _Candidates(
        classes,
        boxes,
        lambda label, box: read(0, box, label),
        # Adjacent boxes have adjacent peaks, which spare most reads of the scattered scores.
        lambda label, box: tirx.all(read(1, box) >= lowest, read(0, box, label) >= lowest),
        lambda _, box, side: read(2, side, box),
    )
    kept, counts = _write_lists(candidates, most, expression(room), f32(attributes["most_overlap"]))

    def detection(position: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The box and the class at a position in the lists, or -1s."""
        label, n = position // most, position % most
        exists = held(n < te.if_then_else(label < classes, counts[label], 0))
        return held(te.if_then_else(exists, kept[label, n], -1)), tirx.Select(exists, label, -1)

    def key(_: ir.Expr, position: ir.Expr) -> ir.Expr:
        box, label = detection(position)
        return te.if_then_else(box >= 0, merit(read(0, box, label)), tirx.min_value("int32"))

    def placed(_: ir.Expr, rank: ir.Expr, position: ir.Expr) -> None:
        for row, value in enumerate(detection(position)):
            epilogue.store(expression(row), rank, value)

    write_sort(RowSort(1, max(classes * most, count), count, "int32"), key, placed)
