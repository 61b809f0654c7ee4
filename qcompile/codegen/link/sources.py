"""The generated text: a library's description, its header, and the C tables of its plan."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from string import Template

import numpy as np

from qcompile.codegen.link import sizing
from qcompile.codegen.link.c_text import array, braces, counted, place, string
from qcompile.codegen.plan.calls import BlockCopy, NestedRoutine
from qcompile.codegen.plan.depth_first import DepthFirstGroup
from qcompile.codegen.plan.memory import Block
from qcompile.codegen.plan.program import TargetProgram, Variant
from qcompile.codegen.plan.sizes import SizeOperation, SizeTable
from qcompile.codegen.plan.steps import Plan, Routine, Step
from qcompile.errors import CompileError
from qcompile.graph import Extent, Shape, dims
from qcompile.layers import LAYERS_SECTION
from qcompile.runtime import (
    DESCRIPTION_SECTION,
    FORMAT_VERSION,
    SEAL_SECTION,
    Port,
    checksum_of,
    shape_text,
)
from qcompile.support.seal import WEIGHTS_SECTION
from qcompile.targets import Gpu, Profile

C_FOLDER = Path(__file__).parents[1] / "c"
_HALO_UNIT = 16  # QC_HALO_UNIT


def c_prefix(name: str | None, path: Path) -> str:
    """What the C names start with: `name`, or else the file's stem made an identifier."""
    if name is None:
        name = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")
        return name if name[:1].isalpha() else f"model_{name}".rstrip("_")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise CompileError(
            f"the name {name!r} cannot start a C identifier: "
            "use a letter, then letters, digits and underscores"
        )
    return name


def exported_names(prefix: str, target: Profile) -> list[str]:
    """The functions that the header declares."""
    names = ("load", "new_context", "free", "run", "reset", "threads", "level", "inputs")
    sized = ("output_shapes", "run_with_shapes", "least_inputs", "least_outputs")
    own = ["run_on_device"] * isinstance(target, Gpu)
    return [f"{prefix}_{name}" for name in (*names, "outputs", "description", *sized, *own)]


def _on_device(template: str, target: Profile, prefix: str) -> str:
    """The part of a template that only a GPU's library has."""
    return fill(f"cuda/{template}", prefix=prefix) if isinstance(target, Gpu) else ""


def description(
    plans: Sequence[Plan],
    constant_bytes: int,
    target: Profile,
    prefix: str,
    options: Mapping[str, object],
) -> str:
    def described(variant: Variant) -> dict[str, object]:
        ports = [
            port._asdict()
            | {"dtype": port.dtype.name, "shape": [*map(sizing.described_extent, shape)]}
            for port, shape in zip(variant.inputs + variant.outputs, variant.shapes, strict=True)
        ]
        sides = {"inputs": ports[: len(variant.inputs)], "outputs": ports[len(variant.inputs) :]}
        return sides | sizing.described_sizes(variant)

    variants = plans[0].program.variants
    fields = {
        # A board may still have an older runtime.py, which can run whatever has fixed sizes.
        "format_version": FORMAT_VERSION if any(v.variables for v in variants) else 1,
        "name": prefix,
        "target": {"name": target.name, "triple": target.platform_triple},
        "options": dict(options),
        "variants": [described(variant) for variant in variants],
        "constant_bytes": constant_bytes,
        "levels": [
            {
                "name": plan.target.name,
                "requires": plan.target.requires,
                "profile": asdict(plan.target),
                "packed_bytes": plan.packed_bytes,
                "arena_bytes": plan.arena_bytes,
                "thread_bytes": plan.thread_bytes,
                "kernels": len(plan.program.functions),
            }
            for plan in plans
        ],
    }
    return json.dumps(fields | {"crc32": checksum_of(fields)})


