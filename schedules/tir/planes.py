"""Vectorizing across rows that are too short to fill a vector, such as pixels of three channels.

    for each strip of rows:
        split what it reads into planes, one for each column
        for each column: compute, with a row in each lane
        interleave the planes that it wrote

So a reduction along such rows keeps its order, and a permutation is only a split or an interleave.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from qcompile.graph import dims
from qcompile.ops.registry import extents
from qcompile.schedules.tir.accesses import (
    Access,
    accesses_of,
    accumulated_in,
    tested_in,
    variables_in,
)
from qcompile.schedules.tir.loops import power_of_two
from qcompile.schedules.tir.prefetch import hint
from qcompile.schedules.tir.strips import (
    as_vector,
    least_extent,
    one_by_one,
    substitute,
    widest_vector,
)
from qcompile.schedules.tir.transposes import shuffle_lanes, transpose_rows
from qcompile.schedules.tir.vectors import joined

_MARK = "qcompile.planes"
WIDEST_ROW = 32
FEWEST_ROWS = 8
# LLVM has good shuffles for up to this many interleaved planes. More go through square tiles.
FEW_PLANES = 4
_TILED_LANES = 16
# The hardware's prefetcher stops at the end of each page, in each plane of a large image. So where
# a strip reads several cache lines of a plane, it fetches those of the next page.
_LINE_BYTES, _PAGE_BYTES, _LARGE_BYTES = 64, 4096, 2**18


def columns_of(body: s_tir.SBlock, axis: int) -> list[int] | None:
    """The other axes that must run inside a strip along `axis`; None if that has no short rows."""
    variables = [each.var for each in body.iter_vars]
    row, inner, fixed = variables[axis], set(variables[axis + 1 :]), set()
    for access in accesses_of(body.body):
        width = access.stride(row)
        if not isinstance(width, int) or width > WIDEST_ROW:
            return None
        if width > 1:
            end = access.depth(row)
            fixed |= variables_in(*access.indices[:end])
            inner |= variables_in(*access.indices[end:])
    inner &= set(variables)
    if not fixed or fixed & inner or tested_in(body.body) - inner:
        return None
    columns = [n for n, var in enumerate(variables) if var in inner]
    return None if body.init is not None and columns[0] < axis else columns


def vectorize(sch: s_tir.Schedule, rows: LoopRV, lanes: int) -> None:
    """Marks the loop over rows, which holds the loops over `columns_of`."""
    sch.annotate(rows, _MARK, lanes)


def is_marked(loop: tirx.For) -> bool:
    return _MARK in loop.annotations


@tirx.transform.prim_func_pass(opt_level=0, name="SplitIntoPlanes")
def split_into_planes(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
    def replace(loop: tirx.For) -> tirx.Stmt:
        return _in_strips(loop) if _MARK in loop.annotations else loop

    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.For, replace)]))


def _in_strips(loop: tirx.For) -> tirx.Stmt:
    row, rows, accumulated = loop.loop_var, loop.extent, accumulated_in(loop.body)
    lanes = widest_vector(loop, int(loop.annotations[_MARK]))
    if any((access.stride(row) or 0) > FEW_PLANES for access in accesses_of(loop.body)):
        lanes = min(lanes, _TILED_LANES)
    strip, lane = tirx.Var("strip", "int32"), tirx.Var("lane", "int32")
    # A last strip that is not full overlaps the one before. Reductions accumulate in tiles, so the
    # overlap only writes the same values again.
    start = tirx.min(strip * lanes, rows - lanes)
    tiles: dict[tvm_ffi.StructuralKey, _Tile] = {}
    written: set[tirx.Buffer] = set()

    def place(access: Access) -> tuple[tirx.Buffer, Sequence[ir.Expr]]:
        width, depth, column = access.stride(row) or 0, access.depth(row), 0
        if width <= 1 and access.buffer not in accumulated:
            return access.buffer, access.indices
        first = [substitute(index, row, start) for index in access.indices[:depth]]
        key = tvm_ffi.StructuralKey([access.buffer, *first])
        tile = tiles.setdefault(key, _Tile.of(access.buffer, first, width, lanes))
        for index, extent in list(zip(access.indices, access.buffer.shape, strict=True))[depth:]:
            column = column * extent + index
        return tile.planes, [column * lanes + lane]

    def load(old: ir.TensorLoad) -> ir.Expr:
        return tirx.BufferLoad(*place(Access(old.source, list(old.indices))))

    def store(old: tirx.BufferStore) -> tirx.Stmt:
        written.add(old.buffer)
        buffer, index = place(Access(old.buffer, list(old.indices)))
        new = substitute(tirx.BufferStore(buffer, old.value, index), row, start + lane)
        return tirx.stmt_seq(*_prefetches(old, row, start, lanes), as_vector(new, lane, 0, lanes))

    body = tvm_ffi.structural_map(loop.body, [(ir.TensorLoad, load), (tirx.BufferStore, store)])
    before, after = [tirx.AllocBuffer(tile.planes) for tile in tiles.values()], [body]
    for tile in tiles.values():
        if tile.buffer in written:
            tile.interleave(after)
        else:
            tile.split(before)
    tiled = tirx.stmt_seq(*before, *after)
    if least_extent(loop) < lanes:
        plain = tirx.For(row, 0, tirx.min(rows, lanes), tirx.ForKind.SERIAL, one_by_one(loop.body))
        tiled = tirx.IfThenElse(rows >= lanes, tiled, plain)
    return tirx.For(strip, 0, (rows + lanes - 1) // lanes, loop.kind, tiled)


def _prefetches(
    store: tirx.BufferStore, row: ir.Var, start: ir.Expr, lanes: int
) -> Iterator[tirx.Stmt]:
    for access in accesses_of(store):
        size, along_last = access.buffer.dtype.bits // 8, access.depth(row) == len(access.indices)
        is_large = dims.typical(math.prod(extents(access.buffer))) * size >= _LARGE_BYTES
        is_plane = (
            along_last and access.stride(row) == 1 and not access.buffer.same_as(store.buffer)
        )
        if is_large and is_plane and lanes * size > _LINE_BYTES:
            *leading, last = (substitute(index, row, start) for index in access.indices)
            for ahead in range(_PAGE_BYTES, _PAGE_BYTES + lanes * size, _LINE_BYTES):
                yield hint(access.buffer, *leading, last + ahead // size)


@dataclass(frozen=True, eq=False)
class _Tile:
    """A strip's rows of one buffer, which start at the index `first`, and their planes."""

    buffer: tirx.Buffer
    first: Sequence[ir.Expr]
    width: int
    lanes: int
    planes: tirx.Buffer

    @staticmethod
    def of(buffer: tirx.Buffer, first: Sequence[ir.Expr], width: int, lanes: int) -> "_Tile":
        planes = tirx.decl_buffer([width * lanes], str(buffer.dtype), "planes", layout=None)
        padding = [tirx.const(0, "int32")] * (len(buffer.shape) - len(first))
        return _Tile(buffer, [*first, *padding], width, lanes, planes)

    def split(self, statements: list[tirx.Stmt]) -> None:
        """Adds the statements that fill the planes from the rows."""
        if self.width <= FEW_PLANES:
            rows = tirx.BufferLoad(self.buffer, self._run(0, self._size))
            for column in range(self.width):
                plane = tirx.Shuffle([rows], list(range(column, self._size, self.width)))
                statements.append(tirx.BufferStore(self.planes, plane, self._plane(column)))
            return
        side = self._side
        for left in self._lefts:
            rows = [self._load(row * self.width + left) for row in range(self.lanes)]
            squares = [joined(rows[row::side], self.lanes) for row in range(side)]
            columns = self._transposed(squares, statements)
            for column, plane in zip(range(left, self.width), columns, strict=False):
                statements.append(tirx.BufferStore(self.planes, plane, self._plane(column)))

    def interleave(self, statements: list[tirx.Stmt]) -> None:
        """Adds the statements that fill the rows from the planes."""
        planes = [tirx.BufferLoad(self.planes, self._plane(n)) for n in range(self.width)]
        if self.width <= FEW_PLANES:
            order = [n % self.width * self.lanes + n // self.width for n in range(self._size)]
            statements.append(
                tirx.BufferStore(self.buffer, tirx.Shuffle(planes, order), self._run(0, self._size))
            )
            return
        side = self._side
        for left in self._lefts:
            squares = self._transposed((planes * side)[left : left + side], statements)
            for row in range(self.lanes):
                offset, spans = row * self.width + left, [(0, side)]
                # Lanes beyond the end of a narrow row are overwritten by the next rows, if any.
                if offset + side > self._size:
                    half = power_of_two(self.width)
                    spans = [(0, half), (self.width - half, half)]
                for skip, length in spans:
                    lanes = [row - row % side + skip + n for n in range(length)]
                    part = tirx.Shuffle([squares[row % side]], lanes)
                    statements.append(
                        tirx.BufferStore(self.buffer, part, self._run(offset + skip, length))
                    )

    @property
    def _size(self) -> int:
        return self.width * self.lanes

    @property
    def _side(self) -> int:
        return min(self.lanes, shuffle_lanes(str(self.buffer.dtype)))

    @property
    def _lefts(self) -> list[int]:
        """The first columns of the squares, of which the last may reach back."""
        last = max(0, self.width - self._side)
        return [*range(0, last, self._side), last]

    def _plane(self, column: int) -> list[ir.Expr]:
        return [tirx.Ramp(column * self.lanes, 1, self.lanes)]

    def _run(self, offset: int, length: int) -> list[ir.Expr]:
        """The index of adjacent elements, which run on from one row into the next."""
        return [*self.first[:-1], tirx.Ramp(self.first[-1] + offset, 1, length)]

    def _load(self, offset: int) -> ir.Expr:
        """One row of a square. A load that would pass the strip's end starts earlier."""
        side = self._side
        early = max(0, offset + side - self._size)
        loaded = tirx.BufferLoad(self.buffer, self._run(offset - early, side))
        return tirx.Shuffle([loaded], [(early + n) % side for n in range(side)])

    def _transposed(self, squares: list[ir.Expr], statements: list[tirx.Stmt]) -> list[ir.Expr]:
        transposed = transpose_rows(squares, self._side, statements)
        return [tirx.BufferLoad(transposed, self._plane(n)) for n in range(self._side)]
