"""Turns each fused group into calls of kernels that are scheduled for one target."""

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from qcompile.errors import internal_errors
from qcompile.graph import (
    GraphBuilder,
    bindings_of,
    constant,
    dtype_of,
    has_run_time_size,
    operands_of,
    results_of,
    shape_of,
    value_of,
    with_operands,
)
from qcompile.graph.bodies import repetitions_of
from qcompile.layers import Layer
from qcompile.lowering.layer_facts import THREADS, describe_group, with_layers
from qcompile.reporting.progress import progress
from qcompile.schedules import RULES, lower_group
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Program
from qcompile.schedules.core.knobs import Choices
from qcompile.schedules.core.layouts import SharedLayouts
from qcompile.schedules.core.workload import workload_of
from qcompile.targets import Target

# Larger constants count as equal only if they are the same object.
_COMPARED_BYTES = 2**16


def lower_groups(
    target: Target,
    threads: int,
    layers: list[Layer],
    choices: Choices | None = None,
    layouts: SharedLayouts | None = None,
) -> tvm.transform.Pass:
    """The pass for `target`, whose defaults suit `threads` threads. It appends to `layers`.

    The variants of one library share their `layouts`.
    """

    @tvm.transform.module_pass(opt_level=0, name="LowerGroups")
    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        program = Program(target, threads, layouts=layouts)
        if layouts is not None:
            layouts.start_variant()
        lowerings = _Lowerings(program, choices or {})
        lowered = {}
        for name, repetitions in repetitions_of(module).items():
            lowerings.repetitions = repetitions
            lowered[name] = lower(module, module[name], program, lowerings)
        return tvm.IRModule({**program.functions, **lowered})

    def lower(
        module: tvm.IRModule, main: relax.Function, program: Program, lowerings: _Lowerings
    ) -> relax.Function:
        program.builder = GraphBuilder()
        program.builder.params, varying = list(main.params), set(main.params)
        lowered: dict[relax.Expr, relax.Expr] = {}
        for var, value in progress("scheduling", list(bindings_of(main))):
            program.builder.name = var.name
            operands = [lowered.get(operand, operand) for operand in operands_of(value)]
            if varying.intersection(operands_of(value)) or _has_run_time_size(value, module):
                varying.add(var)
            if isinstance(value, relax.TupleGetItem):
                lowered[var] = operands[0][value.index]
            elif isinstance(value, relax.Call) and isinstance(value.op, ir.GlobalVar):
                noted = layers if var in varying else None
                with internal_errors("scheduling", var.name):
                    lowered[var] = lowerings.lower(module[value.op], operands, noted)
            elif isinstance(value, relax.Call):
                lowered[var] = program.builder.emit(with_operands(value, operands))
        results = [lowered.get(result, result) for result in results_of(main)]
        entry = program.builder.function(results, main.attrs).with_attr(THREADS, threads)
        return with_layers(entry, lowerings.layer_of)

    return run


class _Lowerings:
    """Lowers equal groups with equal constants once, such as those of an unrolled loop."""

    def __init__(self, program: Program, choices: Choices) -> None:
        self._program = program
        self._choices = choices
        self.repetitions = 1  # of the function that is being lowered
        self.layer_of: dict[relax.Expr, Layer] = {}
        self._known: dict[Hashable, tuple[relax.Function, Layer]] = {}

    def lower(
        self, function: relax.Function, arguments: list[relax.Expr], layers: list[Layer] | None
    ) -> list[relax.Expr]:
        """Appends to `layers`, which is None for a group that runs at load."""
        results = results_of(function)
        if not math.prod(shape_of(results[0])):
            return [constant(np.empty(shape_of(result), dtype_of(result))) for result in results]
        # TVM takes functions to be equal if they differ only in their shape variables.
        shapes = tuple(map(shape_of, arguments))
        in_call, layers = layers is not None, [] if layers is None else layers
        key = tvm_ffi.StructuralKey(function), shapes, tuple(map(_content, arguments)), in_call
        if key not in self._known:
            self._known[key] = self._outlined(function, arguments, in_call)
        calls, layer = self._known[key]
        layers.append(replace(layer, tensor=results[0].name, repetitions=self.repetitions))
        values = dict(
            zip(calls.params, (x for x in arguments if isinstance(x, relax.Var)), strict=True)
        )
        for var, value in bindings_of(calls):
            if not isinstance(value, relax.Tuple):
                operands = [values.get(operand, operand) for operand in operands_of(value)]
                values[var] = self._program.builder.emit(with_operands(value, operands))
                self.layer_of[values[var]] = layers[-1]
        return [values.get(result, result) for result in results_of(calls)]

    def _outlined(
        self, function: relax.Function, arguments: list[relax.Expr], in_call: bool
    ) -> tuple[relax.Function, Layer]:
        """The group's kernel calls, as a function of the arguments that are not literal."""
        program = replace(self._program, builder=GraphBuilder(), in_call=in_call)
        inner = [
            program.builder.input(x.name, shape_of(x), dtype_of(x))
            if isinstance(x, relax.Var)
            else x
            for x in arguments
        ]
        group = Group(function, dict(zip(function.params, inner, strict=True)))
        lowered = lower_group(group, program, self._choices)
        views = [
            program.view(x, shape_of(old))
            for x, old in zip(lowered.results, group.results, strict=True)
        ]
        slow = RULES[type(program.target)].slow_reason(group, program.target)
        layer = replace(
            describe_group(function),
            method=lowered.method,
            declined=lowered.declined,
            scalar=slow,
            tuned=lowered.tuned,
            workload=workload_of(group) if lowered.tuned else "",
        )
        return program.builder.function(views), layer


def _has_run_time_size(value: relax.Expr, module: tvm.IRModule) -> bool:
    if isinstance(value, relax.Call) and isinstance(value.op, ir.GlobalVar):
        return any(has_run_time_size(call) for _, call in bindings_of(module[value.op]))
    return has_run_time_size(value)


def _content(argument: relax.Expr) -> Hashable:
    value = value_of(argument)
    if value is None:
        return None
    return value.tobytes() if value.nbytes <= _COMPARED_BYTES else argument
