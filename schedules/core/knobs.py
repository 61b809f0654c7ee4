"""A template's tunable choices.

A template keeps its knobs in a frozen dataclass of integers, booleans and strings, and says

    knobs = program.choose(Space(by_cost(options), {"block": divisors(outputs)}))

once, after its last `Declined` and before it declares a kernel. It gets the default, or what a
tuning record or trial asks for. `program.knobs` is None unless one of those asks, so a template can
decline a group by default and still take it when tuned. Every member of the space must give the
same bits. Records store the names of templates and knobs, so rename a knob only when its meaning
changes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, Generic, TypeVar

Value = int | bool | str
K = TypeVar("K", bound=Any)

BOTH = False, True


@dataclass(frozen=True)
class Choice:
    """A template and its knobs, by name. It may come from a file, so it may be invalid."""

    template: str  # "NAME:INSTRUCTION" offers the template only that one of the dot products
    knobs: Mapping[str, Value]

    @property
    def is_well_formed(self) -> bool:
        """Whether its fields have the types that they declare."""
        named = isinstance(self.template, str) and isinstance(self.knobs, dict)
        return named and all(isinstance(value, Value) for value in self.knobs.values())

    def __hash__(self) -> int:
        return hash((self.template, frozenset(self.knobs.items())))

    def __str__(self) -> str:
        return " ".join([self.template, *(f"{k}={value}" for k, value in self.knobs.items())])


# Tuned choices, keyed by workload and then by the template that takes the group by default, which
# may depend on the weights.
Choices = Mapping[str, Mapping[str, Choice]]


class UnfitError(Exception):
    """A choice is not in its template's space."""


@dataclass(frozen=True)
class Space(Generic[K]):
    """A search space: each of `ranked`, with any values of its `free` knobs that `allows` accepts.

    The free values should reach beyond what the target's profile suggests: it may be wrong.
    """

    ranked: Sequence[K]  # the most promising first, which is the default
    free: Mapping[str, Sequence[Value]] = field(default_factory=dict)  # numbers in rising order
    allows: Callable[[K], bool] = lambda _: True

    @property
    def default(self) -> K:
        return self.ranked[0]

    def __contains__(self, knobs: K) -> bool:
        unlisted = [k for k, value in vars(knobs).items() if value not in self.free.get(k, ())]
        return any(
            all(getattr(option, k) == getattr(knobs, k) for k in unlisted) for option in self.ranked
        ) and (self.allows(knobs) or knobs in self.ranked)

    def member(self, named: Mapping[str, Value]) -> K:
        """The member with those values. Missing knobs keep defaults; unknown ones are ignored."""
        defaults = vars(self.default)
        known = {name: value for name, value in named.items() if name in defaults}
        knobs = replace(self.default, **known)
        if any(type(known[k]) is not type(defaults[k]) for k in known) or knobs not in self:
            raise UnfitError
        return knobs


def by_cost(options: Iterable[tuple[float, K]]) -> list[K]:
    return [knobs for _, knobs in sorted(options, key=itemgetter(0))]
