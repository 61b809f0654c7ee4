"""Writing a kernel as the statements of one thread.

A schedule cannot give warps different jobs, follow bounds that it loads, or choose between two
launches by a run-time size. Templates that need those write TIR with these helpers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from tvm import ir, relax, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Extent, Shape
from qcompile.graph.dim_expressions import kernel_expression
from qcompile.ops.serial import Position, store, when
from qcompile.schedules.core.kernel import Kernel
from qcompile.schedules.cuda.intrinsics import WORDS
from qcompile.schedules.cuda.threads import WARP
from qcompile.schedules.tir.loops import unravel

Buffers = Sequence[ir.Var]
Words = Sequence[ir.Expr]
# Whether an element exists, and its load, which only then may be evaluated.
Guarded = tuple[ir.Expr, ir.Expr]


def call_written(
    kernel: Kernel, results: Sequence[tuple[Shape, str]], write: Callable[[Buffers], None]
) -> list[relax.Expr]:
    """Calls the kernel whose statements `write` makes, given buffers of those shapes and types.

    Each loop at its top is a launch, and each buffer there is scratch memory that they share.
    """
    shapes = [list(map(kernel_expression, shape)) for shape, _ in results]
    outputs = [
        tirx.decl_buffer(shapes[n], dtype, f"result{n}", layout=None)
        for n, (_, dtype) in enumerate(results)
    ]
    with IRBuilder() as builder, T.serial(0, 1):  # statements need a frame
        write(outputs)
    inputs = [tirx.decl_buffer(x.shape, x.dtype, x.op.name, layout=None) for x in kernel.inputs]
    tensors = te.extern(
        shapes,
        kernel.inputs,
        lambda *_: builder.get().body,
        kernel.name,
        in_buffers=inputs,
        out_buffers=outputs,
    )
    return kernel.call(list(tensors) if results[1:] else [tensors], lambda _: None)


def expression(value: Any) -> ir.Expr:
    """An extent or an expression, as an expression."""
    return value if isinstance(value, ir.Expr) else kernel_expression(value)


@dataclass(frozen=True)
class BlockThreads:
    """The threads of a block, as one of them sees them."""

    index: ir.Expr
    count: int

    @contextmanager
    def share(self, extent: Any) -> Iterator[ir.Expr]:
        """A loop in which adjacent threads take adjacent iterations."""
        end = expression(extent)
        with T.serial(0, (end + self.count - 1) // self.count) as turn:
            position = turn * self.count + self.index
            with when(position < end):
                yield position


@contextmanager
def grid(blocks: Extent, threads: int) -> Iterator[tuple[ir.Expr, BlockThreads]]:
    """A launch. It gives the block's number and its threads, which are whole warps."""
    with (
        T.thread_binding(0, kernel_expression(blocks), "blockIdx.x") as block,
        T.thread_binding(0, threads // WARP, "threadIdx.y") as warp,
        T.thread_binding(0, WARP, "threadIdx.x") as lane,
    ):
        yield block, BlockThreads(warp * WARP + lane, threads)


@contextmanager
def thread_each(*shape: Extent, runs: Extent = 1) -> Iterator[list[ir.Expr]]:
    """A launch with a thread for each index of `shape`, or none where `runs` is 0."""
    with T.parallel(0, kernel_expression(runs * math.prod(shape))) as thread:
        yield unravel(thread, shape)


def barrier() -> None:
    T.evaluate(tirx.call_extern("int32", "__syncthreads"))


def unrolled(extent: int) -> Any:
    return T.unroll(0, extent)


def when_needed(needed: bool, condition: ir.Expr) -> Any:
    return when(condition) if needed else nullcontext()


def workspace(dtype: str, *shape: Extent) -> ir.Var:
    """Global memory that launches share. Call it outside of them."""
    return T.alloc_buffer(list(map(kernel_expression, shape)), dtype, layout=None)


def shared(dtype: str, *shape: int) -> ir.Var:
    return T.alloc_buffer(list(shape), dtype, scope="shared", layout=None)


def registers(dtype: str, *shape: int) -> ir.Var:
    """An array that stays in registers, as long as all loops that index it are unrolled."""
    return T.alloc_buffer(list(shape), dtype, scope="local", layout=None)


def filled(value: ir.Expr, *shape: int) -> ir.Var:
    """Registers that all start as `value`."""
    array = registers(str(value.ty), *shape)
    with unrolled_grid(*shape) as index:
        store(array, *index, value)
    return array


@contextmanager
def unrolled_grid(*shape: int) -> Iterator[list[ir.Expr]]:
    with ExitStack() as loops:
        yield [loops.enter_context(unrolled(extent)) for extent in shape]


def copy_words(count: int, to: ir.Expr, source: ir.Expr) -> None:
    """Copies adjacent words by one access, into registers or shared memory, from the first on."""
    T.evaluate(tirx.call_extern("int32", f"copy_words<{count}>", to, source))


def store_piece(buffer: ir.Var, *index: Position, values: Sequence[ir.Expr]) -> None:
    piece = registers(str(buffer.dtype), WORDS)
    for n, value in enumerate(values):
        store(piece, n, value)
    copy_words(WORDS, buffer[index], piece[0])


def load_piece(element: Callable[[int], Guarded], whole: bool) -> list[ir.Expr]:
    """The words of four elements, with zeros for those that do not exist.

    If `whole`, they are adjacent and aligned, and either all exist or none. Elements of 16 bits
    come two to a word.
    """
    exists, first = element(0)
    halves = str(first.ty) == "uint16"
    dtype, count = ("int32", WORDS // 2) if halves else (str(first.ty), WORDS)
    if whole:
        piece = filled(tirx.const(0, dtype), count)
        with when(exists):
            copy_words(count, piece[0], first)
        return [piece[n] for n in range(count)]
    values = [or_zero(element(n)).astype(dtype) for n in range(WORDS)]
    return [values[n] | values[n + 1] << 16 for n in (0, 2)] if halves else values


def or_zero(element: Guarded) -> ir.Expr:
    exists, load = element
    return te.if_then_else(exists, load, tirx.const(0, str(load.ty)))
