"""A register tile of float accumulators, rows by vectors, and the loops that cover a matrix."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.ops.rounding import f32
from qcompile.ops.serial import Position, scratch, store
from qcompile.schedules.core.dot import float_dot
from qcompile.schedules.cpu.blockwise.statements import once, store_vector, vector
from qcompile.schedules.tir.prefetch import hint
from qcompile.targets import Target

# A matrix is a function from a row and a column to a buffer followed by an index into it.
Matrix = Callable[[Position, Position], tuple[ir.Var, *tuple[Position, ...]]]

TILE_ROWS = 6
LINE = 16  # floats in a cache line
ROWS_AHEAD = 32  # how far ahead to prefetch
_MOST_VECTORS = 8


def multiply_add(a: ir.Expr, b: ir.Expr, c: ir.Expr) -> ir.Expr:
    """Fused on every CPU that can, whatever the code around it."""
    return tirx.call_llvm_pure_intrin("float32", "llvm.fmuladd", a, b, c)


def floats(*shape: int) -> ir.Var:
    return T.alloc_buffer(shape, "float32", layout=None)


def load(buffer: ir.Var, *index: Position) -> ir.Expr:
    return buffer[index]


@contextmanager
def in_vectors(count: int, lanes: int) -> Iterator[ir.Expr]:
    """An unrolled loop over `count` positions, a multiple of `lanes`."""
    with T.unroll(0, count // lanes) as n, T.vectorized(0, lanes) as lane:
        yield n * lanes + lane


@dataclass(frozen=True)
class FloatMicroKernel:
    """Computes c = a @ b, or adds that to c. Each element adds its terms in the order of K."""

    target: Target
    a: Matrix
    b: Matrix
    c: Matrix
    columns: int  # a multiple of the lanes
    accumulates: bool
    streams: bool  # whether b comes from memory, and its rows go on beyond the last

    def run(self, top: Position, height: int, k_start: Position, k_end: Position) -> None:
        """Covers `height` rows from `top` on, and all columns."""
        lanes = self.target.vector_bytes // 4
        # A tile needs a register for each accumulator, each vector of b, and one element of a.
        fitting = min(_MOST_VECTORS, (self.target.vector_registers - 1) // (height + 1))
        width = lanes << fitting.bit_length() - 1
        whole, rest = divmod(self.columns, width)
        if whole:
            with T.serial(0, whole) as tile:
                self._tile(top, height, tile * width, width, k_start, k_end)
        if rest:
            self._tile(top, height, whole * width, rest, k_start, k_end)

    def _tile(
        self, top: Position, height: int, left: Position, width: int, start: Position, end: Position
    ) -> None:
        lanes = self.target.vector_bytes // 4
        cells = product(range(height), range(0, width, lanes))
        registers = {cell: scratch(lanes, "float32") for cell in cells}

        def each() -> Iterator[tuple[ir.Var, ir.Expr, Position, Position]]:
            for (row, column), register in registers.items():
                with T.vectorized(0, lanes) as lane:
                    yield register, lane, top + row, left + column + lane

        for register, lane, row, column in each():
            store(register, lane, load(*self.c(row, column)) if self.accumulates else f32(0))
        if self.target.architecture == "aarch64" and height == TILE_ROWS:
            # NEON multiplies by a lane of a register, so one load of a serves several terms.
            runs = (end - start) // lanes
            with T.serial(0, runs) as run:
                k = start + run * lanes
                loaded = [once(vector(*self.a(top + row, k), lanes=lanes)) for row in range(height)]
                for term, column in product(range(lanes), range(0, width, lanes)):
                    b = once(vector(*self.b(k + term, left + column), lanes=lanes))
                    for row, terms in enumerate(loaded):
                        a, register = tirx.Shuffle([terms], [term] * lanes), registers[row, column]
                        total = float_dot(lanes).emit(vector(register, 0, lanes=lanes), a, b)
                        store_vector(register, total, 0)
            start += runs * lanes
        with T.serial(start, end) as k:
            # A short tile is all that reads b, so it waits for memory unless it looks ahead.
            for column in range(0, width, LINE) if self.streams and height < TILE_ROWS else ():
                T.add_to_parent(hint(*self.b(k + ROWS_AHEAD, left + column)))
            for register, lane, row, column in each():
                a, b = load(*self.a(row, k)), load(*self.b(k, column))
                store(register, lane, multiply_add(a, b, register[lane]))
        for register, lane, row, column in each():
            store(*self.c(row, column), register[lane])
