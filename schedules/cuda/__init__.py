"""The rules for NVIDIA GPUs."""

from qcompile import ops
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


def slow_reason(group: Group, _: Target) -> str:
    """Why the group is slow, for the compile report; empty if it has a fast kernel."""
    if group.op in (ops.SCATTER, ops.CUMULATE, ops.ALIGN_REGIONS):
        return "it has loops of its own, which few threads share"
    return ""