def header(program: TargetProgram, target: Profile, prefix: str) -> str:
    summary = []
    for number, variant in enumerate(program.variants):
        summary += [" *", f" * Variant {number}"]
        for side, ports in (("input", variant.inputs), ("output", variant.outputs)):
            summary += [
                f" *   {side} {i}: {string(port.name)}, {port.dtype} {shape_text(port.shape)}"
                for i, port in enumerate(ports)
            ]
    return fill(
        "model.h.in",
        on_device=_on_device("model.h.in", target, prefix),
        prefix=prefix,
        target=string(target.name),
        summary="\n".join(summary),
        types=(C_FOLDER / "types.h").read_text(encoding="utf-8"),
        sizes="\n".join(_size_constants(program.variants, prefix)),
        input_count=len(program.variants[0].inputs),
        output_count=len(program.variants[0].outputs),
        variant_count=len(program.variants),
    )


def _size_constants(variants: Sequence[Variant], prefix: str) -> Iterator[str]:
    """Macros, since a size may not fit an enum."""
    first = variants[0]
    sides = ("input", first.inputs), ("output", first.outputs)
    ports = [(f"{side}{i}", port) for side, own in sides for i, port in enumerate(own)]
    for index, (name, port) in enumerate(ports):
        shapes = [variant.shapes[index] for variant in variants]
        elements = max(dims.greatest(math.prod(shape)) for shape in shapes)
        sizes = {"bytes": elements * port.dtype.itemsize, "elements": elements}
        if len(set(map(len, shapes))) == 1:
            sizes["rank"] = len(shapes[0])
            for axis, extents in enumerate(zip(*shapes, strict=True)):
                sizes[f"dim{axis}"] = max(map(dims.greatest, extents))
        yield from (f"#define {prefix}_{name}_{key} {size}" for key, size in sizes.items())


def is_generated_header(content: bytes) -> bool:
    """Whether it starts as the headers of every release do; see model.h.in."""
    return content.startswith(b"/* The interface of a model that qcompile compiled for ")


def tables(plans: Sequence[Plan], target: Profile, prefix: str) -> str:
    steps: list[str] = []
    levels = [_level(plan, steps) for plan in plans]
    routines = [routine for plan in plans for routine in (plan.load, *plan.runs)]
    stages = filter(None, (step.launch.symbol for routine in routines for step in routine.steps))
    symbols = dict.fromkeys([*stages, *(symbol for plan in plans for symbol, _ in plan.probes)])
    least, greatest = (
        _port_table(plans[0].program.variants, extent) for extent in (dims.least, dims.greatest)
    )
    port_tables = {least: "qc_least_port_table", greatest: "qc_port_table"}
    return fill(
        "model.c.in",
        on_device=_on_device("model.c.in", target, prefix),
        prefix=prefix,
        weights_section=WEIGHTS_SECTION,
        seal_section=SEAL_SECTION,
        section=DESCRIPTION_SECTION,
        layers_section=LAYERS_SECTION,
        stages="\n".join(f"qc_stage {symbol};" for symbol in symbols),
        target=string(target.name),
        steps=array("qc_step", steps),
        step_count=len(steps),
        port_tables="\n".join(
            f"static const qcompile_port *const {name}[] = {text};"
            for text, name in port_tables.items()
        ),
        ports=port_tables[greatest],
        least_ports=port_tables[least],
        levels=array("qc_plan", levels),
        level_count=len(levels),
    )


def fill(template: str, **fields: object) -> str:
    return Template((C_FOLDER / template).read_text(encoding="utf-8")).substitute(fields)


def _level(plan: Plan, steps: list[str]) -> str:
    """Returns the level's `qc_plan` initializer, and appends those of its steps to `steps`."""

    def listed(routine: Routine, variant: Variant | None = None) -> str:
        first = len(steps)
        steps.extend(_step(step, variant, routine.sizes) for step in routine.steps)
        steps.append("{0}")  # an empty step ends a routine
        return braces(first, len(routine.steps))

    def run(variant: Variant, routine: Routine) -> str:
        checks = [braces(place(flag), string(message)) for flag, message in variant.checks]
        return braces(
            listed(routine, variant),
            _copies(variant.copies, routine.sizes),
            counted("qc_check", checks),
            sizing.sizing(variant, routine.sizes),
            counted("qc_flag", [braces(*map(int, pair)) for pair in variant.flags.items()]),
        )

    return braces(
        string(plan.target.name),
        array("char *const", [*map(string, plan.target.requires), "NULL"]),
        listed(plan.load),
        array("qc_variant", map(run, plan.program.variants, plan.runs)),
        plan.packed_bytes,
        braces(plan.load.arena_bytes, plan.load.thread_bytes),
        braces(plan.arena_bytes, plan.thread_bytes),
        plan.arena_bytes - plan.state_bytes,
        _copies(plan.program.resets(), plan.load.sizes),
        array("qc_probe", (braces(*probe) for probe in plan.probes)),
        max(len(routine.sizes) for routine in plan.runs),
        len(plan.program.cells),
    )


