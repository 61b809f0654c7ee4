"""What a library records of each layer. It is compressed, and not mapped when the library runs."""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from qcompile.runtime import LoadError, read_json
from qcompile.support.formulas import ranges_in, typical_size, value_at

LAYERS_SECTION = ".qcompile.layers"


@dataclass(frozen=True)
class Layer:
    """A fused group of ops that runs in every call."""

    tensor: str  # the source's name of its first result
    op: str = ""  # its first op that is not elementwise, or else its first op
    ops: tuple[str, ...] = ()  # all its ops, in order and without repeats
    method: str = ""  # the schedule rule that lowered it
    declined: tuple[str, ...] = ()  # "template: reason" for each earlier rule that declined it
    precision: str = ""  # the type of the operands that it multiplies, or else of its result
    shape: tuple[int, ...] = ()  # of its first result, as stored: images have their channels last
    multiply_adds: int = 0
    moved_bytes: int = 0  # of its operands and results, each once and in the model's width
    scalar: str = ""  # why it is not vectorized; empty if it is
    tuned: bool | None = None  # whether its tuning record fitted; None if it has none
    workload: str = ""  # the key of that record, if it fitted
    repetitions: int = 1  # how often it typically runs in a call, if it is in a loop
    steps: int = 0  # parallel loops, or launches on a GPU
    live_bytes: int = 0  # the most of the arena that is in use while it runs
    # With run-time sizes, `multiply_adds`, `moved_bytes` and `shape` are of the typical ones, and
    # this is a JSON list of their formulas, in that order.
    formulas: str = ""
    # A JSON list with a formula for each step: the iterations that threads can share.
    step_iterations: str = ""

    @property
    def dimensions(self) -> dict[str, range]:
        """The run-time sizes that its figures depend on."""
        return ranges_in(*json.loads(self.formulas or "[]"))

    def at(self, sizes: Mapping[str, int]) -> "Layer":
        """The layer with the figures of these sizes, and of typical ones for any others."""
        if not self.formulas:
            return self
        typical = {name: typical_size(x[0], x[-1]) for name, x in self.dimensions.items()}
        figures = (value_at(each, {**typical, **sizes}) for each in json.loads(self.formulas))
        multiply_adds, moved_bytes, *shape = (max(int(figure), 0) for figure in figures)
        return replace(self, multiply_adds=multiply_adds, moved_bytes=moved_bytes, shape=(*shape,))

    def iterations_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """For each step, at sizes as for `at`. Empty if the library does not record them."""
        formulas = json.loads(self.step_iterations or "[]")
        typical = {name: typical_size(x[0], x[-1]) for name, x in ranges_in(*formulas).items()}
        return tuple(max(int(value_at(each, {**typical, **sizes})), 0) for each in formulas)

    @classmethod
    def from_json(cls, stored: Mapping[str, object]) -> "Layer":
        """Reads a stored layer, and ignores any fields that a later version has added."""
        known = {name: stored[name] for name in cls.__dataclass_fields__ if name in stored}
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in known.items()})  # type: ignore[arg-type]


def encode_layers(levels: Mapping[str, Sequence[Sequence[Layer]]]) -> bytes:
    return zlib.compress(json.dumps(levels, default=asdict).encode(), 9)


def read_layers(library: str | os.PathLike[str]) -> dict[str, list[list[Layer]]]:
    """For each level by name and each variant, the layers in the order in which they run."""
    try:
        return {
            level: [[Layer.from_json(layer) for layer in layers] for layers in variants]
            for level, variants in read_json(library, LAYERS_SECTION, zlib.decompress).items()
        }
    except (zlib.error, AttributeError, TypeError):
        raise LoadError(f"{library}: the library is truncated or damaged") from None
