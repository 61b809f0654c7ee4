"""The instructions that a target profile may name."""

from dataclasses import replace

from qcompile.schedules import arm, x86
from qcompile.schedules.core.dot import Dot, float_dot
from qcompile.targets import Gpu, Target

DOTS = {dot.name: dot for dot in (*x86.DOTS, *arm.DOTS)}


def dots_for(target: Target, dtype: str) -> list[Dot]:
    """The target's instructions for operands of `dtype`, best first."""
    if dtype == "float32":
        return [float_dot(target.vector_bytes // 4)]
    dots = [DOTS[name] for name in target.instructions if not DOTS[name].int16_products]
    # Of two with equal depth, the one that takes the input's type as it is saves a copy.
    return sorted(dots, key=lambda dot: (dot.depth, dot.x_type) != (dots[0].depth, dtype))


def int16_accumulating_dots(target: Target) -> list[Dot]:
    """The target's instructions that accumulate in int16, best first. Not all weights suit them."""
    return [DOTS[name] for name in target.instructions if DOTS[name].int16_products]


def with_only(target: Target, instruction: str) -> Target:
    """The target with just that one of its instructions, and a general one if it is not general."""
    general = target.instructions[:1] if DOTS[instruction].int16_products else ()
    return replace(target, instructions=(*general, instruction))


def best_byte_type(target: Target) -> str:
    """The type of activations that the target multiplies with no change."""
    signed = (DOTS[name].x_type == "int8" for name in target.instructions)
    return "int8" if isinstance(target, Gpu) or any(signed) else "uint8"
