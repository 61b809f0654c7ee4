"""The weights of a float convolution or matmul, which stay in 16 bits where the model has them so.

Fusion then leaves their `widen_half` in the layer's group, and a kernel widens what it has loaded.
"""

from dataclasses import dataclass

from tvm import ir, relax, tirx

from qcompile import ops
from qcompile.graph import operands_of
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.problem import Problem, problem_of
from qcompile.schedules.cuda.statements import Words


class _BeforeWidening(Group):
    @property
    def operands(self) -> list[relax.Var]:
        x, w = super().operands
        return [x, *operands_of(self.calls[w])]


@dataclass(frozen=True)
class FloatLayer:
    problem: Problem  # whose weights are as they are stored
    kind: str  # "float32", "float16" or "bfloat16"

    def widened(self, stored: ir.Expr) -> ir.Expr:
        """One weight. A 16-bit one is in the low bits."""
        if self.kind == "float16":
            return tirx.call_pure_extern("float32", "widen_float16", stored.astype("int32"))
        if self.kind == "bfloat16":
            return tirx.reinterpret("float32", stored.astype("int32") << 16)
        return stored

    def widened_piece(self, words: Words) -> Words:
        if self.kind == "float32":
            return words
        return [self.widened(half) for word in words for half in (word, word >> 16)]


def float_layer_of(group: Group) -> FloatLayer | None:
    if group.op not in (ops.FLOAT_CONV2D, ops.FLOAT_MATMUL):
        return None
    kind, widening = "float32", group.calls.get(group.operands[1])
    if widening is not None:
        group, kind = _BeforeWidening(group.function, group.arguments), widening.attrs["kind"]
    problem = problem_of(group)
    assert problem is not None
    return FloatLayer(problem, str(kind))
