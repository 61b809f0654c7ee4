"""Takes an arg-max or arg-min before a nearest-neighbour resize, which then moves positions.

    argmax(f(take(x, indices, a)), c) == take(argmax(f(x), c), indices, a)

where a is not c, the take enlarges x, and f is any chain of elementwise ops whose other operands do
not vary along a. Nothing else may read the enlarged tensors. Bit-exact.
"""

import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import attributes_of, dims, op_name, operands_of, shape_of, with_operands
from qcompile.ops.registry import split_operands
from qcompile.passes.analysis import axes
from qcompile.passes.rewrite import Rewriter, function_pass, readers_of, rewrite, typical_size_of


def hoist_argmax() -> tvm.transform.Pass:
    return function_pass("HoistArgmax", _hoist)


def _hoist(function: relax.Function) -> relax.Function:
    shared = {x for x, readers in readers_of(function).items() if len(readers) > 1}

    def rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
        if op_name(call) not in ("relax.argmax", "relax.argmin") or len(axes.axes_of(call)) != 1:
            return None
        x, (classes,), takes = call.args[0], axes.axes_of(call), []
        while found := _before_take(graph, x, classes, shared):
            x, take = found
            takes.append(take)
        if not takes:
            return None
        # Positions are moved in a narrow type, and widened by the kernel of the last take.
        narrow = "uint8" if dims.greatest(shape_of(x)[classes]) <= 256 else "int32"
        y = graph.emit(relax.op.astype(graph.emit(with_operands(call, [x])), narrow))
        for take in reversed(takes):
            (axis,) = axes.axes_of(take)
            axis -= axis > classes and not attributes_of(call)["keepdims"]
            y = graph.emit(relax.op.take(y, take.args[1], axis=axis))
        return relax.op.astype(y, "int64")

    return rewrite(function, rule)


def _before_take(
    graph: Rewriter, x: relax.Expr, classes: int, shared: set[relax.Expr]
) -> tuple[relax.Expr, relax.Call] | None:
    """`x` as it would be without the last take before it, and that take."""
    chain, rank = [], len(shape_of(x))
    while x not in shared and op_name(call := graph.producer(x)):
        if not ops.DEFINITIONS[op_name(call)].element:
            break
        whole = [each for each in split_operands(call)[0] if shape_of(each) == shape_of(x)]
        if len(whole) != 1:
            return None
        chain.append((call, x := whole[0]))
    if x in shared or not (taken := graph.match(x, axes.TAKE)):
        return None
    take = graph.producer(x)
    (axis,), (y, indices) = axes.axes_of(take), taken
    others = (t for call, own in chain for t in split_operands(call)[0] if t != own)
    if axis == classes or len(shape_of(indices)) != 1 or typical_size_of(y) >= typical_size_of(x):
        return None
    if any(axes.aligned_shape(t, rank)[axis] != 1 for t in others):
        return None
    for call, own in reversed(chain):
        y = graph.emit(with_operands(call, [y if t == own else t for t in operands_of(call)]))
    return y, take
