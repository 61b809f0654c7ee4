"""The template for an arg-max or arg-min over the classes of a resized tensor, which is not stored.

One kernel finds the positions (`strip_ranking.py`), and another widens them and runs the epilogue.
"""

from collections.abc import Mapping
from functools import partial

from tvm import ir, relax

from qcompile import ops
from qcompile.graph import Shape, attributes_of, dims, dtype_of, op_name, operands_of, shape_of
from qcompile.ops.registry import split_operands
from qcompile.schedules.core.group import Group, is_elementwise
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.cpu import generic
from qcompile.schedules.cpu.reductions.strip_ranking import RankingAxes, StripRanking

POSITIONS = "relax.argmax", "relax.argmin"
_FEWEST_COLUMNS = 8


def _axes_of(resample: relax.Call, position: relax.Call) -> RankingAxes | None:
    shape = shape_of(resample)
    rows, classes = (attributes_of(call)["axis"] % len(shape) for call in (resample, position))
    others = [axis for axis in range(len(shape)) if axis not in (rows, classes)]
    if rows == classes or not others:
        return None
    # A strip is copied along the last axis, so that must be one of the three.
    others = others[-1:] if others[-1] == len(shape) - 1 else others
    columns = max(others, key=lambda axis: dims.typical(shape[axis]))
    return (
        RankingAxes(rows, classes, columns)
        if dims.typical(shape[columns]) >= _FEWEST_COLUMNS
        else None
    )


def can_follow(calls: Mapping[relax.Var, relax.Call], position: relax.Call) -> bool:
    """Whether the template takes a group of these calls and then `position`."""
    anchors = [var for var, call in calls.items() if not is_elementwise(call)]
    if op_name(position) not in POSITIONS or len(anchors) != 1:
        return False
    resample = calls[anchors[0]]
    if op_name(resample) != ops.RESAMPLE or not (axes := _axes_of(resample, position)):
        return False
    shape, source = shape_of(resample), shape_of(resample.args[0])
    grows = dims.typical(shape[axes.rows]) >= dims.typical(source[axes.rows])
    if not grows or dtype_of(position.args[0]) == "bool" or dims.least(shape[axes.classes]) < 1:
        return False
    between = [call for call in calls.values() if shape_of(call) == shape and call is not resample]
    outside = (x for call in between for x in operands_of(call) if x not in calls)
    return not any(split_operands(call)[1] for call in between) and all(
        _aligned(shape_of(x), len(shape))[axes.columns] == 1 for x in outside
    )


def _aligned(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def position_in(group: Group) -> relax.Var | None:
    """The arg-max or arg-min of a group that this template takes."""
    found = (var for var, call in group.calls.items() if op_name(call) in POSITIONS)
    return next(found, None) if group.op == ops.RESAMPLE else None


def lower(group: Group, program: Program) -> Lowered | Declined:
    if (position := position_in(group)) is None:
        return Declined()
    call = group.calls[position]
    axes = _axes_of(group.calls[group.anchor], call)
    assert axes is not None
    ranking = StripRanking(group, program, axes, call.args[0], op_name(call) == POSITIONS[0])
    positions = ranking.lower()
    kernel = group.kernel(program, "positions")

    def stored(*index: ir.Expr) -> ir.Expr:
        at = dict(enumerate(index))
        if not attributes_of(call)["keepdims"]:
            at = {axis + (axis >= axes.classes): i for axis, i in at.items()}
        order = *ranking.outer, axes.rows, axes.columns
        return kernel.read(positions)(*(at[axis] for axis in order)).astype("int64")

    outputs = group.finish(kernel, group.shape, stored, anchor_reader=position)
    results = kernel.call(outputs, partial(generic.schedule, program.target))
    return Lowered(results, f"resized {op_name(call).removeprefix('relax.')}")
