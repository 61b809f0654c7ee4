"""The run-time extents of states, which the context keeps beside them; see c/core/carried.c."""

from dataclasses import dataclass

from qcompile.graph import dims
from qcompile.graph.signature import CarriedSize


@dataclass(frozen=True)
class CarriedCell:
    """Where the context keeps one extent. It is in the host's memory, even if the state is not."""

    size: CarriedSize
    index: int
    is_given: bool  # whether an input has this extent too, such as a batch size

    @property
    def starts_as_given(self) -> bool:
        """Whether a first call may choose it. An extent that changes starts at its least."""
        return self.is_given and self.size.following == dims.of_factor(self.size.variable)
