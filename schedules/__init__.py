"""Schedules: the rules that turn a fused group of ops into kernels for a target."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tvm import relax

from qcompile.graph import shape_of
from qcompile.schedules import cuda
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.core.knobs import Choice, Choices, UnfitError
from qcompile.schedules.core.layouts import digest_of
from qcompile.schedules.core.problem import problem_of
from qcompile.schedules.core.workload import workload_of
from qcompile.schedules.cpu import attention, depthwise, last_axes, views, winograd
from qcompile.schedules.cpu.attention import append
from qcompile.schedules.cpu.blockwise import activations, matmul
from qcompile.schedules.cpu.depthwise import sliding
from qcompile.schedules.cpu.gemm import contraction, int16_accumulation
from qcompile.schedules.cpu.instructions import with_only
from qcompile.schedules.cpu.reductions import min_max, resized_argmax, rows
from qcompile.schedules.cpu.scalar_paths import scalar_reason
from qcompile.targets import Gpu, Target


@dataclass(frozen=True)
class Rules:
    """The first template that does not decline takes a group; the generic rule takes the rest."""

    templates: Mapping[str, Callable[[Group, Program], Lowered | Declined]]
    generic: Callable[[Group, Program], Sequence[relax.Expr]]
    slow_reason: Callable[[Group, Target], str]  # why a group is slow; empty if it is not


# Tuning records store these names. "short_sums" is 16-bit accumulation, and "extremes" is the
# min/max reduction.
TEMPLATES = {
    "sliding_depthwise": sliding.lower,
    "depthwise": depthwise.lower,
    "winograd": winograd.lower,
    "short_sums": int16_accumulation.lower,
    "contraction": contraction.lower,
    "block_matmul": matmul.lower,
    "quantize_blocks": activations.lower,
    "extremes": min_max.lower,
    "rows": rows.lower,
    "resized_argmax": resized_argmax.lower,
    "attention": attention.lower,
    "append": append.lower,
    "views": views.lower,
}

# Whether these take a group depends on the values of its weights, which a workload leaves out.
_CHOSEN_BY_WEIGHTS = {"winograd", "short_sums"}

RULES = {
    Target: Rules(TEMPLATES, last_axes.lower, scalar_reason),
    Gpu: Rules(cuda.TEMPLATES, cuda.generic.lower, cuda.slow_reason),
}


def lower_group(group: Group, program: Program, choices: Choices | None = None) -> Lowered:
    own = choices.get(workload_of(group), {}) if choices else {}
    key = None if program.layouts is None else _weights_of(group)
    if program.layouts is None or key is None:
        return _first_to_take(group, program, own)[1]
    # A tuning record was measured with its own layout, so it keeps that.
    shared = program.layouts.take(key)
    name, lowered = _first_to_take(group, replace(program, layout=None if own else shared), own)
    if lowered.layout is not None:
        program.layouts.note(key, replace(lowered.layout, template=name))
    return lowered


def _weights_of(group: Group) -> Hashable:
    """A key that identifies a convolution or a matmul across variants; None for other groups."""
    if (problem := problem_of(group)) is None:
        return None
    weights, window = group.operands[1], replace(problem.geometry.window, padding=(0, 0, 0, 0))
    kind = problem.x_type, problem.w_type, problem.geometry.groups, window, shape_of(weights)
    return kind, digest_of(group.known_value(weights))


def _first_to_take(
    group: Group, program: Program, own: Mapping[str, Choice]
) -> tuple[str, Lowered]:
    """The template that takes the group, and its answer. `own` has the group's tuning records."""
    rules = RULES[type(program.target)]
    names = list(rules.templates)
    declined: tuple[str, ...] = ()
    for name in names[names.index(program.layout.template) if program.layout else 0 :]:
        if name in own:
            with suppress(UnfitError):
                tuned = replace(lower_as(own[name], group, program), tuned=True)
                # Other variants could not follow a layout for an instruction of its own.
                shares = own[name].template in rules.templates
                return own[name].template, tuned if shares else replace(tuned, layout=None)
        lowered = rules.templates[name](group, program)
        if isinstance(lowered, Lowered):
            return name, replace(lowered, tuned=_unused(own, name), declined=declined)
        if lowered.reason:
            declined += (f"{name}: {lowered.reason}",)
    lowered = Lowered(rules.generic(group, program), "generic", declined=declined)
    return "", replace(lowered, tuned=_unused(own, ""))


def _unused(own: Mapping[str, Choice], default: str) -> bool | None:
    """`tuned` for a group that keeps its default: False if a record was meant for it, else None.

    A record for another default is out of date, unless other weights could explain it.
    """
    meant = (name == default or not {name, default} & _CHOSEN_BY_WEIGHTS for name in own)
    return False if any(meant) else None


def lower_as(choice: Choice, group: Group, program: Program) -> Lowered:
    """Raises `UnfitError` unless the chosen template takes the group, with those knobs."""
    name, _, instruction = choice.template.partition(":")
    template = RULES[type(program.target)].templates.get(name)
    if instruction:
        if instruction not in program.target.instructions:
            raise UnfitError
        program = replace(program, target=with_only(program.target, instruction))
    try:
        lowered = template(group, replace(program, knobs=choice.knobs)) if template else None
    except RuntimeError as error:  # TVM's, for knobs that are in the space but cannot be scheduled
        raise UnfitError(error) from error
    if not isinstance(lowered, Lowered):
        raise UnfitError
    return lowered