def _copies(copies: Iterable[BlockCopy], sizes: SizeTable) -> str:
    entries = [braces(place(x.source), place(x.target), sizes.reference(x.bytes)) for x in copies]
    return counted("qc_copy", entries)


def _nested(nested: NestedRoutine, steps: int, variant: Variant, sizes: SizeTable) -> str:
    flag, wanted = nested.test or (Block(0), False)
    copies = nested.first, nested.entries, nested.stacks, nested.following
    return "&(const qc_nested)" + braces(
        steps,
        sizes.reference(nested.length),
        *map(int, (nested.reverse, nested.test is not None, wanted)),
        place(flag),
        sizing.conditions_on_entry(nested.body, variant, sizes),
        *(braces(_copies(each, sizes)) for each in copies),
    )


def _step(step: Step, variant: Variant | None, sizes: SizeTable) -> str:
    if step.binds:
        assert variant
        return "\n    " + braces(f".count = {sizing.binding(step.binds, variant, sizes)}")
    if step.nests:
        assert variant
        return "\n    " + braces(f".nested = {_nested(*step.nests, variant, sizes)}")
    if not step.launch.symbol:
        return "{0}"
    starts = (_moved(block, step.offsets.get(n, 0), sizes) for n, block in enumerate(step.blocks))
    places = counted("qc_place", [place(block) for block in starts])
    launch, group = step.launch, _depth_first(step.group) if step.group else "NULL"
    extent = sizes.reference(launch.extent)
    return "\n    " + braces(launch.symbol, extent, launch.round, int(step.threads), places, group)


def _moved(block: Block, offset: int, sizes: SizeTable) -> Block:
    if block.slot is None or not offset:
        return replace(block, offset=block.offset + offset)
    return replace(block, slot=sizes.combine(SizeOperation.ADD, [block.slot, sizes.slot(offset)]))


def _depth_first(group: DepthFirstGroup) -> str:
    buffers = list(group.line_buffers.values())
    views = np.stack([buffer.offsets for buffer in buffers], 1)
    return "&(const qc_depth_first)" + braces(
        group.length,
        counted("qc_place", [place(buffer.block) for buffer in buffers]),
        array("qc_range", (braces(*pair) for pair in group.ranges.reshape(-1, 2))),
        array("qc_view", (braces(*view) for view in views.reshape(-1, 3))),
        round(_HALO_UNIT * _halo(group)),
    )


def _halo(group: DepthFirstGroup) -> float:
    """The iterations that a task shares with the one before, in tasks, if the steps cost alike."""
    begins, ends = group.ranges[..., 0], group.ranges[..., 1]
    return float((np.maximum(ends[:-1] - begins[1:], 0).sum(axis=0) / ends[-1]).mean())


def _port_table(variants: Sequence[Variant], extent: Callable[[Extent], int]) -> str:
    """Each variant's ports, with their least or their greatest extents."""

    def entry(port: Port, shape: Shape) -> str:
        sizes = [max(0, extent(each)) for each in shape]
        return braces(
            string(port.name),
            string(port.dtype.name),
            math.prod(sizes) * port.dtype.itemsize,
            counted("int64_t", [str(size) for size in sizes]),
            float(port.scale or 0).hex(),
            port.zero_point or 0,
        )

    ports = (map(entry, [*v.inputs, *v.outputs], v.shapes) for v in variants)
    return braces(*(array("qcompile_port", each) for each in ports))
