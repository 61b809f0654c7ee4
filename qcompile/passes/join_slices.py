"""Joins the slices that a concat puts side by side again, as YOLO's blocks do after a split.

    concat(x[a:b], x[b:c], y) == concat(x[a:c], y)

along the concat's axis. If that is all of x, its producer can write it in place. Bit-exact.
"""

import tvm
from tvm import relax

from qcompile.graph import op_name, operands_of, shape_of
from qcompile.ops.movement import run_of, sliced, slices_of
from qcompile.passes.analysis import axes
from qcompile.passes.rewrite import Rewriter, rebuilt, rule_pass


def join_slices() -> tvm.transform.Pass:
    return rule_pass("JoinSlices", _rule)


def _rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
    if op_name(call) != axes.CONCAT:
        return None
    (axis,), (first, *others) = axes.axes_of(call), operands_of(call)
    parts = [first]
    for part in others:
        before, own = (_run_of(graph, each, axis) for each in (parts[-1], part))
        if before and own and before[0].same_as(own[0]) and before[1].stop == own[1].start:
            kept = [run_of(extent) for extent in shape_of(own[0])]
            kept[axis] = range(before[1].start, own[1].stop)
            parts[-1] = graph.emit(sliced(own[0], kept))
        else:
            parts.append(part)
    if len(parts) > len(others):
        return None
    return rebuilt(call, relax.Tuple(parts)) if parts[1:] else parts[0]


def _run_of(graph: Rewriter, x: relax.Expr, axis: int) -> tuple[relax.Expr, range] | None:
    """The tensor that `x` is a slice of, and the positions, if they are one run along that axis."""
    if not (source := graph.match(x, "relax.strided_slice")):
        return None
    kept, shape = slices_of(graph.producer(x)), shape_of(source[0])
    whole = all(n == axis or own == run_of(shape[n]) for n, own in enumerate(kept))
    run = kept[axis]
    return (source[0], run) if whole and isinstance(run, range) and run and run.step == 1 else None
