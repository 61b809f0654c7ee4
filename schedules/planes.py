"""Vectorizing across rows that are too short to fill a vector, such as pixels of three channels.

    for each strip of rows:
        split what it reads into planes, one for each column
        for each column: compute, with a row in each lane
        interleave the planes that it wrote

So a reduction along such rows keeps its order, and a permutation is only the first or last step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import LoopRV

from qcompile.schedules.accesses import Access, accesses_of, tested_in, variables_in
from qcompile.schedules.strips import as_vector, substitute
from qcompile.schedules.transposes import shuffle_lanes, turn
from qcompile.schedules.vectors import joined

_MARK = "qcompile.planes"
WIDEST_ROW = 32
FEWEST_ROWS = 8
# LLVM has good shuffles for up to this many interleaved planes. More go through square tiles.
_FEW_PLANES = 4
_TILED_LANES = 16


def columns_of(body: s_tir.SBlock, axis: int) -> list[int] | None:
    """The other axes that must run inside a strip along `axis`; None if that has no short rows."""
    variables = [each.var for each in body.iter_vars]
    row, inner, fixed = variables[axis], set(variables[axis + 1 :]), set()
    for access in accesses_of(body.body):
        width = access.stride(row)
        if width is None or width > WIDEST_ROW:
            return None
        if width > 1:
            end = access.axis_of(row) + 1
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


@tirx.transform.prim_func_pass(opt_level=0, name="SplitIntoPlanes")
def split_into_planes(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
    def replace(loop: tirx.For) -> tirx.Stmt:
        return _in_strips(loop) if _MARK in loop.annotations else loop

    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.For, replace)]))


def _in_strips(loop: tirx.For) -> tirx.Stmt:
    row, rows = loop.loop_var, int(loop.extent)
    lanes = min(int(loop.annotations[_MARK]), 2 ** int(math.log2(rows)))
    if any(access.stride(row) > _FEW_PLANES for access in accesses_of(loop.body)):
        lanes = min(lanes, _TILED_LANES)
    strip, lane = tirx.Var("strip", "int32"), tirx.Var("lane", "int32")
    # A last strip that is not full overlaps the one before, and writes the same values again.
    start = tirx.min(strip * lanes, rows - lanes)
    tiles: dict[tvm_ffi.StructuralKey, _Tile] = {}
    read, written = {}, {}

    def in_tile(access: Access, used: dict["_Tile", None]) -> tuple[tirx.Buffer, list[ir.Expr]]:
        end, column = access.axis_of(row) + 1, 0
        first = [substitute(index, row, start) for index in access.indices[:end]]
        key = tvm_ffi.StructuralKey([access.buffer, *first])
        if key not in tiles:
            tiles[key] = _Tile.of(access.buffer, first, access.stride(row), lanes)
        used[tiles[key]] = None
        for index, extent in list(zip(access.indices, access.buffer.shape))[end:]:
            column = column * extent + index
        return tiles[key].planes, [column * lanes + lane]

    sums = {
        store.buffer for store in _stores(loop.body) if store.buffer in variables_in(store.value)
    }

    def is_tiled(access: Access) -> bool:
        return access.buffer in sums or (access.stride(row) or 0) > 1

    def from_tile(load: ir.TensorLoad) -> ir.Expr:
        access = Access(load.source, list(load.indices))
        return tirx.BufferLoad(*in_tile(access, read)) if is_tiled(access) else load

    def to_tile(store: tirx.BufferStore) -> tirx.Stmt:
        if is_tiled(access := Access(store.buffer, list(store.indices))):
            planes, index = in_tile(access, written)
            store = tirx.BufferStore(planes, store.value, index)
        return as_vector(substitute(store, row, start + lane), lane, 0, lanes)

    body = tvm_ffi.structural_map(loop.body, [(ir.TensorLoad, from_tile)])
    body = tvm_ffi.structural_map(body, [(tirx.BufferStore, to_tile)])
    steps = [tirx.AllocBuffer(tile.planes) for tile in tiles.values()]
    for tile in read:
        if tile not in written:
            tile.split(steps)
    steps.append(body)
    for tile in written:
        tile.interleave(steps)
    return tirx.For(strip, 0, math.ceil(rows / lanes), loop.kind, tirx.stmt_seq(*steps))


def _stores(body: tirx.Stmt) -> list[tirx.BufferStore]:
    found: list[tirx.BufferStore] = []
    tvm_ffi.structural_walk(body, [(tirx.BufferStore, found.append)])
    return found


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

    def split(self, steps: list[tirx.Stmt]) -> None:
        if self.width <= _FEW_PLANES:
            rows = tirx.BufferLoad(self.buffer, self._run(0, self._size))
            for column in range(self.width):
                plane = tirx.Shuffle([rows], list(range(column, self._size, self.width)))
                steps.append(tirx.BufferStore(self.planes, plane, self._plane(column)))
            return
        side = self._side
        for left in self._lefts:
            rows = [self._load(row * self.width + left) for row in range(self.lanes)]
            squares = [joined(rows[row::side], self.lanes) for row in range(side)]
            columns = self._turned(squares, steps)
            for column, plane in zip(range(left, self.width), columns):
                steps.append(tirx.BufferStore(self.planes, plane, self._plane(column)))

    def interleave(self, steps: list[tirx.Stmt]) -> None:
        planes = [tirx.BufferLoad(self.planes, self._plane(n)) for n in range(self.width)]
        if self.width <= _FEW_PLANES:
            order = [n % self.width * self.lanes + n // self.width for n in range(self._size)]
            steps.append(
                tirx.BufferStore(self.buffer, tirx.Shuffle(planes, order), self._run(0, self._size))
            )
            return
        side = self._side
        for left in self._lefts:
            squares = self._turned((planes * side)[left : left + side], steps)
            for row in range(self.lanes):
                offset, spans = row * self.width + left, [(0, side)]
                # What a square has beyond a narrow row, the next rows overwrite, if there are any.
                if offset + side > self._size:
                    half = 2 ** int(math.log2(self.width))
                    spans = [(0, half), (self.width - half, half)]
                for skip, length in spans:
                    lanes = [row - row % side + skip + n for n in range(length)]
                    part = tirx.Shuffle([squares[row % side]], lanes)
                    steps.append(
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

    def _turned(self, squares: list[ir.Expr], steps: list[tirx.Stmt]) -> list[ir.Expr]:
        turned = turn(squares, self._side, steps)
        return [tirx.BufferLoad(turned, self._plane(n)) for n in range(self._side)]
