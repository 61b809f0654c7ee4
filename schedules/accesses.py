"""How a loop's body moves through memory, which decides along which axis it can be vectorized."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, sym, tirx


def variables_in(*nodes: ir.Expr | tirx.Stmt) -> set[ir.Var]:
    return {var for node in nodes for var in tirx.analysis.undefined_vars(node)}


@dataclass(frozen=True)
class Access:
    """A load or a store."""

    buffer: tirx.Buffer
    indices: Sequence[ir.Expr]

    def axis_of(self, var: ir.Var) -> int | None:
        """The one axis whose index depends on `var`, if it grows with it by ones."""
        axes = [axis for axis, index in enumerate(self.indices) if var in variables_in(index)]
        if len(axes) != 1:
            return None
        offset = sym.Analyzer().simplify(self.indices[axes[0]] - var)
        return None if var in variables_in(offset) else axes[0]

    def stride(self, var: ir.Var) -> int | None:
        """The elements from one value of `var` to the next; None if they are not a plain row."""
        if var not in variables_in(*self.indices):
            return 0
        axis = self.axis_of(var)
        return None if axis is None else math.prod(map(int, list(self.buffer.shape)[axis + 1 :]))


def accesses_of(body: tirx.Stmt) -> list[Access]:
    """All but those of tables, which take their index from an element however it was found."""
    found: list[Access] = []
    notes = [
        (ir.TensorLoad, lambda load: found.append(Access(load.source, list(load.indices)))),
        (tirx.BufferStore, lambda store: found.append(Access(store.buffer, list(store.indices)))),
    ]
    tvm_ffi.structural_walk(body, notes)
    positions = variables_in(body)
    return [each for each in found if each.indices[1:] or positions & counted_in(*each.indices)]


def tested_in(body: tirx.Stmt) -> set[ir.Var]:
    """The variables that decide a branch, which all lanes of a vector must take alike."""
    tested: set[ir.Var] = set()

    def note(call: ir.Call) -> None:
        if call.op.name.endswith("if_then_else"):
            tested.update(variables_in(call.args[0]))

    tvm_ffi.structural_walk(body, [(ir.Call, note)])
    return tested


def counted_in(*values: ir.Expr) -> set[ir.Var]:
    """The variables that `values` use other than to find an element."""
    blank = [(ir.TensorLoad, lambda load: tirx.Var("element", load.ty))]
    return variables_in(*(tvm_ffi.structural_map(value, blank, order="pre") for value in values))
