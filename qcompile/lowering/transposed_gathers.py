"""Turns a gather or a resample along the last axes into one along the first.

    op(x, axis=last) == transpose(op(transpose(x), axis=0))

Vectors then run across the many rows, which all take the same positions, and two transposes by
shuffles cost less than loading each element by itself. Bit-exact.
"""

import math

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import (
    Extent,
    attributes_of,
    dims,
    dtype_of,
    op_name,
    operands_of,
    shape_of,
    value_of,
)
from qcompile.ops.movement import reshaped
from qcompile.passes.rewrite import Rewriter, calls_of, function_pass, rewrite
from qcompile.schedules.core.group import is_elementwise
from qcompile.schedules.cpu.generic import FEWEST_LANES
from qcompile.schedules.cpu.last_axes import runs_in
from qcompile.schedules.cpu.reductions.resized_argmax import POSITIONS
from qcompile.schedules.tir.planes import WIDEST_ROW

_FEWEST_ROWS = 16
_FEWEST_ELEMENTS = 4096
_MOST_BYTES = 2**20  # beyond the cache, the transposes cost more than they save


def transpose_gathers() -> tvm.transform.Pass:
    return function_pass("TransposeGathers", _transpose_gathers)


def _transpose_gathers(function: relax.Function) -> relax.Function:
    ranked: set[relax.Expr] = set()  # a resize before an arg-max has a template of its own
    for var, call in reversed(calls_of(function).items()):
        if op_name(call) in POSITIONS or (var in ranked and is_elementwise(call)):
            ranked.update(operands_of(call))
    return rewrite(
        function, lambda graph, call: None if graph.var in ranked else _rule(graph, call)
    )


def _pays(call: relax.Call, axis: int) -> bool:
    shape, result, positions = shape_of(call.args[0]), shape_of(call), call.args[1]
    if dims.greatest(math.prod(shape[axis + 1 :])) >= FEWEST_LANES:
        return False
    if max(dims.greatest(math.prod(each[axis:])) for each in (shape, result)) <= WIDEST_ROW:
        return False  # such rows are split into planes
    # A gather saves only one load for each element, which is what transposing a wide one costs.
    size = np.dtype(dtype_of(call)).itemsize
    if op_name(call) == "relax.take" and (size > 1 or runs_in(shape, axis, value_of(positions))):
        return False
    elements = dims.typical(math.prod(result))
    return (
        _FEWEST_ELEMENTS <= elements <= _MOST_BYTES // size
        and dims.typical(math.prod(shape[:axis])) >= _FEWEST_ROWS
        and dims.typical(math.prod(shape_of(positions))) >= dims.typical(shape[axis])
    )


def _rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
    if op_name(call) not in ("relax.take", ops.RESAMPLE) or graph.is_constant(call.args[0]):
        return None
    (x, *positions), shape, result = call.args, shape_of(call.args[0]), shape_of(call)
    axis = attributes_of(call)["axis"] % len(shape)
    if not _pays(call, axis):
        return None
    rows, channels = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    given, wanted = math.prod(shape[axis:]), math.prod(result[axis:])

    def transposed(matrix: relax.Expr, *extents: Extent) -> relax.Expr:
        return graph.emit(relax.op.permute_dims(graph.emit(reshaped(matrix, extents)), [1, 0]))

    columns = graph.emit(reshaped(transposed(x, rows, given), (shape[axis], channels * rows)))
    gather = ops.resample if op_name(call) == ops.RESAMPLE else relax.op.take
    gathered = graph.emit(gather(columns, *positions, axis=0))
    return reshaped(transposed(gathered, wanted, rows), result)
