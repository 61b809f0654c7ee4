"""What the tuner decides for a model as a whole. No setting changes a bit of the results."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from qcompile.layers import Layer
from qcompile.runtime import MOST_THREADS
from qcompile.schedules.core.knobs import Choice, Choices
from qcompile.targets import Target
from qcompile.targets.reading import CACHE_BYTES

# Which threads work on a step: all, those on the fastest kind of core, or the caller alone.
STEP_THREADS = "all", "fast", "one"

_MOST_TASKS_PER_THREAD = 1024


@dataclass(frozen=True)
class DepthFirstRule:
    """How layers are tiled depth-first; see codegen/plan/depth_first.py."""

    cache_bytes: int  # the cache that a group must fit; 0 turns the tiling off
    tasks_per_thread: int = 8  # the fewest; with more, each task has fewer rows
    eager: bool = False  # whether to ignore the cost of rows that two threads both compute


@dataclass(frozen=True)
class ModelSettings:
    """The default settings are those of a compile without records."""

    # What the cost models assume, in place of the profile's caches and `compile`'s thread count.
    l1_bytes: int | None = None
    l2_bytes: int | None = None
    threads: int | None = None
    layers: Choices = field(default_factory=dict)
    depth_first: Mapping[str, DepthFirstRule] = field(default_factory=dict)  # by `label_of`
    step_threads: Mapping[str, str] = field(default_factory=dict)  # by the step's label

    def applied_to(self, target: Target) -> Target:
        """The target as the cost models are to see it."""
        l1_bytes, l2_bytes = self.l1_bytes or target.l1_bytes, self.l2_bytes or target.l2_bytes
        return replace(target, l1_bytes=l1_bytes, l2_bytes=l2_bytes)

    def rule_for(self, layer: Layer, target: Target) -> DepthFirstRule:
        usual = DepthFirstRule(self.l2_bytes or target.l2_bytes)
        return self.depth_first.get(label_of(layer), usual) if self.depth_first else usual

    def as_data(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    @classmethod
    def from_data(cls, stored: Any) -> "ModelSettings":
        """Reads untrusted JSON. Raises `TypeError` or `ValueError` unless it is whole and valid."""
        given = cls(**stored)
        layers = {
            workload: {default: Choice(**choice) for default, choice in dict(own).items()}
            for workload, own in dict(stored.get("layers", {})).items()
        }
        depth_first = dict(stored.get("depth_first", {}))
        rules = {label: DepthFirstRule(**rule) for label, rule in depth_first.items()}
        step_threads = dict(given.step_threads)
        caches = given.l1_bytes, given.l2_bytes
        if not (
            all(size is None or _is_within(size, *CACHE_BYTES) for size in caches)
            and (given.threads is None or _is_within(given.threads, 1, MOST_THREADS))
            and all(choice.is_well_formed for own in layers.values() for choice in own.values())
            and all(map(_is_valid, rules.values()))
            and all(each in STEP_THREADS for each in step_threads.values())
        ):
            raise ValueError
        return replace(given, layers=layers, depth_first=rules, step_threads=step_threads)


def label_of(layer: Layer) -> str:
    """Names a layer within its model. The shape tells a library's variants apart."""
    return f"{layer.tensor} {list(layer.shape)}"


def _is_valid(rule: DepthFirstRule) -> bool:
    return (
        _is_within(rule.cache_bytes, 0, CACHE_BYTES[1])
        and _is_within(rule.tasks_per_thread, 1, _MOST_TASKS_PER_THREAD)
        and type(rule.eager) is bool
    )


def _is_within(number: object, lowest: int, highest: int) -> bool:
    return type(number) is int and lowest <= number <= highest
