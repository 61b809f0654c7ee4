"""Attention for several queries. A block takes some rows through the pages of keys that they see.

The op takes each weight against the row's greatest score, so nothing may be rescaled on the way.
A block therefore sweeps the pages twice, and holds one page of weights at a time:

    first sweep:   multiply queries by keys, and keep each row's greatest score
    second sweep:  multiply them again, put the weights in shared memory, and multiply by values

A row has `PARTS` threads, so each thread's keys are exactly one part of the sum of the weights.
"""

from collections.abc import Callable
from functools import partial, reduce

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Extent
from qcompile.graph.dims import ceil_div
from qcompile.ops.attention import LOWEST, PAGE, PARTS, by_halving
from qcompile.ops.rounding import f32
from qcompile.ops.serial import held, store, when
from qcompile.schedules.cuda.attention.operands import AttentionOperands, QueryIndex, weight_of
from qcompile.schedules.cuda.collectives import across_block
from qcompile.schedules.cuda.register_tiles import StagedTile, ThreadTile, k_blocks
from qcompile.schedules.cuda.statements import (
    BlockThreads,
    Words,
    barrier,
    expression,
    filled,
    grid,
    shared,
    unrolled,
)
from qcompile.schedules.cuda.threads import WARP
from qcompile.schedules.tir.loops import round_up, unravel

_DEPTH = WARP  # channels of queries and keys that are staged at a time
_MOST_CHANNELS = 128  # of the values, for one block
_STAGED_VALUES = 2048
# In place of the weight of a key that a row does not see, whose value may be NaN.
_UNSEEN = -1.0


