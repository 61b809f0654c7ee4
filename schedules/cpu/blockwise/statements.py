"""Writing a micro-kernel's statements, on whole vectors.

A schedule cannot give one loop two register tiles whose trip counts depend on a run-time size, nor
keep an int32 reduction inside a float one in registers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from tvm import ir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Extent, Shape
from qcompile.graph.dim_expressions import kernel_expression
from qcompile.ops.rounding import MAGIC_BITS, f32
from qcompile.ops.serial import Position
from qcompile.schedules.tir.strips import as_vector
from qcompile.schedules.tir.vectors import element_of, lane_count

Buffers = Sequence[ir.Var]


def written_by(
    name: str,
    inputs: Sequence[te.Tensor],
    results: Sequence[tuple[Shape, str]],
    write: Callable[[Buffers, Buffers], None],
) -> list[te.Tensor]:
    """The tensors of those shapes and types that the statements of `write` fill."""

    def body(sources: Buffers, outputs: Buffers) -> tirx.Stmt:
        with IRBuilder() as builder, T.serial(0, 1):  # statements need a frame
            write(sources, outputs)
        return builder.get().body

    shapes = [list(map(kernel_expression, shape)) for shape, _ in results]
    tensors = te.extern(
        shapes,
        list(inputs),
        body,
        name,
        in_buffers=[tirx.decl_buffer(x.shape, x.dtype, x.op.name, layout=None) for x in inputs],
        out_buffers=[
            tirx.decl_buffer(shapes[n], dtype, f"result{n}", layout=None)
            for n, (_, dtype) in enumerate(results)
        ],
    )
    return list(tensors) if results[1:] else [tensors]


def vector(buffer: ir.Var, *index: Position, lanes: int) -> ir.Expr:
    """The elements from `index` on. A scalar buffer gives its one element in all lanes."""
    if not len(buffer.shape):
        return tirx.Broadcast(tirx.BufferLoad(buffer, []), lanes)
    return tirx.BufferLoad(buffer, [*index[:-1], tirx.Ramp(index[-1], 1, lanes)])


def store_vector(buffer: ir.Var, value: ir.Expr, *index: Position) -> None:
    T.buffer_store(buffer, value, [*index[:-1], tirx.Ramp(index[-1], 1, lane_count(value))])


def as_type(element: str, value: ir.Expr) -> ir.Expr:
    return value.astype(f"{element}x{lane_count(value)}")


def from_magic(bits: ir.Expr) -> ir.Expr:
    """The floats of small integers, to each of which `MAGIC_BITS` was added."""
    magic = tirx.Broadcast(f32(np.int32(MAGIC_BITS).view(np.float32).item()), lane_count(bits))
    return tirx.reinterpret(str(magic.ty), bits) - magic


class VectorVariable:
    """A vector in a buffer of its own, which LLVM turns into registers."""

    def __init__(self, value: ir.Expr) -> None:
        self._lanes = lane_count(value)
        self._cell = T.alloc_buffer([self._lanes], element_of(value), layout=None)
        self.set(value)

    @property
    def value(self) -> ir.Expr:
        return vector(self._cell, 0, lanes=self._lanes)

    def set(self, value: ir.Expr) -> None:
        store_vector(self._cell, value, 0)


def once(value: ir.Expr) -> ir.Expr:
    """The vector `value`, computed here for all its later uses."""
    return VectorVariable(value).value


def across_lanes(start: Position, lanes: int, statement: Callable[[ir.Expr], tirx.Stmt]) -> None:
    """Emits the scalar `statement(position)` as one vector, for the positions from `start` on."""
    position = tirx.Var("position", "int32")
    T.add_to_parent(as_vector(statement(position), position, start, lanes))


@contextmanager
def counted(extent: Extent) -> Iterator[Position]:
    """A serial loop, or none if it would run once."""
    if extent == 1:
        yield 0
        return
    with T.serial(0, kernel_expression(extent)) as index:
        yield index
