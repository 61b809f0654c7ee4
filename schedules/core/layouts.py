"""One packed copy of each layer's weights for all variants of a library.

Each variant would choose the template and the panels that suit its own size. Instead the first one
chooses, and the others tile as well as they can around its layout. Their packing kernels are then
equal, and the library runs equal calls at load only once.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class WeightLayout:
    """What a template's packed weights depend on."""

    instruction: str
    pixels: int  # of a register tile that is known to fit with these vectors
    vectors: int
    block: int
    size: int = 0  # the side of Winograd's output tile
    template: str = ""
    paired: bool = False  # whether `vectors` counts halves


class SharedLayouts:
    """The layouts that the variants for one target have chosen so far.

    One variant may use the same weights at several sizes, such as on each level of a feature
    pyramid, and then each use has its own layout.
    """

    def __init__(self) -> None:
        self._earlier: dict[Hashable, list[WeightLayout]] = {}
        self._new: dict[Hashable, list[WeightLayout]] = defaultdict(list)
        self._uses: Counter[Hashable] = Counter()

    def start_variant(self) -> None:
        self._earlier = self._new | self._earlier
        self._new, self._uses = defaultdict(list), Counter()

    def take(self, key: Hashable) -> WeightLayout | None:
        """An earlier variant's layout for the next use of those weights."""
        layouts = self._earlier.get(key)
        self._uses[key] += 1
        return layouts[min(self._uses[key], len(layouts)) - 1] if layouts else None

    def note(self, key: Hashable, layout: WeightLayout) -> None:
        self._new[key].append(layout)


def digest_of(weights: np.ndarray | None) -> bytes:
    return b"" if weights is None else hashlib.sha256(np.ascontiguousarray(weights).data).digest()
