"""Vectorizing a loop of any length.

TVM makes a whole loop scalar if a split leaves a remainder, or if it holds a condition on the lane.
So a schedule only marks the loop, and afterwards it is cut into strips: runs of whole vectors, and
a shorter vector before each cut and at the end.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.s_tir.schedule import LoopRV

_LANES = "qcompile.lanes"
_CUTS = "qcompile.cuts"


def vectorize(sch: s_tir.Schedule, loop: LoopRV, lanes: int, cuts: Iterable[int] = ()) -> None:
    """Marks an innermost loop. If it is parallel, so are the loops over its whole vectors."""
    extent = int(sch.get(loop).extent)
    sch.annotate(loop, _LANES, lanes)
    sch.annotate(loop, _CUTS, sorted({0, extent, *(cut for cut in cuts if 0 < cut < extent)}))


def cut_into_strips(function: tirx.PrimFunc) -> tirx.PrimFunc:
    def replace(loop: tirx.For) -> tirx.Stmt:
        return tirx.stmt_seq(*_strips(loop)) if _LANES in loop.annotations else loop

    body = tvm_ffi.structural_map(function.body, [(tirx.For, replace)])
    return s_tir.renew_defs(function.with_body(body))


def _strips(loop: tirx.For) -> Iterator[tirx.Stmt]:
    lanes = int(loop.annotations[_LANES])

    def vector(start: ir.Expr | int, length: int) -> tirx.Stmt:
        lane = tirx.Var("lane", "int32")
        position = start + lane
        body = tvm_ffi.structural_map(
            loop.body, [(ir.Var, lambda var: position if var.same_as(loop.loop_var) else var)]
        )
        return tirx.For(lane, 0, length, tirx.ForKind.VECTORIZED, body)

    for start, end in pairwise(map(int, loop.annotations[_CUTS])):
        whole, rest = divmod(end - start, lanes)
        if whole:
            strip = tirx.Var("strip", "int32")
            kind = loop.kind if whole > 1 else tirx.ForKind.SERIAL
            yield tirx.For(strip, 0, whole, kind, vector(start + strip * lanes, lanes))
        if rest:
            yield vector(end - rest, rest)
