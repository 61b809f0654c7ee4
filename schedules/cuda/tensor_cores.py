"""The template for integer convolutions and matrix products on tensor cores: an implicit GEMM.

each block takes a tile of rows and columns, and for each step of `depth` terms:
    its threads move the pieces that they fetched from registers to shared memory
    they start to fetch the next step's
    each warp multiplies its part of the tile, over its slice of the terms
the sums go through shared memory, from which adjacent threads finish adjacent channels
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import ir, relax, te
from tvm.script.ir_builder import tirx as T

from qcompile.ops.serial import store, when
from qcompile.schedules.cuda import dp4a
from qcompile.schedules.cuda.intrinsics import PIECE, WORDS
from qcompile.schedules.cuda.matrices import (
    Matrices,
    Weights,
    matrices_of,
    tiles,
)
from qcompile.schedules.cuda.threads import (
    WARP,
    Finish,
    barrier,
    below,
    do,
    launch,
    registers,
    shared_words,
    unrolled,
)
from qcompile.schedules.cuda.tiling import TILE, Tiling, default_tiling
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.loops import round_up, unravel
from qcompile.targets import Gpu

# With fewer rows or columns, most of every tile would be padding.
_FEWEST = TILE // 2


def lower(group: Group, program: Program) -> Lowered | Declined:
    matrices = matrices_of(group)
    if isinstance(matrices, Declined):
        return matrices
    sizes = matrices.sizes
    if min(sizes.rows, sizes.columns) < _FEWEST:
        return Declined(f"its {sizes.rows} x {sizes.columns} results fill too little of a tile")
    assert isinstance(program.target, Gpu)
    tiling = default_tiling(sizes, program.target)
    padded = round_up(sizes.columns, tiling.columns), round_up(sizes.terms, tiling.depth)
    weights = matrices.pack(group, program, *padded)
    row_sums = dp4a.row_sums(group, program, matrices)
    kernel = group.kernel(program, "tensor_cores")

    def write(block: ir.Expr, thread: ir.Expr, finish: Finish) -> None:
        product, down, across = unravel(block, tiling.grid(sizes))
        corner = product, down * tiling.rows, across * tiling.columns
        _Thread(kernel, matrices, weights, row_sums, tiling, thread, *corner).write(finish)

    return Lowered(launch(group, kernel, tiling.blocks(sizes), tiling.threads, write), "wmma")


@dataclass
class _Thread:
    kernel: Kernel
    matrices: Matrices
    weights: Weights
    row_sums: relax.Expr | None
    tiling: Tiling
    thread: ir.Expr
    product: ir.Expr
    first_row: ir.Expr
    first_column: ir.Expr

    def __post_init__(self) -> None:
        tiling = self.tiling
        self.steps = tiles(self.matrices.sizes.terms, tiling.depth)
        self.shared = shared_words(tiling.shared_words)
        self.x = registers(self._slots(tiling.rows), WORDS)
        self.w = registers(self._slots(tiling.columns), WORDS)
        self.sums = registers(*tiling.warp_tiles, TILE * TILE // WARP)
        warps = tiling.slices, tiling.warps_down, tiling.warps_across
        self.slice, self.warp_row, self.warp_column = unravel(self.thread // WARP, warps)

    def write(self, finish: Finish) -> None:
        self._fetch(0)
        with T.serial(0, self.steps) as step:
            self._stage()
            barrier()
            if self.steps > 1:
                with when(step + 1 < self.steps):
                    self._fetch(step + 1)
            self._multiply()
            barrier()
        self._store_sums()
        barrier()
        self._finish(finish)

    def _slots(self, lines: int) -> int:
        return tiles(lines * self.tiling.pieces, self.tiling.threads)

    @contextmanager
    def _own_pieces(self, lines: int) -> Iterator[tuple[ir.Expr, ir.Expr, ir.Expr]]:
        """For each of this thread's: its slot in registers, its row or column, its place there."""
        tiling, slots = self.tiling, self._slots(lines)
        with unrolled(slots) as (slot,):
            number = slot * tiling.threads + self.thread
            with below((number, lines * tiling.pieces, slots * tiling.threads)):
                yield slot, number // tiling.pieces, number % tiling.pieces

    def _staged(self, line: ir.Expr, piece: ir.Expr) -> ir.Expr:
        """In shared memory, the columns follow the rows."""
        return self.shared[piece * self.tiling.piece_stride + line * WORDS]

    def _fetch(self, step: ir.Expr | int) -> None:
        tiling, sizes = self.tiling, self.matrices.sizes
        with self._own_pieces(tiling.rows) as (slot, line, piece):
            row = te.min(self.first_row + line, sizes.rows - 1)
            at = self.product, row, step * tiling.depth + piece * PIECE
            padded = sizes.terms % tiling.depth > 0
            self.matrices.fetch(self.kernel, self.x, slot, *at, padded=padded)
        words, own = self.kernel.read(self.weights.words), self.matrices.weights_of(self.product)
        with self._own_pieces(tiling.columns) as (slot, line, piece):
            word = words(own, self.first_column + line, (step * tiling.pieces + piece) * WORDS)
            do("copy_16_bytes", self.w[slot, 0], word)

    def _stage(self) -> None:
        with self._own_pieces(self.tiling.rows) as (slot, line, piece):
            with unrolled(WORDS) as (w,):
                store(self.x, slot, w, self.matrices.signed(self.x[slot, w]))
            do("copy_16_bytes", self._staged(line, piece), self.x[slot, 0])
        with self._own_pieces(self.tiling.columns) as (slot, line, piece):
            do("copy_16_bytes", self._staged(self.tiling.rows + line, piece), self.w[slot, 0])

    def _corner(self, i: ir.Expr | int, j: ir.Expr | int) -> tuple[ir.Expr, ir.Expr]:
        """The row and column, in the block's tile, of one of this warp's 16 x 16 tiles."""
        down, across = self.tiling.warp_tiles
        return (self.warp_row * down + i) * TILE, (self.warp_column * across + j) * TILE

    def _multiply(self) -> None:
        tiling, (down, across) = self.tiling, self.tiling.warp_tiles
        with unrolled(tiling.pieces // tiling.slices) as (turn,):
            piece = turn * tiling.slices + self.slice
            left, right = registers(down, 2), registers(across, 2)
            with unrolled(down) as (i,):
                do("load_left_tile", left[i, 0], self._staged(self._corner(i, 0)[0], piece))
            with unrolled(across) as (j,):
                line = tiling.rows + self._corner(0, j)[1]
                do("load_right_tile", right[j, 0], self._staged(line, piece))
            with unrolled(down, across) as (i, j):
                do("multiply_tiles", self.sums[i, j, 0], left[i, 0], right[j, 0])

    def _sum_at(self, part: ir.Expr | int, row: ir.Expr, column: ir.Expr) -> ir.Expr:
        return self.shared[(part * self.tiling.rows + row) * self.tiling.sum_stride + column]

    def _store_sums(self) -> None:
        with unrolled(*self.tiling.warp_tiles) as (i, j):
            corner = self._sum_at(self.slice, *self._corner(i, j))
            do("store_tile", corner, self.sums[i, j, 0], self.tiling.sum_stride)

    def _finish(self, finish: Finish) -> None:
        tiling, matrices, sizes = self.tiling, self.matrices, self.matrices.sizes
        with T.serial(0, tiling.rows * tiling.columns // tiling.threads) as turn:
            i, j = unravel(turn * tiling.threads + self.thread, (tiling.rows, tiling.columns))
            row, column = self.first_row + i, self.first_column + j
            with below(
                (row, sizes.rows, round_up(sizes.rows, tiling.rows)),
                (column, sizes.columns, round_up(sizes.columns, tiling.columns)),
            ):
                dots = reduce(add, (self._sum_at(part, i, j) for part in range(tiling.slices)))
                at = self.product, row, column
                total = matrices.total(self.kernel, self.weights, at, dots, self.row_sums)
                pixel = matrices.pixel(self.product, row)
                finish(pixel, matrices.channel(self.product, column), total)
