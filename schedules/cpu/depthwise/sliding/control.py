"""Statements that keep LLVM from lifting and interleaving until it runs out of registers.

It knows nothing of register pressure when it lifts a load out of a loop, and too little when it
orders a long basic block.
"""

from collections.abc import Callable
from itertools import count

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.ops.rounding import f32, fenced
from qcompile.ops.serial import Position, held, when


def buffer_at(address: ir.Expr, dtype: str) -> ir.Var:
    """A flat buffer that starts at `address`."""
    buffer = tirx.decl_buffer([2**30], dtype, "view", layout=None)
    data = ir.Call(ir.Op.get("tirx.reinterpret"), [address], ret_ty=buffer.data.ty)
    T.add_to_parent(tirx.DeclBuffer(buffer, data=data))
    return buffer


def buffer_from(element: ir.TensorLoad, *, reloaded: bool) -> ir.Var:
    """The buffer from `element` on. If it is `reloaded`, its loads stay inside their loop."""
    address = tirx.address_of(element)
    if reloaded:  # this intrinsic hides the address, and costs no instruction
        address = tirx.call_llvm_intrin("handle", "llvm.launder.invariant.group", address)
    return buffer_at(address, str(element.ty))


def _hidden(number: int) -> ir.Expr:
    """A constant that LLVM does not know."""
    return held(fenced(f32(number)).astype("int32"))


def unrolled_loop(extent: Position, factor: int, body: Callable[[Position], None]) -> None:
    """A loop with `factor` copies of its body. Each has an exit, and so is a basic block."""
    if not isinstance(extent, int):
        end = held(extent)
    elif extent > 1:
        factor, end = min(factor, extent), _hidden(extent)
    else:
        body(0)
        return
    with T.serial(0, (end + factor - 1) // factor) as step:
        for n in range(factor):
            if n:
                with when(step * factor + n >= end):
                    T.evaluate(tirx.break_loop())
            body(step * factor + n)


class BlockEnds:
    """Ends basic blocks by branches that are never taken."""

    def __init__(self) -> None:
        self._one, self._others = _hidden(1), count(2)

    def end_block(self) -> None:
        with when(tirx.EQ(self._one, next(self._others))):
            T.evaluate(tirx.call_llvm_intrin("void", "llvm.trap"))
