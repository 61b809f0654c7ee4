"""The generated text: a library's description, its header, and the C tables of its plan."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from string import Template

from qcompile.codegen.memory import Block
from qcompile.codegen.plan import Plan, Routine, Step
from qcompile.codegen.program import Program, Variant
from qcompile.errors import CompileError
from qcompile.runtime import DESCRIPTION_SECTION, FORMAT_VERSION, Port
from qcompile.targets import Target

C_FOLDER = Path(__file__).parent / "c"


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


def exported_names(prefix: str) -> list[str]:
    """The functions that the header declares."""
    names = ("load", "new_context", "free", "run", "reset", "threads", "inputs", "outputs")
    return [f"{prefix}_{name}" for name in (*names, "description")]


def description(
    program: Program, plan: Plan, target: Target, prefix: str, options: Mapping[str, object]
) -> str:
    def described(ports: list[Port]) -> list[dict[str, object]]:
        return [asdict(port) | {"dtype": port.dtype.name} for port in ports]

    return json.dumps(
        {
            "format_version": FORMAT_VERSION,
            "name": prefix,
            "target": {"name": target.name, "triple": target.triple, "requires": target.requires},
            "options": dict(options),
            "variants": [
                {"inputs": described(variant.inputs), "outputs": described(variant.outputs)}
                for variant in program.variants
            ],
            "sizes": {
                "constant_bytes": plan.constant_bytes,
                "packed_bytes": plan.packed_bytes,
                "arena_bytes": plan.arena_bytes,
                "thread_bytes": plan.thread_bytes,
                "kernels": len(program.functions),
            },
        }
    )


def header(program: Program, target: Target, prefix: str) -> str:
    summary = []
    for number, variant in enumerate(program.variants):
        summary += [" *", f" * Variant {number}"]
        for side, ports in (("input", variant.inputs), ("output", variant.outputs)):
            summary += [
                f" *   {side} {i}: {_string(port.name)}, {port.dtype} {list(port.shape)}"
                for i, port in enumerate(ports)
            ]
    return _fill(
        "model.h.in",
        prefix=prefix,
        target=_string(target.name),
        summary="\n".join(summary),
        types=(C_FOLDER / "types.h").read_text(encoding="utf-8"),
        input_count=len(program.variants[0].inputs),
        output_count=len(program.variants[0].outputs),
        variant_count=len(program.variants),
    )


def tables(program: Program, plan: Plan, target: Target, prefix: str) -> str:
    steps = [step for routine in (plan.load, *plan.runs) for step in routine.steps]
    symbols = dict.fromkeys(step.launch.symbol for step in steps)
    first, variants = len(plan.load.steps), []
    for variant, routine in zip(program.variants, plan.runs):
        variants.append(_variant(variant, _routine(routine, first)))
        first += len(routine.steps)
    return _fill(
        "model.c.in",
        prefix=prefix,
        section=DESCRIPTION_SECTION,
        stages="\n".join(f"qc_stage {symbol};" for symbol in symbols),
        target=_string(target.name),
        features=_array("char *const", [*map(_string, target.requires), "NULL"]),
        steps=_array("qc_step", map(_step, steps)),
        step_count=len(steps),
        load=_routine(plan.load, 0),
        variants=_array("qc_variant", variants),
        packed_bytes=plan.packed_bytes,
        arena_bytes=plan.arena_bytes,
        thread_bytes=plan.thread_bytes,
        load_arena_bytes=plan.load.arena_bytes,
        load_thread_bytes=plan.load.thread_bytes,
    )


def _fill(template: str, **fields: object) -> str:
    return Template((C_FOLDER / template).read_text(encoding="utf-8")).substitute(fields)


def _variant(variant: Variant, routine: str) -> str:
    ports = _array("qcompile_port", map(_port, [*variant.inputs, *variant.outputs]))
    copies = [_braces(_place(source), _place(to), to.size) for source, to in variant.copies]
    checks = [_braces(_place(flag), _string(message)) for flag, message in variant.checks]
    return _braces(routine, ports, _counted("qc_copy", copies), _counted("qc_check", checks))


def _routine(routine: Routine, first: int) -> str:
    return _braces(first, len(routine.steps))


def _step(step: Step) -> str:
    places = _counted("qc_place", [_place(block) for block in step.blocks])
    return "\n    " + _braces(step.launch.symbol, step.launch.extent, step.launch.round, places)


def _place(block: Block) -> str:
    return _braces(block.offset, int(block.space))


def _port(port: Port) -> str:
    return _braces(
        _string(port.name),
        _string(port.dtype.name),
        math.prod(port.shape) * port.dtype.itemsize,
        _counted("int64_t", [str(extent) for extent in port.shape]),
        float(port.scale or 0).hex(),
        port.zero_point or 0,
    )


def _braces(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _array(element: str, items: Iterable[str]) -> str:
    items = list(items)
    return f"(const {element}[]){_braces(*items)}" if items else "NULL"


def _counted(element: str, items: Sequence[str]) -> str:
    return f"{len(items)}, {_array(element, items)}"


def _string(text: str) -> str:
    """A C literal that is also safe in a comment: no quote, trigraph or asterisk is left in it."""
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?*' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return '"' + "".join(escaped) + '"'
