"""Writing a template as the statements of one thread.

So a thread can fetch the next tile while its warp multiplies this one, and no epilogue goes through
TVM's simplifier. The functions that `call` names are CUDA's own, or in codegen/c/cuda/.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import ir, relax, s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from qcompile.graph import dtype_of
from qcompile.ops.registry import read_broadcast
from qcompile.ops.serial import held, store, when
from qcompile.schedules.epilogue import index_of
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Kernel

WARP = 32
BLOCK_THREADS = 128  # where the schedule does not say
SHARED_BYTES = 48 * 1024  # what a block may declare, on any GPU

# Runs the epilogue and stores the results, given a pixel, a channel and the anchor's value there.
Finish = Callable[[ir.Expr, ir.Expr, ir.Expr], None]


def place(sch: s_tir.Schedule, name: str, loop: LoopRV, scope: str = "local") -> list[LoopRV]:
    """Computes what an iteration of `loop` needs of a stage, and returns the stage's new loops."""
    block = sch.get_sblock(name)
    sch.set_scope(block, 0, scope)
    sch.compute_at(block, loop, preserve_unit_loops=True)
    return own_loops(sch, block)


def own_loops(sch: s_tir.Schedule, block: SBlockRV) -> list[LoopRV]:
    return list(sch.get_loops(block))[-len(sch.get(block).iter_vars) :]


def unroll(sch: s_tir.Schedule, *loops: LoopRV) -> None:
    """A local tensor stays in registers only if all loops that index it are unrolled."""
    for loop in loops:
        sch.unroll(loop)


def attach_results(sch: s_tir.Schedule, count: int, thread: LoopRV) -> None:
    """Has a thread finish the sums that it holds."""
    for n in range(count):
        block = sch.get_sblock(f"result{n}")
        sch.reverse_compute_at(block, thread, preserve_unit_loops=True)
        unroll(sch, *own_loops(sch, block))


def launch(
    group: Group,
    kernel: Kernel,
    blocks: int,
    threads: int,
    write: Callable[[ir.Expr, ir.Expr, Finish], None],
) -> list[relax.Expr]:
    """The group's results, from a grid whose threads each do `write(block, thread, finish)`."""
    shape = math.prod(group.shape[:-1]), group.shape[-1]
    results = [tirx.decl_buffer(shape, dtype_of(r), "result", layout=None) for r in group.results]

    def finish(pixel: ir.Expr, channel: ir.Expr, total: ir.Expr) -> None:
        known, index = {group.anchor: held(total)}, index_of(group, pixel, channel)
        for var, buffer in zip(group.results, results):
            value = group.evaluate(
                kernel, var, known, lambda p: read_broadcast(kernel.read(p), index)
            )
            known[var] = held(value)
            store(buffer, pixel, channel, known[var])

    with (
        IRBuilder() as builder,
        T.thread_binding(0, blocks, thread="blockIdx.x") as block,
        T.thread_binding(0, threads, thread="threadIdx.x") as thread,
    ):
        write(block, thread, finish)
    outputs = te.extern(
        [shape] * len(results),
        kernel.inputs,
        lambda *_: builder.get(),
        kernel.name,
        in_buffers=[
            tirx.decl_buffer(x.shape, x.dtype, x.op.name, layout=None) for x in kernel.inputs
        ],
        out_buffers=results,
    )
    return kernel.call(outputs if results[1:] else [outputs], lambda _: None)


def call(name: str, *arguments: ir.Expr | int) -> ir.Expr:
    return tirx.call_extern("int32", name, *arguments)


def do(name: str, *arguments: ir.Expr | int) -> None:
    T.evaluate(call(name, *arguments))


def barrier() -> None:
    do("__syncthreads")


def shared_words(count: int) -> ir.Var:
    return T.alloc_buffer([count], "int32", scope="shared", layout=None)


def registers(*shape: int) -> ir.Var:
    """Zeroed words, which stay in registers if all loops that index them are unrolled."""
    words = T.alloc_buffer(list(shape), "int32", scope="local", layout=None)
    with unrolled(*shape) as index:
        store(words, *index, 0)
    return words


@contextmanager
def unrolled(*extents: int) -> Iterator[tuple[ir.Expr, ...]]:
    if not extents:
        yield ()
        return
    with T.unroll(0, extents[0]) as first, unrolled(*extents[1:]) as rest:
        yield (first, *rest)


@contextmanager
def below(*limits: tuple[ir.Expr, int, int]) -> Iterator[None]:
    """Skips what follows if an index is past its end. Each comes as (index, end, padded end)."""
    if conditions := [index < end for index, end, padded in limits if padded > end]:
        with when(*conditions):
            yield
    else:
        yield
