"""Top-k as a stable merge sort that keeps only the best of each run.

Every element finds its own place, so no thread waits for another. In the first launch it counts
the better elements of its run. In each later one, several runs become one, and it counts the
better elements of the others by binary search.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, te, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Extent, dims, dtype_of, shape_of
from qcompile.ops.ranking import merit
from qcompile.ops.serial import Variable, held, store, when
from qcompile.schedules.cuda.epilogue import Epilogue
from qcompile.schedules.cuda.statements import (
    barrier,
    expression,
    filled,
    grid,
    shared,
    thread_each,
    unrolled,
    workspace,
)
from qcompile.schedules.cuda.threads import WARP
from qcompile.schedules.tir.loops import round_up, unravel

_FIRST_RUN = 128
_FAN_IN = 8

KeyAt = Callable[[ir.Expr, ir.Expr], ir.Expr]  # takes a row and a position
Placed = Callable[[ir.Expr, ir.Expr, ir.Expr], None]  # takes a row, a rank and a position


def write_top_positions(epilogue: Epilogue) -> None:
    group = epilogue.group
    (rows, width), largest = shape_of(group.operands[0]), group.attributes["largest"]

    def key(*index: ir.Expr) -> ir.Expr:
        return merit(held(epilogue.operand(0, *index)), largest)

    dtype = dtype_of(group.operands[0]).replace("float", "int")
    write_sort(RowSort(rows, width, group.shape[1], dtype), key, epilogue.store)


@dataclass(frozen=True)
class RowSort:
    rows: Extent
    width: Extent
    count: Extent  # the best elements that are wanted of each row
    dtype: str  # of the keys: integers that are larger for better elements


class _SortedRuns:
    """The best keys of each `span` elements of a row, in order, and their positions."""

    def __init__(self, sort: RowSort, span: int, placed: Placed) -> None:
        self.span, self._sort, self._placed = span, sort, placed
        self.shape = sort.rows, dims.ceil_div(sort.width, span), dims.minimum(span, sort.count)
        self.is_last = span >= dims.greatest(sort.width)
        if not self.is_last:
            self.keys = workspace(sort.dtype, *self.shape)
            self.positions = workspace("int32", *self.shape)

    def length(self, run: ir.Expr) -> ir.Expr:
        """It is negative past the last run."""
        return tirx.min(expression(self._sort.width) - run * self.span, expression(self.shape[2]))

    def put(self, row: ir.Expr, run: ir.Expr, rank: ir.Expr, key: ir.Expr, at: ir.Expr) -> None:
        with when(rank < self._sort.count):
            if self.is_last:
                self._placed(row, rank, at)
            else:
                store(self.keys, row, run, rank, key)
                store(self.positions, row, run, rank, at)


def write_sort(sort: RowSort, key_at: KeyAt, placed: Placed) -> None:
    """Calls `placed` for each of the best elements. Of equal keys, the earlier is the better."""
    span = min(_FIRST_RUN, round_up(max(dims.greatest(sort.width), 1), WARP))
    runs = _SortedRuns(sort, span, placed)
    _sort_runs(sort, key_at, runs)
    while not runs.is_last:
        fan_in = min(_FAN_IN, dims.greatest(runs.shape[1]))
        merged = _SortedRuns(sort, runs.span * fan_in, placed)
        _merge(runs, fan_in, merged)
        runs = merged


def _goes_first(other: ir.Expr, key: ir.Expr, is_earlier: ir.Expr) -> ir.Expr:
    return tirx.any(other > key, tirx.all(other == key, is_earlier))


def _sort_runs(sort: RowSort, key_at: KeyAt, runs: _SortedRuns) -> None:
    with grid(sort.rows * runs.shape[1], runs.span) as (block, threads):
        (row, run), keys = unravel(block, runs.shape[:2]), shared(sort.dtype, runs.span)
        position = run * runs.span + threads.index
        # The keys past the end are the lowest and the latest, so they go before no other.
        key = Variable(tirx.min_value(sort.dtype))
        with when(position < sort.width):
            key.set(key_at(row, position))
        store(keys, threads.index, key.value)
        barrier()
        with when(position < sort.width):
            rank = Variable(0)
            with T.serial(0, runs.span) as other:
                first = _goes_first(keys[other], key.value, other < threads.index)
                rank.set(rank.value + first.astype("int32"))
            runs.put(row, run, rank.value, key.value, position)


def _merge(runs: _SortedRuns, fan_in: int, merged: _SortedRuns) -> None:
    """A thread's searches advance together, so that their loads overlap."""
    steps = dims.greatest(runs.shape[2]).bit_length()
    with thread_each(*runs.shape) as (row, run, own), when(own < runs.length(run)):
        key, better = held(runs.keys[row, run, own]), filled(tirx.const(0, "int32"), fan_in)
        with T.serial(0, steps) as step, unrolled(fan_in) as n:
            other, probe = run // fan_in * fan_in + n, better[n] + (1 << (steps - 1 - step))
            exists = held(tirx.all(other != run, probe <= runs.length(other)))
            found = held(te.if_then_else(exists, runs.keys[row, other, probe - 1], key))
            is_better = tirx.all(exists, _goes_first(found, key, other < run))
            store(better, n, tirx.Select(is_better, probe, better[n]))
        rank = held(sum((better[n] for n in range(fan_in)), own))
        merged.put(row, run // fan_in, rank, key, runs.positions[row, run, own])
