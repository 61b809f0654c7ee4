"""Turns each fused group into calls of kernels that are scheduled for one target."""

import math
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import ir, relax

from qcompile.graph import (
    bindings_of,
    constant,
    dtype_of,
    operands_of,
    results_of,
    shape_of,
    with_operands,
)
from qcompile.schedules import lower_group
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Program
from qcompile.schedules.scalar_paths import scalar_reason
from qcompile.targets import Target


@dataclass(frozen=True)
class Layer:
    """How a group that runs in every call is computed."""

    tensor: str
    method: str
    scalar: str  # why it is not vectorized; empty if it is


def lower_groups(target: Target, threads: int, layers: list[Layer]) -> tvm.transform.Pass:
    """The pass for `target`, whose defaults suit `threads` threads. It appends to `layers`."""

    @tvm.transform.module_pass(opt_level=0, name="LowerGroups")
    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        main, program = module["main"], Program(target, threads)
        program.builder.params = list(main.params)
        varying = set(main.params)
        lowered: dict[relax.Expr, relax.Expr] = {}
        for var, value in bindings_of(main):
            program.builder.name = var.name
            operands = [lowered.get(operand, operand) for operand in operands_of(value)]
            if varying.intersection(operands_of(value)):
                varying.add(var)
            if isinstance(value, relax.TupleGetItem):
                lowered[var] = operands[0][value.index]
            elif isinstance(value, relax.Call) and isinstance(value.op, ir.GlobalVar):
                function = module[value.op]
                group = Group(function, dict(zip(function.params, operands)))
                lowered[var] = _lower(group, program, layers if var in varying else [])
            elif isinstance(value, relax.Call):
                lowered[var] = program.builder.emit(with_operands(value, operands))
        results = [lowered.get(result, result) for result in results_of(main)]
        entry = program.builder.function(results, main.attrs)
        return tvm.IRModule({**program.functions, "main": entry})

    return run


def _lower(group: Group, program: Program, layers: list[Layer]) -> list[relax.Expr]:
    if not math.prod(group.shape):
        return [constant(np.empty(group.shape, dtype_of(result))) for result in group.results]
    lowered = lower_group(group, program)
    layers.append(Layer(group.results[0].name, lowered.method, scalar_reason(group)))
    return [program.view(new, shape_of(old)) for new, old in zip(lowered.results, group.results)]
