"""Wraps one layer as a model of its own, which finds the caches much as it does in the whole model.

A layer that is called again and again finds its weights in the nearest cache, which favors the
wrong schedules. So each call first evicts them, by reading as much other memory as the model would.
Then the threads write the layer's inputs, as the layer before would. Neither part is timed.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.devices import random_inputs
from qcompile.graph import GraphBuilder, constant, dims, dtype_of, shape_of, value_of
from qcompile.runtime import Port
from qcompile.schedules import lower_as, lower_group
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Program
from qcompile.schedules.core.knobs import Choice
from qcompile.tuning.tasks import TuningTask, dimensions_of

TIMED_LAYER = "timed"  # the tensor name that tells the layer under test from the rest

_MOST_SWEPT_BYTES = 2**22  # more than the private caches of a few cores
_LINE_WORDS = 16  # int32 values in a cache line


class LayerHarness:
    def __init__(self, task: TuningTask, model_bytes: int) -> None:
        self._task = task
        self._lines = min(model_bytes, _MOST_SWEPT_BYTES) // (4 * _LINE_WORDS) + 1
        self._program = Program(task.setup.assumed, task.setup.compile_threads)

    def module(self, choice: Choice) -> tvm.IRModule:
        """Raises `UnfitError` if the choice cannot be scheduled."""
        group, builder = self._task.group, GraphBuilder()
        program = replace(self._program, builder=builder)
        # What does not depend on an input would run once, at load. So a zero is passed from the
        # input through the sweep to the copies, which also makes them run in that order.
        zero = builder.input("zero", (), "int32")
        for n, dimension in enumerate(dimensions_of(group)):  # a call gives sizes by its shapes
            builder.input(f"size{n}", (dims.of_factor(dimension),), "uint8")
        broadcast = partial(relax.op.broadcast_to, shape=(self._lines, _LINE_WORDS))
        memory = _lowered(program, broadcast, constant(0, "int32"))
        swept = _lowered(program, partial(relax.op.take, axis=1), memory, zero)
        zero = _lowered(program, partial(relax.op.take, axis=0), swept, zero)

        arguments = dict(group.arguments)
        unknown = [param for param, x in arguments.items() if value_of(x) is None]
        ports = [Port(str(n), self._shape(p), np.dtype(dtype_of(p))) for n, p in enumerate(unknown)]
        for param, data in zip(unknown, random_inputs(ports).values(), strict=True):
            index = zero if param in self._task.varying else constant(0, "int32")
            rows = constant(data.reshape(1, -1))
            copy = _lowered(program, partial(relax.op.take, axis=0), rows, index)
            if not dims.is_static(size := math.prod(shape_of(param))):
                # The data has the size that is measured, and the indices of `take` are clamped.
                places = _lowered(program, partial(ops.arange, size, "int32"))
                copy = _lowered(program, partial(relax.op.take, axis=0), copy, places)
            arguments[param] = program.view(copy, shape_of(param))

        builder.name = TIMED_LAYER
        results = lower_as(choice, Group(group.function, arguments), program).results
        main = builder.module({str(n): result for n, result in enumerate(results)})["main"]
        return tvm.IRModule({**program.functions, "main": main})

    def _shape(self, tensor: relax.Var) -> tuple[int, ...]:
        extents = shape_of(tensor)
        return tuple(
            x if isinstance(x, int) else max(dims.value_at(x, self._task.sizes), 1) for x in extents
        )


def _lowered(program: Program, op: partial[relax.Expr], *operands: relax.Expr) -> relax.Expr:
    """Adds `op(*operands)` to `program`, as a kernel with its default schedule."""
    builder = GraphBuilder()
    params = [builder.input(str(n), shape_of(x), dtype_of(x)) for n, x in enumerate(operands)]
    group = Group(builder.function([op(*params)]), dict(zip(params, operands, strict=True)))
    return program.view(lower_group(group, program).results[0], group.shape)