def write_prompt(operands: AttentionOperands, rows: int, thread_rows: int, runs: Extent) -> None:
    problem = operands.problem
    channels = min(round_up(problem.value_channels, PARTS), _MOST_CHANNELS)
    parts, bands = ceil_div(problem.value_channels, channels), problem.queries * problem.group
    counts = ceil_div(bands, rows), problem.batch, problem.kv_heads, parts
    blocks = runs * counts[0] * problem.batch * problem.kv_heads * parts
    with grid(blocks, rows // thread_rows * PARTS) as (block, threads):
        band, batch, head, part = map(held, unravel(block, counts))
        # Under a causal mask the last rows take longest, so they start first.
        corner = (expression(counts[0] - 1) - band) * rows, part * channels
        _PromptBlock(operands, threads, (batch, head), corner, (thread_rows, channels)).write()


class _PromptBlock:
    """A row is one head of one query. Rows past the end repeat the last."""

    def __init__(
        self,
        operands: AttentionOperands,
        threads: BlockThreads,
        kv_head: tuple[ir.Expr, ir.Expr],
        corner: tuple[ir.Expr, ir.Expr],
        size: tuple[int, int],
    ) -> None:
        self._operands, self._problem, self._threads = operands, operands.problem, threads
        self._kv_head, self._corner, (thread_rows, self._channels) = kv_head, corner, size
        self._rows = threads.count // PARTS * thread_rows
        self._weighted = ThreadTile(threads, PARTS, thread_rows, self._channels // PARTS)
        self._lines = [self._weighted.row(i) for i in range(thread_rows)]
        self._spans = [operands.span(self._query(line)) for line in self._lines]
        self._peaks, self._parts = (filled(f32(start), thread_rows) for start in (LOWEST, 0))
        # The padding puts the two rows of a warp in different banks.
        self._weights = shared("float32", self._rows, PAGE + PARTS)

    def _query(self, line: ir.Expr) -> QueryIndex:
        (batch, head), group = self._kv_head, self._problem.group
        row = tirx.min(self._corner[0] + line, expression(self._problem.queries * group - 1))
        return QueryIndex(
            batch, head * group + tirx.truncmod(row, group), tirx.truncdiv(row, group)
        )

    def _key(self, page: ir.Expr, position: ir.Expr) -> ir.Expr:
        """Keys past the end repeat the last. No row sees them."""
        return tirx.min(page * PAGE + position, expression(self._problem.keys - 1))

    def write(self) -> None:
        firsts, ends = zip(*self._spans, strict=True)
        first = across_block(self._threads, reduce(tirx.Min, firsts), tirx.Min)
        end = across_block(self._threads, reduce(tirx.Max, ends), tirx.Max)
        with T.serial(0, 2) as sweep:
            with T.serial(first // PAGE, (end + PAGE - 1) // PAGE) as page:
                self._take_scores(page, self._dots(page), sweep)
                with when(sweep == 1):
                    self._add_values(page)
            with when(sweep == 0):
                for i, peaks in enumerate(self._of_rows(self._peaks)):
                    store(self._peaks, i, reduce(tirx.Max, peaks))
        self._finish([held(by_halving(parts)) for parts in self._of_rows(self._parts)])

    def _dots(self, page: ir.Expr) -> ThreadTile:
        operands, threads = self._operands, self._threads

        def queries(line: ir.Expr, first: ir.Expr) -> Callable[[ir.Expr], Words]:
            return lambda at: operands.query_piece(self._query(line), at * _DEPTH + first)

        def keys(line: ir.Expr, first: ir.Expr) -> Callable[[ir.Expr], Words]:
            if operands.is_paged:
                return lambda at: operands.page_piece(*kv_head, page, at * _DEPTH + line, first)
            return lambda at: operands.key_piece(
                *kv_head, self._key(page, line), at * _DEPTH + first
            )

        kv_head, shape = self._kv_head, (_DEPTH, PAGE) if operands.is_paged else (PAGE, _DEPTH)
        q = StagedTile(threads, "float32", (self._rows, _DEPTH), queries)
        k = StagedTile(threads, "float32", shape, keys, transposed=not operands.is_paged)
        dots = ThreadTile(threads, PARTS, len(self._lines), PAGE // PARTS)
        with k_blocks(ceil_div(self._problem.key_channels, _DEPTH), q, k):
            dots.add_products(q.words, k.words)
        return dots

    def _take_scores(self, page: ir.Expr, dots: ThreadTile, sweep: ir.Expr) -> None:
        for i, (line, (first, end)) in enumerate(zip(self._lines, self._spans, strict=True)):
            with unrolled(dots.shape[1]) as j:
                key, weight = page * PAGE + dots.column(j), filled(f32(_UNSEEN), 1)
                with when(key >= first, key < end):
                    score = held(self._operands.score(self._query(line), key, dots.totals[i, j]))
                    with when(sweep == 0):
                        # This order of the operands skips a score that is NaN.
                        store(self._peaks, i, tirx.Max(score, self._peaks[i]))
                    with when(sweep == 1):
                        store(weight, 0, weight_of(score, self._peaks[i]))
                        store(self._parts, i, self._parts[i] + weight[0])
                store(self._weights, line, dots.column(j), weight[0])

    def _add_values(self, page: ir.Expr) -> None:
        depth = WARP if WARP * self._channels <= _STAGED_VALUES else WARP // 2

        def values(line: ir.Expr, first: ir.Expr) -> Callable[[ir.Expr], Words]:
            piece = partial(self._operands.value_piece, *self._kv_head)
            return lambda at: piece(self._key(page, at * depth + line), self._corner[1] + first)

        v = StagedTile(self._threads, "float32", (depth, self._channels), values)
        with k_blocks(PAGE // depth, v) as at:
            self._weighted.add_products(
                self._weights, v.words, at * depth, lambda weight: tirx.Not(weight < f32(0))
            )

    def _of_rows(self, values: ir.Var) -> list[list[ir.Expr]]:
        """For each of a thread's rows, the values that all threads of that row hold."""
        barrier()
        for i, line in enumerate(self._lines):
            store(self._weights, line, self._weighted.column(0), values[i])
        barrier()
        return [[self._weights[line, n] for n in range(PARTS)] for line in self._lines]

    def _finish(self, totals: list[ir.Expr]) -> None:
        problem, tile = self._problem, self._weighted
        for i, (line, total) in enumerate(zip(self._lines, totals, strict=True)):
            with unrolled(tile.shape[1]) as j:
                row, channel = self._corner[0] + line, self._corner[1] + tile.column(j)
                with when(row < problem.queries * problem.group, channel < problem.value_channels):
                    self._operands.store(self._query(line), channel, tile.totals[i, j], total)
