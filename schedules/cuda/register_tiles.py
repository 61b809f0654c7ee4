"""A GEMM's main loop on the ordinary cores: tiles in shared memory, and accumulators in registers.

The left tile is [row, k], and the right one [k, column]. Adjacent threads hold adjacent columns of
the same row. So they read one address of the left tile and adjacent words of the right one, which
is free of bank conflicts, and they store adjacent results.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.ops.rounding import f32, product
from qcompile.ops.serial import held, store, when
from qcompile.schedules.cuda.intrinsics import WORDS
from qcompile.schedules.cuda.statements import (
    BlockThreads,
    Words,
    barrier,
    copy_words,
    expression,
    filled,
    registers,
    shared,
    store_piece,
    unrolled,
    unrolled_grid,
    when_needed,
)

# Takes a piece's line and first position in a tile, and works out what all K blocks have in common.
# It gives a function that loads that piece of a K block.
PieceReader = Callable[[ir.Expr, ir.Expr], Callable[[ir.Expr], Words]]


class StagedTile:
    """A K block's tile of an operand, on its way through registers to shared memory.

    Adjacent threads fetch adjacent pieces of a line. A `transposed` tile is stored as [position,
    line], with an odd stride that spreads a warp over all banks if the lines have 32 words.
    """

    def __init__(
        self,
        threads: BlockThreads,
        dtype: str,
        shape: tuple[int, int],
        reader: PieceReader,
        *,
        transposed: bool = False,
        convert: Callable[[Words], Words] = lambda words: words,
    ) -> None:
        lines, width = shape
        self.words = shared(dtype, *((width, lines + 1) if transposed else shape))
        self._threads, self._transposed, self._convert = threads, transposed, convert
        self._per_line, self._pieces = width // WORDS, lines * width // WORDS
        self._turns = range(math.ceil(self._pieces / threads.count))
        self._loads = [reader(*self._place(turn)) for turn in self._turns]
        self._fetched: list[list[ir.Var]] = []

    def _place(self, turn: int) -> tuple[ir.Expr, ir.Expr]:
        """Threads that are left over repeat a piece, which they do not store."""
        piece = (turn * self._threads.count + self._threads.index) % self._pieces
        return piece // self._per_line, piece % self._per_line * WORDS

    def fetch_first(self, k_block: ir.Expr) -> None:
        self._fetched = [[filled(word, 1) for word in load(k_block)] for load in self._loads]

    def fetch(self, k_block: ir.Expr) -> None:
        for cells, load in zip(self._fetched, self._loads, strict=True):
            for cell, word in zip(cells, load(k_block), strict=True):
                store(cell, 0, word)

    def stage(self) -> None:
        for turn, cells in enumerate(self._fetched):
            (line, first), left = self._place(turn), self._pieces - turn * self._threads.count
            values = self._convert([cell[0] for cell in cells])
            with when_needed(left < self._threads.count, self._threads.index < left):
                if self._transposed:
                    for n, value in enumerate(values):
                        store(self.words, first + n, line, value)
                else:
                    store_piece(self.words, line, first, values=values)


@contextmanager
def k_blocks(count: Any, *tiles: StagedTile) -> Iterator[ir.Expr]:
    """A loop whose body finds a K block's tiles in shared memory, while the next are fetched."""
    end = expression(count)
    for tile in tiles:
        tile.fetch_first(tirx.const(0, "int32"))
    with T.serial(0, end) as k_block:
        barrier()
        for tile in tiles:
            tile.stage()
        barrier()
        with when(k_block + 1 < end):
            for tile in tiles:
                tile.fetch(k_block + 1)
        yield k_block


class ThreadTile:
    """One thread's share of a block's float results: rows and columns that are evenly spread."""

    def __init__(self, threads: BlockThreads, across: int, rows: int, columns: int) -> None:
        self.shape = rows, columns
        self.totals = filled(f32(0), rows, columns)
        self._thread, self._down, self._across = threads.index, threads.count // across, across

    def row(self, i: ir.Expr | int) -> ir.Expr:
        return i * self._down + self._thread // self._across

    def column(self, j: ir.Expr | int) -> ir.Expr:
        return j * self._across + self._thread % self._across

    def left_words(self, left: ir.Var, first: ir.Expr, count: int) -> ir.Var:
        """`count` words of each of its rows, in registers."""
        words, width = registers(str(left.dtype), self.shape[0], count), min(count, WORDS)
        with unrolled_grid(self.shape[0], count // width) as (i, n):
            copy_words(width, words[i, n * width], left[self.row(i), first + n * width])
        return words

    def add_products(
        self,
        left: ir.Var,
        right: ir.Var,
        first: ir.Expr | int = 0,
        counts: Callable[[ir.Expr], ir.Expr] | None = None,
    ) -> None:
        """Adds in order the products of all of `right`, and `left` from the position `first` on.

        `counts` says of an element of `left` whether its products are added.
        """
        rows, columns = self.shape
        with unrolled(int(right.shape[0]) // WORDS) as piece:
            x = self.left_words(left, first + piece * WORDS, WORDS)
            with unrolled_grid(WORDS, columns) as (k, j):
                w = held(right[piece * WORDS + k, self.column(j)])
                with unrolled(rows) as i:
                    total = self.totals[i, j] + product(x[i, k], w)
                    if counts:
                        total = tirx.Select(counts(x[i, k]), total, self.totals[i, j])
                    store(self.totals, i, j, total)

    @contextmanager
    def results(
        self, corner: Sequence[ir.Expr], ends: Sequence[Any]
    ) -> Iterator[tuple[ir.Expr, ir.Expr, ir.Expr]]:
        """The row, column and total of each result before `ends`, for a block at `corner`."""
        with unrolled_grid(*self.shape) as (i, j):
            row, column = corner[0] + self.row(i), corner[1] + self.column(j)
            with when(row < expression(ends[0]), column < expression(ends[1])):
                yield row, column, self.totals[i, j]
