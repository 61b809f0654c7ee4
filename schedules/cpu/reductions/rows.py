"""The template for reductions along the last axis with the elementwise ops between them.

Softmax and layer norm are such groups. A few rows at a time go through all the ops, so no
intermediate tensor leaves the L1 cache. Short rows stay split into planes between the ops.
"""

import math
from functools import partial

import tvm_ffi
from tvm import ir, relax, s_tir, te, tirx
from tvm.s_tir.schedule import SBlockRV

from qcompile.graph import Extent, dims, op_name, operands_of, shape_of
from qcompile.ops import DEFINITIONS
from qcompile.ops.reduction import LONG_ROW
from qcompile.ops.registry import CUTS, compute, read_broadcast
from qcompile.schedules.core.group import Group, is_elementwise
from qcompile.schedules.core.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.cpu import generic
from qcompile.schedules.tir import planes
from qcompile.schedules.tir.loops import divisors, extent_of, power_of_two, unravel
from qcompile.targets import Target

_REDUCTIONS = "relax.sum", "relax.prod", "relax.max", "relax.min"
# A block of short rows is this many vectors long, if some divisor allows it.
_VECTORS_PER_PLANE = 2
_ROWS_PER_BLOCK = 16


def reduces_rows(call: relax.Call) -> bool:
    """Whether a call turns each row of a matrix, or of a stack of them, into one element."""
    if op_name(call) not in _REDUCTIONS:
        return False
    attributes, shape = DEFINITIONS[op_name(call)].arguments(call), shape_of(operands_of(call)[0])
    return (
        bool(attributes.get("keepdims"))
        and shape_of(call) == (*shape[:-1], 1)
        and dims.greatest(shape[-1]) > 1
    )


def lower(group: Group, program: Program) -> Lowered | Declined:
    if not group.op or not reduces_rows(group.calls[group.anchor]):
        return Declined()
    kernel = group.kernel(program, "rows")
    outputs = declare(group, kernel)
    schedule = partial(_schedule, program.target, shape_of(group.operands[0])[-1], len(outputs))
    return Lowered(kernel.call(outputs, schedule), "rows")


def declare(group: Group, kernel: Kernel) -> list[te.Tensor]:
    stages: dict[relax.Var, te.Tensor] = {}
    for var, call in group.calls.items():
        if not is_elementwise(call):
            source = _stage(group, kernel, stages, operands_of(call)[0])
            stages[var] = DEFINITIONS[op_name(call)].expression(source, axis=[1], keepdims=True)
        elif shape_of(var) != shape_of(group.operands[0]):
            continue
        # What a whole row shares is worked out once for it.
        for operand in operands_of(call):
            if operand in group.calls and shape_of(operand) == shape_of(group.anchor):
                _stage(group, kernel, stages, operand)
    return [_stage(group, kernel, stages, result) for result in group.results]


def _stage(
    group: Group, kernel: Kernel, stages: dict[relax.Var, te.Tensor], var: relax.Var
) -> te.Tensor:
    """`var` in memory, as a matrix."""
    leading, width = shape_of(group.operands[0])[:-1], shape_of(var)[-1]
    shape = math.prod(leading), width

    def read(row: ir.Expr, column: ir.Expr, param: relax.Var) -> ir.Expr:
        *own, columns = shape_of(param) or (1,)
        if math.prod(own) in (1, shape[0]):
            return read_broadcast(kernel.read(param, (math.prod(own), columns)), (row, column))
        return read_broadcast(kernel.read(param), (*unravel(row, leading), column))

    def element(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        known = {other: read_broadcast(tensor, (row, column)) for other, tensor in stages.items()}
        return group.evaluate(kernel, var, known, partial(read, row, column))

    if var not in group.calls:
        return kernel.read(var, shape)
    if var not in stages:
        stages[var] = compute(shape, element, f"stage{len(stages)}")
    return stages[var]


def _schedule(target: Target, width: Extent, results: int, sch: s_tir.Schedule) -> None:
    *stages, last = sch.get_child_blocks(sch.get_sblock("root"))
    if results == 1:
        row = sch.get_loops(last)[0]
        rows = extent_of(sch, row)
        short = dims.greatest(width) < LONG_ROW
        block = _rows_per_block(rows, dims.typical(width), short, target)
        if short and dims.is_static(width) and dims.typical(rows) >= max(planes.FEWEST_ROWS, width):
            for stage in stages:
                sch.transform_layout(stage, ("write", 0), lambda row, column: (column, row))
        if not short:
            stages = [stage for stage in stages if not _inlined(sch, stage)]
        outer, _ = sch.split(row, [None, block])
        if dims.is_static(rows, width):
            for stage in reversed(stages):
                sch.compute_at(stage, outer, preserve_unit_loops=True)
        elif stages:  # `compute_at` would bury each extent under minima and maxima
            others = [sch.split(sch.get_loops(stage)[0], [None, block])[0] for stage in stages]
            outer = sch.merge(*others, outer)
        if generic.worth_threads(extent_of(sch, outer) * block * width * len(stages), target):
            sch.parallel(outer)
    for stage in *stages, last:
        generic.schedule_block(sch, stage, target, threaded=results > 1)


def _inlined(sch: s_tir.Schedule, stage: SBlockRV) -> bool:
    """Inlines a plain stage that only a reduction reads, such as the squares of a variance."""
    body, readers = sch.get(stage), sch.get_consumers(stage)
    names: list[tirx.Let] = []  # a reader may load several elements, and no name can be bound twice
    tvm_ffi.structural_walk(body.body, [(tirx.Let, names.append)])
    if body.init is not None or CUTS in body.annotations or names:
        return False
    if len(readers) != 1 or sch.get(readers[0]).init is None:
        return False
    sch.compute_inline(stage)
    return True


def _rows_per_block(rows: Extent, width: int, short: bool, target: Target) -> int:
    """A divisor of a fixed number of rows. With a run-time number, the last block is shorter."""
    if short:
        least = min(dims.typical(rows), _VECTORS_PER_PLANE * target.vector_bytes)
        if not isinstance(rows, int):
            return power_of_two(least)
        return min(size for size in divisors(rows) if size >= least)
    most = min(_ROWS_PER_BLOCK, max(1, target.l1_bytes // (16 * width)))
    if not isinstance(rows, int):
        return power_of_two(min(most, dims.typical(rows)))
    return max(size for size in divisors(rows) if size <= most)
