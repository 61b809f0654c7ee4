"""Schedules: the rules that turn a fused group of ops into kernels for a target."""

from qcompile.schedules import contraction, depthwise, generic, rows, winograd
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Lowered, Program

# The first template that does not decline takes a group; the generic rule takes the rest.
TEMPLATES = depthwise.lower, winograd.lower, contraction.lower, rows.lower


def lower_group(group: Group, program: Program) -> Lowered:
    for template in TEMPLATES:
        lowered = template(group, program)
        if isinstance(lowered, Lowered):
            return lowered
    return Lowered(generic.lower(group, program), "generic")
