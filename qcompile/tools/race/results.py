"""A race's results. They are made to be sent on, so they hold no host, user or folder."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from qcompile.devices.hardware import Hardware
from qcompile.errors import one_line


@dataclass(frozen=True)
class RaceRow:
    model: str  # the file's name
    shapes: tuple[tuple[int, ...], ...]  # of the inputs
    threads: int
    ms: float
    peer: str  # the runtime and its version, or else why there is no time of one
    peer_ms: float | None = None
    difference: float | None = None  # the largest one, as a share of its output's range

    @property
    def speedup(self) -> float | None:
        return self.peer_ms and self.peer_ms / self.ms

    def cells(self) -> tuple[str, ...]:
        shapes = ", ".join("x".join(map(str, shape)) or "scalar" for shape in self.shapes)
        name = one_line(self.model).replace("|", r"\|")
        own = name, shapes, str(self.threads), _milliseconds(self.ms), self.peer
        if self.peer_ms is None or self.difference is None:
            return *own, "", "", ""
        outputs = f"within {100 * self.difference:.2g}%" if self.difference else "equal"
        outputs = outputs if self.difference < 1 else "unlike"
        return *own, _milliseconds(self.peer_ms), f"{self.speedup:.2f}", outputs


@dataclass(frozen=True)
class RaceTable:
    hardware: Hardware
    version: str  # qcompile's
    python: str  # the version of the device's, if it has a peer
    target: str
    tuned: bool  # whether tuning records applied to any model
    rows: tuple[RaceRow, ...]

    def as_dict(self) -> dict[str, Any]:
        result = asdict(self)
        for stored, row in zip(result["rows"], self.rows, strict=True):
            stored["speedup"] = row.speedup
            if row.difference == math.inf:  # which JSON cannot hold
                stored["difference"] = 1.0
        return result

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        machine, python = self.hardware, f", Python {self.python}" * bool(self.python)
        yield f"- Board: {machine.board or 'unnamed'}"
        yield f"- Cores: {', '.join(map(str, machine.cores))}"
        system = f"{machine.architecture}, Linux {machine.kernel}, {machine.platform}"
        yield f"- System: {system}{python}"
        yield f"- qcompile {self.version} for {self.target}, {'tuned' if self.tuned else 'untuned'}"
        yield ""
        titles = "Model", "Inputs", "Threads", "qcompile, ms", "Peer", "Peer, ms", "Speed-up"
        rows = [(*titles, "Outputs"), *(row.cells() for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, tuple("-" * width for width in widths))
        for cells in rows:
            yield f"| {' | '.join(map(str.ljust, cells, widths))} |"
        if len(speedups := [row.speedup for row in self.rows if row.speedup]) > 1:
            mean, least = statistics.geometric_mean(speedups), min(speedups)
            yield f"\nThe speed-ups' geometric mean is {mean:.2f}, and the least {least:.2f}."
        if any(row.difference for row in self.rows):
            yield (
                "\nOutputs are compared on noise, where single rounding steps grow large; "
                "`qcompile verify` judges them."
            )


def _milliseconds(ms: float) -> str:
    return f"{ms:.3g}" if ms < 100 else f"{ms:.0f}"
