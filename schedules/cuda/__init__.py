"""The rules for NVIDIA GPUs."""

import math

from qcompile import ops
from qcompile.graph import dims, shape_of
from qcompile.schedules.core.group import Group
from qcompile.schedules.cuda import (
    append,
    attention,
    blockwise,
    depthwise,
    dp4a,
    float_gemm,
    generic,
    min_max,
    quantize_blocks,
    ranking,
    rows,
    tensor_cores,
)
from qcompile.targets import Target

__all__ = ["TEMPLATES", "generic", "slow_reason"]

# Tuning records store these names. "extremes" is the min/max reduction.
TEMPLATES = {
    "depthwise": depthwise.lower,
    "tensor_cores": tensor_cores.lower,
    "dp4a": dp4a.lower,
    "float_gemm": float_gemm.lower,
    "block_matmul": blockwise.lower,
    "quantize_blocks": quantize_blocks.lower,
    "extremes": min_max.lower,
    "rows": rows.lower,
    "attention": attention.lower,
    "ranking": ranking.lower,
    "append": append.lower,
}

_REDUCTIONS = tuple(f"relax.{name}" for name in ("sum", "prod", "max", "min", "argmax", "argmin"))
_LONG_REDUCTION = 2**15


def slow_reason(group: Group, _: Target) -> str:
    """Why the group is slow, for the compile report; empty if it has a fast kernel."""
    if group.op in (ops.SCATTER, ops.CUMULATE, ops.ALIGN_REGIONS):
        return "it has loops of its own, which few threads share"
    if group.op in _REDUCTIONS and min_max.reducer_of(group) is None:
        given, kept = (
            dims.typical(math.prod(shape_of(x))) for x in (group.operands[0], group.anchor)
        )
        if given >= _LONG_REDUCTION * kept:
            return "it reduces many elements in a fixed order, which few threads share"
    return ""
