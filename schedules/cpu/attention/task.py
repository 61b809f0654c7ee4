"""The loops of attention.

A row is one query of one head. A task takes a block of rows that share a head of keys and values,
and goes twice through the pages of keys that they see: first for the scores and each row's
greatest, then for the weights and their products with the values. So a thread holds the scores of
one block only, and a page stays in the L1 cache while all rows use it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph.dims import ceil_div, greatest
from qcompile.ops.attention import (
    LOWEST,
    PAGE,
    PARTS,
    AttentionProblem,
    index_in,
    weight,
)
from qcompile.ops.rounding import f32, fenced
from qcompile.ops.serial import Position, held, scratch, store, when
from qcompile.schedules.cpu.attention.micro_kernel import (
    TILE_ROWS,
    FloatMicroKernel,
    Matrix,
    floats,
    in_vectors,
    load,
    multiply_add,
)
from qcompile.schedules.cpu.attention.pages import KeyValuePages, over_channels
from qcompile.schedules.tir.loops import hidden_count
from qcompile.targets import Target

BLOCK_ROWS = 4 * TILE_ROWS


def _broadcast_read(buffer: ir.Var, *index: Position) -> ir.Expr:
    aligned = index[len(index) - len(buffer.shape) :]
    pairs = zip(aligned, buffer.shape, strict=True)
    return buffer[tuple(0 if _is_one(extent) else i for i, extent in pairs)]


def _is_one(extent: ir.Expr) -> bool:
    return isinstance(extent, tirx.IntImm) and extent.value == 1


def _varies_by_query(limits: ir.Var) -> bool:
    return len(limits.shape) > 0 and not _is_one(limits.shape[-1])


class AttentionTask:
    """Writes the statements of one task."""

    def __init__(
        self,
        problem: AttentionProblem,
        target: Target,
        operands: Sequence[ir.Var],
        stored: KeyValuePages,
        number: ir.Expr,
    ) -> None:
        self.problem, self.target, self.stored = problem, target, stored
        self.q, _, _, self.given_starts, self.given_ends, *self.bias = operands
        rows = problem.queries * problem.group
        blocks = ceil_div(rows, BLOCK_ROWS)
        pair, self.top = number // blocks, held(number % blocks * BLOCK_ROWS)
        self.batch, self.head = held(pair // problem.kv_heads), held(pair % problem.kv_heads)
        self.lanes = target.vector_bytes // 4
        self.columns = stored.columns
        self.most_rows = most = min(BLOCK_ROWS, greatest(rows))
        self.rows = held(tirx.min(rows - self.top, most))
        self.starts, self.ends = scratch(most, "int32"), scratch(most, "int32")
        self.span = scratch(2, "int32")  # the first key that any row sees, and the end of the last
        self.queries = floats(most, problem.key_channels)
        self.scores = floats(max(1, ceil_div(greatest(problem.keys), PAGE)), most, PAGE)
        self.peaks, self.totals = floats(most, PARTS), floats(most, PARTS)
        self.weighted = floats(most, self.columns)

    def _place_of(self, row: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """A row's head and query."""
        group = self.problem.group
        return self.head * group + (self.top + row) % group, (self.top + row) // group

    def start(self) -> None:
        problem = self.problem
        store(self.span, 0, tirx.const(2**30, "int32"))
        store(self.span, 1, tirx.const(0, "int32"))
        with T.serial(0, self.rows) as row:
            head, query = map(held, self._place_of(row))
            end = _broadcast_read(self.given_ends, self.batch, query)
            store(self.ends, row, tirx.max(tirx.min(end, problem.keys), 0))
            start = _broadcast_read(self.given_starts, self.batch, query)
            store(self.starts, row, tirx.max(tirx.min(start, self.ends[row]), 0))
            store(self.span, 0, tirx.min(self.span[0], self.starts[row]))
            store(self.span, 1, tirx.max(self.span[1], self.ends[row]))
            for d in over_channels(problem.key_channels, self.lanes):
                value = self.q[index_in(problem.layouts[0], self.batch, head, query, d)]
                store(self.queries, row, d, value)
            with T.vectorized(0, PARTS) as part:
                store(self.peaks, row, part, f32(LOWEST))
                store(self.totals, row, part, f32(0))
            with in_vectors(self.columns, self.lanes) as d:
                store(self.weighted, row, d, f32(0))

    @contextmanager
    def pages(self) -> Iterator[ir.Expr]:
        with T.serial(self.span[0] // PAGE, (self.span[1] + PAGE - 1) // PAGE) as page:
            yield page

    def _tiles(self) -> Iterator[tuple[ir.Expr, int]]:
        """Loops over the rows in register tiles, and gives each tile's first row and height."""
        small = math.gcd(self.problem.group, TILE_ROWS)  # it divides the rows of any block
        whole = self.rows // TILE_ROWS
        if self.most_rows >= TILE_ROWS:
            with T.serial(0, whole) as tile:
                yield tile * TILE_ROWS, TILE_ROWS
        if self.problem.queries * self.problem.group % TILE_ROWS != 0:
            with T.serial(0, self.rows % TILE_ROWS // small) as tile:
                yield whole * TILE_ROWS + tile * small, small

    def _within(self, page: ir.Expr, key: ir.Expr) -> ir.Expr:
        """A key's position in the page, or the nearer end of the page."""
        return held(tirx.max(tirx.min(key - page * PAGE, PAGE), 0))

    def multiply_keys(self, page: ir.Expr) -> None:
        channels = self.problem.key_channels
        kernel = FloatMicroKernel(
            self.target,
            lambda row, d: (self.queries, row, d),
            self.stored.keys(self.batch, self.head, page, self.span[1]),
            lambda row, j: (self.scores, page, row, j),
            PAGE,
            accumulates=False,
            streams=self.stored.is_in_place(values=False),
        )
        for top, height in self._tiles():
            start = reduce(tirx.min, [self.starts[top + n] for n in range(height)])
            end = reduce(tirx.max, [self.ends[top + n] for n in range(height)])
            with when(self._within(page, start) < self._within(page, end)):
                kernel.run(top, height, 0, channels)

    @contextmanager
    def _rows_that_see(self, page: ir.Expr) -> Iterator[tuple[ir.Expr, ir.Expr, ir.Expr]]:
        """Loops over the rows that see some of the page, and gives that range too."""
        with T.serial(0, self.rows) as row:
            start, end = (self._within(page, x[row]) for x in (self.starts, self.ends))
            with when(start < end):
                yield row, start, end

    def finish_scores(self, page: ir.Expr) -> None:
        """Turns dot products into scores, and keeps the greatest in each lane."""
        with self._rows_that_see(page) as (row, start, end), T.If(end - start == PAGE):

            def score(bias: Callable[[ir.Expr], ir.Expr] | None, j: ir.Expr) -> ir.Expr:
                return self.problem.score(self.scores[page, row, j], bias(j) if bias else None)

            with T.Then():
                self._set_scores(page, row, partial(score, self._bias(page, row)))
            with T.Else():
                bias = self._staged_bias(page, row, end)

                def masked(j: ir.Expr) -> ir.Expr:
                    seen = tirx.all(j >= start, j < end)
                    return tirx.Select(seen, score(bias, j), f32(-math.inf))

                self._set_scores(page, row, masked)

    def _set_scores(self, page: ir.Expr, row: ir.Expr, score: Callable[[ir.Expr], ir.Expr]) -> None:
        """Stores a row's scores of the page, and raises its peaks to them."""
        peaks = scratch(PARTS, "float32")
        with T.vectorized(0, PARTS) as part:
            store(peaks, part, self.peaks[row, part])
        with T.serial(0, PAGE // PARTS) as n, T.vectorized(0, PARTS) as part:
            j = n * PARTS + part
            store(self.scores, page, row, j, score(j))
            store(peaks, part, self._greater(self.scores[page, row, j], peaks[part]))
        with T.vectorized(0, PARTS) as part:
            store(self.peaks, row, part, fenced(peaks[part]))

    def _greater(self, score: ir.Expr, peak: ir.Expr) -> ir.Expr:
        """The maximum in one instruction. It skips a NaN score, and either zero will do."""
        if self.target.architecture == "aarch64":
            return tirx.call_llvm_pure_intrin("float32", "llvm.maxnum", score, peak)
        return tirx.Max(score, peak)

    def save_scores(self, page: ir.Expr, into: Matrix) -> None:
        with self._rows_that_see(page) as (row, _, _), in_vectors(PAGE, PARTS) as j:
            store(*into(row, j), self.scores[page, row, j])

    def load_scores(self, page: ir.Expr, saved: Matrix) -> None:
        """Takes the finished scores that another task has saved."""
        with self._rows_that_see(page) as (row, _, _):
            self._set_scores(page, row, lambda j: load(*saved(row, j)))

    def _bias(self, page: ir.Expr, row: ir.Expr) -> Callable[[ir.Expr], ir.Expr] | None:
        """A row's bias, by the position in the page."""
        if not self.bias:
            return None
        head, query = self._place_of(row)
        return lambda j: _broadcast_read(self.bias[0], self.batch, head, query, page * PAGE + j)

    def _staged_bias(
        self, page: ir.Expr, row: ir.Expr, end: ir.Expr
    ) -> Callable[[ir.Expr], ir.Expr] | None:
        """The bias up to `end`, in a buffer that can be read beyond the last key."""
        if (bias := self._bias(page, row)) is None:
            return None
        staged = floats(PAGE)
        with T.If(page * PAGE + PAGE <= self.problem.keys):
            with T.Then(), in_vectors(PAGE, PARTS) as j:
                store(staged, j, bias(j))
            with T.Else():
                with in_vectors(PAGE, PARTS) as j:
                    store(staged, j, f32(0))
                with T.serial(0, end) as j:
                    store(staged, j, bias(j))
        return staged.__getitem__

    def _across_parts(self, parts: ir.Var, row: ir.Expr, combine: type) -> ir.Expr:
        """Combines a row's parts by halving."""
        size, current = PARTS, lambda part: parts[row, part]
        while size := size // 2:
            half = scratch(size, "float32")
            with T.vectorized(0, size) as part:
                store(half, part, combine(current(part), current(part + size)))
            current = half.__getitem__
        return current(0)

    def apply_scores(self, result: ir.Var) -> None:
        """The rest of the task, once all scores are finished."""
        with T.serial(0, self.rows) as row:
            store(self.peaks, row, 0, self._across_parts(self.peaks, row, tirx.Max))
        with self.pages() as page:
            self._weigh(page)
            self._multiply_values(page)
        self._finish(result)

    def _weigh(self, page: ir.Expr) -> None:
        """Turns the page's scores into weights, and adds those to the totals."""
        with self._rows_that_see(page) as (row, _, _):
            peak, totals = held(self.peaks[row, 0]), scratch(PARTS, "float32")
            with T.vectorized(0, PARTS) as part:
                store(totals, part, self.totals[row, part])
            with T.serial(0, hidden_count(PAGE // PARTS)) as n, T.vectorized(0, PARTS) as part:
                j = n * PARTS + part
                value = weight(self.scores[page, row, j], peak, multiply_add)
                store(self.scores, page, row, j, value)
                store(totals, part, totals[part] + self.scores[page, row, j])
            with T.vectorized(0, PARTS) as part:
                store(self.totals, row, part, totals[part])

    def _multiply_values(self, page: ir.Expr) -> None:
        """A tile takes the keys that all of its rows see, and each row then takes its others.

        A weight of zero would not do for a hidden key, whose value may be infinite or NaN.
        """
        kernel = FloatMicroKernel(
            self.target,
            lambda row, j: (self.scores, page, row, j),
            self.stored.values(self.batch, self.head, page, self.span[1]),
            lambda row, d: (self.weighted, row, d),
            self.columns,
            accumulates=True,
            streams=self.stored.is_in_place(values=True),
        )

        def run(top: ir.Expr, height: int, start: ir.Expr, end: ir.Expr) -> None:
            start, end = self._within(page, start), self._within(page, end)
            with when(start < end):
                kernel.run(top, height, start, end)

        ragged = any(map(_varies_by_query, (self.given_starts, self.given_ends)))
        for top, height in self._tiles():
            start = held(reduce(tirx.max, [self.starts[top + n] for n in range(height)]))
            end = reduce(tirx.min, [self.ends[top + n] for n in range(height)])
            end = held(tirx.max(start, end))
            several_queries = self.problem.group % height != 0
            if several_queries and _varies_by_query(self.given_starts):
                with T.serial(top, top + height) as row:
                    run(row, 1, self.starts[row], tirx.min(self.ends[row], start))
            run(top, height, start, end)
            if several_queries and ragged:
                with T.serial(top, top + height) as row:
                    run(row, 1, end, self.ends[row])

    def _finish(self, result: ir.Var) -> None:
        with T.serial(0, self.rows) as row:
            head, query = map(held, self._place_of(row))
            total = held(self._across_parts(self.totals, row, tirx.Add))
            for d in over_channels(self.problem.value_channels, self.lanes):
                index = index_in(self.problem.layouts[3], self.batch, head, query, d)
                store(result, *index, self.problem.result(self.weighted[row, d], total))
