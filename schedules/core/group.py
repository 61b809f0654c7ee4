"""A fused group of ops, as the schedule rules see it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tvm import ir, relax, te

from qcompile.graph import (
    Shape,
    bindings_of,
    constant,
    dtype_of,
    op_name,
    operands_of,
    results_of,
    shape_of,
    value_of,
)
from qcompile.ops import DEFINITIONS
from qcompile.ops.registry import compute, read_broadcast, split_operands
from qcompile.ops.rounding import let
from qcompile.schedules.core.kernel import Kernel, Program

Index = Sequence[ir.Expr]


def is_elementwise(call: relax.Expr) -> bool:
    return op_name(call) in DEFINITIONS and DEFINITIONS[op_name(call)].element is not None


@dataclass(frozen=True)
class Group:
    """At most one op that is not elementwise, the anchor, and the elementwise ops around it.

    The ops after the anchor are its epilogue. All results have one shape, which is the anchor's.
    Only a group that reduces rows may have more such ops, and results of either shape. A resample
    may go on with an arg-max, whose shape the results then have.
    """

    function: relax.Function
    arguments: Mapping[relax.Var, relax.Expr]  # what the calling graph passes for each parameter

    @cached_property
    def calls(self) -> dict[relax.Var, relax.Call]:
        return {var: call for var, call in bindings_of(self.function) if op_name(call)}

    @cached_property
    def results(self) -> list[relax.Var]:
        return results_of(self.function)

    @cached_property
    def anchor(self) -> relax.Var | None:
        return next((var for var, call in self.calls.items() if not is_elementwise(call)), None)

    @property
    def op(self) -> str:
        """The anchor's op; empty if there is no anchor."""
        return op_name(self.calls.get(self.anchor))

    @property
    def attributes(self) -> dict[str, Any]:
        return DEFINITIONS[self.op].arguments(self.calls[self.anchor])

    @property
    def operands(self) -> list[relax.Var]:
        return operands_of(self.calls[self.anchor])

    @property
    def shape(self) -> Shape:
        return shape_of(self.results[0])

    @property
    def mapped_params(self) -> list[relax.Var]:
        """The parameters that elementwise ops broadcast, as opposed to index like a table."""
        calls = filter(is_elementwise, self.calls.values())
        return [t for call in calls for t in split_operands(call)[0] if t not in self.calls]

    def known_value(self, param: relax.Var) -> np.ndarray | None:
        """A parameter's data, if it is a constant."""
        return value_of(self.arguments[param]) if param in self.arguments else None

    def kernel(self, program: Program, name: str) -> Kernel:
        return Kernel(program, name, self.arguments)

    def tensor(self, kernel: Kernel, var: relax.Var) -> te.Tensor:
        """The plain tensor expression of a parameter or of a call's result."""
        if var not in self.calls:
            return kernel.read(var)
        call = self.calls[var]
        definition = DEFINITIONS[op_name(call)]
        operands = (self.tensor(kernel, operand) for operand in operands_of(call))
        arguments = definition.arguments(call)
        if op_name(call) == "relax.nn.pad" and len(self.calls) > 1:
            # TVM would fold a literal through the epilogue, by rules that are not the machine's:
            # it refuses to wrap a negative integer to unsigned, or to divide by zero.
            fill = constant([arguments["pad_value"]], dtype_of(var))
            arguments["pad_value"] = kernel.read(fill)(0)
        return definition.expression(*operands, **arguments)

    def finish(
        self,
        kernel: Kernel,
        view: Shape,
        anchor: Callable[..., ir.Expr] | None,
        locate: Callable[..., Index] = lambda *i: i,
        reshape: Callable[[Shape], Shape] = lambda shape: shape,
        anchor_reader: relax.Var | None = None,
    ) -> list[te.Tensor]:
        """Declares the epilogue: the results, as tensors of shape `view` named result0, result1...

        At an index of the view, `anchor` gives the anchor's value, and `locate` the index at which
        to read the other operands, whose shapes go through `reshape` first. If `anchor_reader` is
        set, `anchor` gives the value of that call instead, which must be the anchor's only reader.
        """
        finished: dict[relax.Var, te.Tensor] = {}

        def element(*i: ir.Expr) -> ir.Expr:
            known = {var: tensor(*i) for var, tensor in finished.items()}
            if anchor is not None:
                known[self.anchor if anchor_reader is None else anchor_reader] = anchor(*i)
            return self.evaluate(
                kernel,
                self.results[len(finished)],
                known,
                lambda var: read_broadcast(kernel.read(var, reshape(shape_of(var))), locate(*i)),
            )

        for n, result in enumerate(self.results):
            finished[result] = compute(view, element, f"result{n}")
        return list(finished.values())

    def evaluate(
        self,
        kernel: Kernel,
        result: relax.Var,
        known: dict[relax.Var, ir.Expr],
        read: Callable[[relax.Var], ir.Expr],
    ) -> ir.Expr:
        """One element of `result`, from the elements of the `known` calls and the parameters.

        A call with several readers appears in the expression once.
        """
        readers = Counter([result])
        for var, call in reversed(self.calls.items()):
            if readers[var] and var not in known:
                readers.update(operands_of(call))

        def value(var: relax.Var, named: dict[relax.Var, ir.Expr]) -> ir.Expr:
            if var in named:
                return named[var]
            if var not in self.calls:
                return read(var)
            call = self.calls[var]
            definition, (mapped, whole) = DEFINITIONS[op_name(call)], split_operands(call)
            assert definition.element is not None
            return definition.element(
                *(value(operand, named) for operand in mapped),
                *map(kernel.read, whole),
                **definition.arguments(call),
            )

        def nest(shared: list[relax.Var], named: dict[relax.Var, ir.Expr]) -> ir.Expr:
            if not shared:
                return value(result, named)
            first, *rest = shared
            return let(value(first, named), lambda name: nest(rest, named | {first: name}))

        return nest([var for var in self.calls if readers[var] > 1], known)
