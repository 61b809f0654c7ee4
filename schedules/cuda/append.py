"""The template for appending to a cache: a thread writes each new element, into the cache."""

import math

from tvm import ir
from tvm.script.ir_builder import tirx as T

from qcompile.graph import dtype_of, shape_of
from qcompile.graph.dim_expressions import kernel_expression
from qcompile.ops.attention import PAGE
from qcompile.ops.caches import APPEND
from qcompile.ops.serial import procedure, store
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.cpu.attention.append import mark_in_place
from qcompile.schedules.tir.loops import unravel


def lower(group: Group, program: Program) -> Lowered | Declined:
    if group.op != APPEND:
        return Declined()
    kernel, shape = group.kernel(program, "append"), shape_of(group.operands[1])

    def write(_: ir.Var, source: ir.Var, target: ir.Var) -> None:
        with T.parallel(0, kernel_expression(math.prod(shape))) as element:
            row, j, channel = unravel(element, shape)
            at = j + group.attributes["start"]
            index = (at // PAGE, channel, at % PAGE) if len(group.shape) == 4 else (at, channel)
            store(target, row, *index, source[row, j, channel])

    inputs = [kernel.read(operand) for operand in group.operands]
    result = procedure("append", group.shape, inputs, write, dtype_of(group.anchor))
    return Lowered(kernel.call([result], mark_in_place), "append")
