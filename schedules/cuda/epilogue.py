"""How a kernel finds the operands of its epilogue, and runs that if it is written as TIR."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import ir, relax

from qcompile.graph import Shape, dtype_of, shape_of
from qcompile.ops.registry import read_broadcast
from qcompile.ops.serial import Position, store
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Kernel
from qcompile.schedules.cpu.epilogue import by_flat_pixel, index_of


def by_pixel(group: Group) -> Callable[[Shape], Shape]:
    """Reshapes an operand for `pixel_index`, so that most need no division by run-time sizes."""
    return partial(by_flat_pixel, result=group.shape)


def pixel_index(group: Group, pixel: ir.Expr, channel: ir.Expr) -> list[ir.Expr]:
    return [pixel, *index_of(group, pixel, channel)]


@dataclass(frozen=True)
class Epilogue:
    """A group's results as matrices, with a row for each pixel."""

    group: Group
    kernel: Kernel
    results: Sequence[ir.Var]

    @staticmethod
    def types(group: Group) -> list[tuple[Shape, str]]:
        shape = math.prod(group.shape[:-1]), group.shape[-1]
        return [(shape, dtype_of(result)) for result in group.results]

    def operand(self, number: int, *index: Position) -> ir.Expr:
        """An element of one of the anchor's operands, which the group may compute as it goes."""
        group, kernel = self.group, self.kernel
        return group.evaluate(
            kernel, group.operands[number], {}, lambda x: read_broadcast(kernel.read(x), index)
        )

    def store(self, pixel: ir.Expr, channel: ir.Expr, value: ir.Expr) -> None:
        """Stores an element of each result, given the anchor's."""
        group, index = self.group, pixel_index(self.group, pixel, channel)

        def read(x: relax.Var) -> ir.Expr:
            return read_broadcast(self.kernel.read(x, by_pixel(group)(shape_of(x))), index)

        for buffer, result in zip(self.results, group.results, strict=True):
            element = group.evaluate(self.kernel, result, {group.anchor: value}, read)
            store(buffer, pixel, channel, element)
