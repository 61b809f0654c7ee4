"""The order of the passes that need a target."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import tvm

from qcompile.graph import dims, shape_of
from qcompile.layers import Layer
from qcompile.lowering.byte_types import prefer_bytes
from qcompile.lowering.float_conversions import avoid_conversions
from qcompile.lowering.fuse import fuse_cpu_groups, fuse_groups
from qcompile.lowering.input_divisions import avoid_input_divisions
from qcompile.lowering.layer_facts import SETTINGS
from qcompile.lowering.lower import lower_groups
from qcompile.lowering.operand_facts import mark_operand_facts
from qcompile.lowering.transposed_gathers import transpose_gathers
from qcompile.passes.short_roundings import shorten_roundings
from qcompile.schedules.core.knobs import Choices
from qcompile.schedules.core.layouts import SharedLayouts
from qcompile.schedules.core.settings import ModelSettings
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


def lower_variants(
    graphs: Sequence[tvm.IRModule],
    target: Target,
    settings: ModelSettings,
    layers: list[Layer],
    around: Callable[[int], AbstractContextManager[object]] = nullcontext,
) -> list[tvm.IRModule]:
    """Lowers a library's variants, each within `around(its number)`, and appends to `layers`."""
    assert settings.threads
    assumed, lowered = settings.applied_to(target), {}
    layouts = SharedLayouts() if graphs[1:] else None
    # The largest variant goes first, since the layout of the weights matters most to it.
    for n in sorted(range(len(graphs)), key=lambda n: -_input_elements(graphs[n])):
        with around(n):
            module = lower(graphs[n], assumed, settings.threads, layers, settings.layers, layouts)
        lowered[n] = with_settings(module, settings)
    return [lowered[n] for n in range(len(graphs))]


def with_settings(lowered: tvm.IRModule, settings: ModelSettings) -> tvm.IRModule:
    """The module with the settings that its steps are to be planned by."""
    module, stored = lowered.clone(), json.dumps(replace(settings, layers={}).as_data())
    module["main"] = module["main"].with_attr(SETTINGS, stored)
    return module


def _input_elements(graph: tvm.IRModule) -> int:
    return sum(dims.typical(math.prod(shape_of(param))) for param in graph["main"].params)


def fuse(graph: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Prepares an optimized graph for the target, and fuses its ops into groups to schedule."""
    graph = shorten_roundings()(prefer_bytes(best_byte_type(target))(graph))
    if isinstance(target, Gpu):
        return fuse_groups(graph)
    if target.architecture == "aarch64" or "fma" in target.requires:
        graph = avoid_input_divisions()(graph)
    graph = mark_operand_facts(target)(avoid_conversions(target)(graph))
    return fuse_cpu_groups(transpose_gathers()(graph))
