"""What `compile` tells its user."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import tvm

from qcompile.graph import bindings_of, dims, dtype_of, shape_of, signature_of
from qcompile.graph.bodies import UNFIT_BRANCH, repetitions_of
from qcompile.graph.size_advice import allowed_sizes, passing_sizes
from qcompile.lowering.layer_facts import multiply_adds_of
from qcompile.passes.analysis.input_stats import InputStats
from qcompile.passes.attention import NAME as FUSE_ATTENTION
from qcompile.passes.dequantize import NAME as DEQUANTIZE
from qcompile.passes.fake_quant_to_integer import NAME as FAKE_QUANT_TO_INTEGER
from qcompile.passes.integer_products import NAME as INTEGER_PRODUCTS
from qcompile.passes.rewrite import Refusal
from qcompile.reporting.text import counted, in_bytes

# The text lists no more layers that have one reason. The JSON has them all.
_MOST_ALIKE = 8


@dataclass(frozen=True)
class Remark:
    """A layer, by the name of the tensor that it computes, and why it is on a slow path."""

    tensor: str
    reason: str


@dataclass(frozen=True)
class RecordUse:
    """What became of a file of tuning records. Layers are counted over all levels and shapes."""

    layers: int
    used: int
    unfit: int  # layers that kept their default, as their record no longer fits the template
    runs: tuple[tuple[str, int], ...]  # the targets and thread counts that the file has
    whole_model: bool  # whether the file has settings that were measured on this very model

    def __str__(self) -> str:
        text = f"used by {self.used} of {self.layers} layers"
        if self.unfit:
            text += f", and out of date for {self.unfit}"
        if self.whole_model:
            return f"{text}; tuned as a whole model"
        text += "; this model was not tuned as a whole, with these options"
        if self.runs and not self.used + self.unfit:
            runs = (f"{target!r} with --threads {threads}" for target, threads in self.runs)
            text += f"; the file is for {', '.join(runs)}"
        return text


@dataclass(frozen=True)
class Precision:
    """How much of a model is in integers, which is the same on every target."""

    integer_multiply_adds: int  # of convolutions and matmuls, over all input shapes
    float_multiply_adds: int
    float_layers: tuple[Remark, ...]
    fake_quants: tuple[Remark, ...]  # those that did not become integers
    integer_layers: tuple[Remark, ...]  # those that `dequantize` did not make float
    unfused_attention: tuple[Remark, ...]

    @property
    def integer_share(self) -> float | None:
        """The share of multiply-adds that are in integers; None if there are none at all."""
        total = self.integer_multiply_adds + self.float_multiply_adds
        return self.integer_multiply_adds / total if total else None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"integer_share": self.integer_share}

    def share_line(self) -> str:
        if self.integer_share is None:
            return "  multiply-adds  none"
        total = self.integer_multiply_adds + self.float_multiply_adds
        # Rounded down, so that 100% means all of them.
        percent = math.floor(1000 * self.integer_share) / 10
        return f"  multiply-adds  {total:,}, {percent:g}% in integers"

    def remark_lines(self) -> Iterator[str]:
        yield from _listing("left in float", self.float_layers)
        yield from _listing("left as fake-quant", self.fake_quants)
        yield from _listing("left in integers", self.integer_layers)
        yield from _listing("attention not fused", self.unfused_attention)


@dataclass(frozen=True)
class Report(Precision):
    library: str
    header: str
    target: str
    levels: tuple[str, ...]  # best first; loading takes the first that the CPU runs
    input_stats: tuple[InputStats, ...]
    scalar_layers: tuple[Remark, ...]
    library_bytes: int
    arena_bytes: int  # of a context with one thread
    packed_bytes: int  # the weights as the kernels read them, made at load
    kernels: int
    seconds: float
    caveat: str = ""  # about the target
    records: RecordUse | None = None
    unfit_branches: tuple[str, ...] = ()  # why a call that takes each of them fails
    size_limits: tuple[str, ...] = ()  # for each range of which the graph takes only a part
    frame_inputs: tuple[str, ...] = ()  # the inputs that `pixels` made take frames

    def __str__(self) -> str:
        lines = [
            f"{self.library} and {self.header}, for {self.target}, in {self.seconds:.1f} s",
            *([f"  levels         {', '.join(self.levels)}"] if self.levels[1:] else []),
            *([f"  caveat         {self.caveat}"] if self.caveat else []),
            self.share_line(),
            *([f"  records        {self.records}"] if self.records else []),
            f"  library        {in_bytes(self.library_bytes)}, {counted(self.kernels, 'kernel')}",
            f"  memory         {in_bytes(self.arena_bytes)} arena, "
            f"{in_bytes(self.packed_bytes)} packed weights",
            *(
                f"  input          {s.name!r}: mean {s.mean:.9g}, std {s.std:.9g}"
                for s in self.input_stats
            ),
            *(f"  input          {name!r} takes uint8 frames" for name in self.frame_inputs),
            *(f"  sizes          {limit}" for limit in self.size_limits),
            *(f"  unfit branch   {reason}" for reason in self.unfit_branches),
            *self.remark_lines(),
            *_listing("not vectorized", self.scalar_layers),
        ]
        return "\n".join(lines)


def unfit_branches_of(graphs: Sequence[tvm.IRModule]) -> tuple[str, ...]:
    checks = dict.fromkeys(check for graph in graphs for check in signature_of(graph).checks)
    return tuple(x.removeprefix(UNFIT_BRANCH) for x in checks if x.startswith(UNFIT_BRANCH))


def size_limits_of(graphs: Sequence[tvm.IRModule]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(limit for graph in graphs for limit in _size_limits(graph)))


def _size_limits(graph: tvm.IRModule) -> Iterator[str]:
    """The sizes that each range allows, with the condition that refuses the most."""
    conditions = signature_of(graph).conditions
    extents = (extent for param in graph["main"].params for extent in shape_of(param))
    for variable in dims.variables_of(*extents):
        flags = ((each, passing_sizes(variable, each)) for each in conditions)
        counts = {
            each.place: passes.sum()
            for each, passes in flags
            if passes is not None and not passes.all()
        }
        if counts:
            allowed = allowed_sizes(variable, conditions) or f"not every {variable} fits"
            yield f"{allowed}: {min(counts, key=counts.__getitem__)}"


def precision_of(graphs: Sequence[tvm.IRModule], refusals: Sequence[Refusal]) -> Precision:
    """Summarizes optimized graphs and what their passes refused."""

    def remarks(rewrite: str) -> tuple[Remark, ...]:
        own = (Remark(each.tensor, each.reason) for each in refusals if each.rewrite == rewrite)
        return tuple(dict.fromkeys(own))

    return Precision(
        integer_multiply_adds=_multiply_adds(graphs, in_float=False),
        float_multiply_adds=_multiply_adds(graphs, in_float=True),
        float_layers=remarks(INTEGER_PRODUCTS),
        fake_quants=remarks(FAKE_QUANT_TO_INTEGER),
        integer_layers=remarks(DEQUANTIZE),
        unfused_attention=remarks(FUSE_ATTENTION),
    )


def _multiply_adds(modules: Sequence[tvm.IRModule], in_float: bool) -> int:
    """Counts the multiply-adds of the layers whose activations are float, or of the others."""
    return sum(
        times * count
        for module in modules
        for name, times in repetitions_of(module).items()
        for var, call in bindings_of(module[name])
        if (count := multiply_adds_of(var, call))
        and (dtype_of(call.args[0]) == "float32") == in_float
    )


def _listing(title: str, remarks: Sequence[Remark]) -> Iterator[str]:
    if remarks:
        yield f"  {title}:"
    for reason in dict.fromkeys(remark.reason for remark in remarks):
        tensors = [remark.tensor for remark in remarks if remark.reason == reason]
        shown = tensors if len(tensors) <= _MOST_ALIKE else tensors[:1]
        yield from (f"    {tensor!r}: {reason}" for tensor in shown)
        if more := len(tensors) - len(shown):
            yield f"    and {more} more, for the same reason"
