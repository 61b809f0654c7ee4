"""How far one tensor is from another, in steps of its quantization."""

from dataclasses import dataclass, field

import numpy as np

from qcompile.runtime import Port


@dataclass(frozen=True)
class Difference:
    """Over all samples. Sizes are in real values, not in codes."""

    tensor: str
    largest: float
    steps: float | None  # `largest` in steps; None for floats that lie on no grid
    relative: float  # `largest` over the largest magnitude that was expected
    rms: float  # the root mean square of the difference, over that of the expected values
    differing: float  # the share of the elements that differ at all
    top1: float | None  # the share of rows with the same best class, if the tensor has classes


@dataclass
class Tally:
    """A `Difference` in the making."""

    tensor: str
    step: float | None
    scores: bool = True  # as against indices, among which none is best
    largest: float = 0
    relative: float = 0
    _sums: np.ndarray = field(default_factory=lambda: np.zeros(6))

    @np.errstate(all="ignore")
    def add(self, found: np.ndarray, expected: np.ndarray, rows: int | None = None) -> float:
        """Takes real values, of which only `rows` count for top-1. Returns their `relative`."""
        if found.shape != expected.shape:
            found = np.full(expected.shape, np.inf)
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        distance = np.where(same, 0, np.nan_to_num(np.abs(found - expected), nan=np.inf))
        finite = expected[np.isfinite(expected)]
        largest, size = float(distance.max(initial=0)), np.abs(finite).max(initial=0)
        relative = largest and float(largest / size)
        self.largest, self.relative = max(self.largest, largest), max(self.relative, relative)
        agreeing = self._agreeing(found, expected)[: rows if self.scores else 0]
        squares = np.square(distance).sum(), np.square(finite).sum()
        self._sums += *squares, np.count_nonzero(distance), same.size, agreeing.sum(), len(agreeing)
        return relative

    @np.errstate(all="ignore")
    def result(self) -> Difference:
        noise, signal, differing, elements, agreeing, rows = self._sums
        return Difference(
            tensor=self.tensor,
            largest=self.largest,
            steps=None if self.step is None else float(f"{self.largest / self.step:.6g}"),
            relative=self.relative,
            rms=float(noise and np.sqrt(noise / signal)),
            differing=float(differing and differing / elements),
            top1=float(agreeing / rows) if rows else None,
        )

    @staticmethod
    def _agreeing(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """For each row of scores, whether the class that `found` ranks first is a best one."""
        classes = [extent for extent in expected.shape[expected.ndim > 1 :] if extent != 1]
        if len(classes) != 1 or not expected.size:
            return np.empty(0, bool)
        found, expected = found.reshape(-1, *classes), expected.reshape(-1, *classes)
        return expected[np.arange(len(found)), found.argmax(1)] == expected.max(1)


def holds_indices(port: Port) -> bool:
    """Or flags or counts: whatever is neither real values nor their codes."""
    return port.dtype.kind == "b" or (port.dtype.kind != "f" and port.dtype.itemsize > 2)


def real_values(array: np.ndarray, port: Port) -> np.ndarray:
    """What the codes of `port` stand for. Floats are real values already."""
    if array.dtype.kind == "f" or port.scale is None:
        return array.astype(np.float64)
    return (array.astype(np.float64) - (port.zero_point or 0)) * port.scale


def recoded(array: np.ndarray, source: Port, target: Port) -> np.ndarray:
    """The values of `source`, as near as `target` can hold them."""
    encodings = {(p.scale, p.zero_point) for p in (source, target) if p.scale is not None}
    if source.dtype == target.dtype and len(encodings) < 2:
        return array
    values = real_values(array, source)
    if target.scale is not None and target.dtype.kind in "iu":
        limits = np.iinfo(target.dtype)
        codes = np.rint(np.nan_to_num(values) / target.scale) + (target.zero_point or 0)
        values = np.clip(codes, limits.min, limits.max)
    return np.asarray(values, target.dtype)
