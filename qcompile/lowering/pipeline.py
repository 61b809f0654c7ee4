"""The order of the passes that need a target."""

import tvm

from qcompile.layers import Layer
from qcompile.lowering.byte_types import prefer_bytes
from qcompile.lowering.float_conversions import avoid_conversions
from qcompile.lowering.fuse import fuse_cpu_groups, fuse_groups
from qcompile.lowering.lower import lower_groups
from qcompile.passes.short_roundings import shorten_roundings
from qcompile.schedules.core.knobs import Choices
from qcompile.schedules.core.layouts import SharedLayouts
from qcompile.schedules.cpu.instructions import best_byte_type
from qcompile.targets import Gpu, Target


def lower(
    graph: tvm.IRModule,
    target: Target,
    threads: int,
    layers: list[Layer],
    choices: Choices | None = None,
    layouts: SharedLayouts | None = None,
) -> tvm.IRModule:
    """Lowers an optimized graph to calls of scheduled kernels, and appends to `layers`."""
    return lower_groups(target, threads, layers, choices, layouts)(fuse(graph, target))


def fuse(graph: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Prepares an optimized graph for the target, and fuses its ops into groups to schedule."""
    graph = shorten_roundings()(prefer_bytes(best_byte_type(target))(graph))
    if isinstance(target, Gpu):
        return fuse_groups(graph)
    if target.architecture != "x86_64":
        graph = avoid_conversions()(graph)
    return fuse_cpu_groups(graph)
