"""Prefetches the next panel of weights while the present one is in use.

The hardware's prefetcher runs only during a panel's first use, which then waits for memory. Here
each use fetches an equal part of the next panel, which lies just after it.
"""

import math

import tvm
import tvm_ffi
from tvm import ir, s_tir, sym, tirx
from tvm.s_tir.schedule import LoopRV

from qcompile.schedules.tir.guards import nodes_of

_WEIGHTS = "qcompile.prefetched"
_USES = "qcompile.panel_uses"
_LINE_BYTES = 64
_READ, _SECOND_LEVEL, _DATA = 0, 2, 1


def prefetch(sch: s_tir.Schedule, loop: LoopRV, weights: str, uses: int = 0) -> None:
    """Marks a loop that reads one whole panel of the buffer named `weights` in each iteration.

    It moves to the next panel after that many `uses`, or by default only when it ends.
    """
    sch.annotate(loop, _WEIGHTS, weights)
    sch.annotate(loop, _USES, uses or int(sch.get(loop).extent))


@tirx.transform.prim_func_pass(opt_level=0, name="PrefetchPanels")
def prefetch_panels(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
    """The pass over flat, unrolled code."""
    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.For, _in_uses)]))


def _in_uses(marked: tirx.For) -> tirx.Stmt:
    if _WEIGHTS not in marked.annotations:
        return marked
    uses = int(marked.annotations[_USES])

    def loads_in(loop: tirx.For) -> list[ir.TensorLoad]:
        loads = nodes_of(ir.TensorLoad, loop.body)
        return [load for load in loads if load.source.name == marked.annotations[_WEIGHTS]]

    def in_k_loop(k_loop: tirx.For) -> tirx.Stmt:
        if not loads_in(k_loop) or any(map(loads_in, nodes_of(tirx.For, k_loop.body))):
            return k_loop
        around = (each for each in nodes_of(tirx.For, marked.body) if _holds(each, k_loop))
        loops, load = [k_loop, *around], loads_in(k_loop)[0]
        *strides, start = sym.detect_linear_equation(
            load.indices[0].base, [loop.loop_var for loop in loops]
        )
        step, *_ = strides = [int(stride) for stride in strides]
        steps = math.prod(int(loop.extent) for loop in loops)
        share, line = math.ceil(step / uses), 8 * _LINE_BYTES // load.source.dtype.bits
        ahead = start + steps * step + marked.loop_var % uses * (steps * share)
        for loop, stride in zip(loops, strides, strict=True):
            ahead += loop.loop_var * (stride // step * share)
        hints = [hint(load.source, ahead + offset) for offset in range(0, share, line)]
        body = tirx.stmt_seq(*hints, k_loop.body)
        return tirx.For(k_loop.loop_var, 0, k_loop.extent, k_loop.kind, body)

    body = tvm_ffi.structural_map(marked.body, [(tirx.For, in_k_loop)])
    return tirx.For(marked.loop_var, marked.min, marked.extent, marked.kind, body)


def _holds(outer: tirx.For, inner: tirx.For) -> bool:
    return any(each.loop_var.same_as(inner.loop_var) for each in nodes_of(tirx.For, outer.body))


def hint(buffer: tirx.Buffer, *index: ir.Expr | int) -> tirx.Stmt:
    """A prefetch instruction, which is harmless beyond the end of the buffer."""
    address = tirx.address_of(tirx.BufferLoad(buffer, list(index)))
    return tirx.Evaluate(
        tirx.call_llvm_intrin("void", "llvm.prefetch", address, _READ, _SECOND_LEVEL, _DATA)
    )
