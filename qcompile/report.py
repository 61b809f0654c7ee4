"""What `compile` tells its user."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import tvm

from qcompile.graph import bindings_of, op_name
from qcompile.passes.input_stats import InputStats
from qcompile.passes.layer_facts import multiply_adds_of
from qcompile.text import in_bytes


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

    def __str__(self) -> str:
        text = f"used by {self.used} of {self.layers} layers"
        if self.unfit:
            text += f", and out of date for {self.unfit}"
        if self.runs and not self.used + self.unfit:
            runs = (f"{target!r} with --threads {threads}" for target, threads in self.runs)
            text += f"; the file is for {', '.join(runs)}"
        return text


@dataclass(frozen=True)
class Report:
    library: str
    header: str
    target: str
    levels: tuple[str, ...]  # best first; loading takes the first that the CPU runs
    integer_multiply_adds: int  # of convolutions and matrix products, over all input shapes
    float_multiply_adds: int
    float_layers: tuple[Remark, ...]
    fake_quants: tuple[Remark, ...]  # those that did not become integers
    integer_layers: tuple[Remark, ...]  # those that `dequantize` did not make float
    input_stats: tuple[InputStats, ...]
    scalar_layers: tuple[Remark, ...]
    library_bytes: int
    arena_bytes: int  # of a context with one thread
    packed_bytes: int  # the weights as the kernels read them, made at load
    kernels: int
    seconds: float
    caveat: str = ""  # about the target
    records: RecordUse | None = None

    @property
    def integer_share(self) -> float | None:
        """The share of multiply-adds that are in integers; None if there are none at all."""
        total = self.integer_multiply_adds + self.float_multiply_adds
        return self.integer_multiply_adds / total if total else None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"integer_share": self.integer_share}

    def __str__(self) -> str:
        lines = [
            f"{self.library} and {self.header}, for {self.target}, in {self.seconds:.1f} s",
            *([f"  levels         {', '.join(self.levels)}"] if self.levels[1:] else []),
            *([f"  caveat         {self.caveat}"] if self.caveat else []),
            f"  multiply-adds  {self._multiply_adds()}",
            *([f"  records        {self.records}"] if self.records else []),
            f"  library        {in_bytes(self.library_bytes)}, {self.kernels} kernels",
            f"  memory         {in_bytes(self.arena_bytes)} arena, "
            f"{in_bytes(self.packed_bytes)} packed weights",
            *(
                f"  input          {s.name!r}: mean {s.mean:.9g}, std {s.std:.9g}"
                for s in self.input_stats
            ),
            *_listing("left in float", self.float_layers),
            *_listing("left as fake-quant", self.fake_quants),
            *_listing("left in integers", self.integer_layers),
            *_listing("not vectorized", self.scalar_layers),
        ]
        return "\n".join(lines)

    def _multiply_adds(self) -> str:
        if self.integer_share is None:
            return "none"
        total = self.integer_multiply_adds + self.float_multiply_adds
        # Rounded down, so that 100% means all of them.
        return f"{total:,}, {math.floor(1000 * self.integer_share) / 10:g}% in integers"


def multiply_adds(modules: Sequence[tvm.IRModule], conv: str, matmul: str) -> int:
    """The products in all calls of one kind of convolution and of matrix product."""
    bindings = (binding for module in modules for binding in bindings_of(module["main"]))
    return sum(multiply_adds_of(*each) for each in bindings if op_name(each[1]) in (conv, matmul))


def _listing(title: str, remarks: Sequence[Remark]) -> Iterator[str]:
    if remarks:
        yield f"  {title}:"
    for remark in remarks:
        yield f"    {remark.tensor!r}: {remark.reason}"
