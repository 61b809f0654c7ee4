"""What is estimated: a model, and the calls that both runtimes make. The guest reads this too."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np


class PlannedCall(NamedTuple):
    feeds: Mapping[str, np.ndarray]
    title: str = ""  # of its row; a call without one is not counted
    repeated: bool = False  # whether it is made once before, to warm up
    resets: bool = False  # whether the model's state is cleared first
    sizes: Mapping[str, int] = {}  # of the run-time dimensions, for the floor


class RaceTask(NamedTuple):
    model: Path
    library: Path
    calls: list[PlannedCall]
    kind: str = "stateless"  # or "language" or "whisper": how the peer keeps the model's state
    head_size: int = 0  # of a language model
