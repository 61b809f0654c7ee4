"""`bench`: the time of a library's calls, and of each layer in them against the device's peak."""

import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

import numpy as np

from qcompile.devices import CallStream, LoadedModel, Peak, open_device
from qcompile.errors import InputError
from qcompile.layers import Layer, read_layers
from qcompile.support.input_sizes import InputSizes, Sizes, read_input_sizes, sizes_text
from qcompile.tools.chosen_sizes import chosen_sizes
from qcompile.tools.thread_scaling import ThreadScaling, predict_scaling

WARM_UP_SECONDS = 0.2
SECONDS = 1.0
FEWEST_CALLS = 5

# Bandwidth is measured on buffers of these sizes at least and at most.
_SMALLEST_BUFFER, _LARGEST_BUFFER = 2**13, 2**26


@dataclass(frozen=True)
class LayerTiming:
    layer: Layer
    median_ms: float
    share: float  # of the time of all layers
    of_peak: float | None  # the least time that the device allows, over the time taken
    bound: str  # what sets that least time: "compute" or "memory"; empty if it is unknown
    iterations: int | None  # that threads can share, in the layer's longest step


@dataclass(frozen=True)
class VariantTiming:
    shapes: dict[str, list[int]]
    sizes: dict[str, int]  # of the run-time dimensions, by name
    grown: dict[str, int]  # the greatest sizes of those that grew with a state from call to call
    calls: int
    median_ms: float
    min_ms: float
    p90_ms: float
    layers: tuple[LayerTiming, ...]  # in the order in which they run; empty unless asked for
    scaling: ThreadScaling | None  # known from the layers' times on one thread of a real CPU


@dataclass(frozen=True)
class Timing:
    library: str
    device: str
    emulated: bool
    level: str
    threads: int
    load_ms: float
    variants: tuple[VariantTiming, ...]
    # The peak rates of one core, multiplied by the thread count. None if they were not measured.
    integer_multiply_adds_per_second: float | None
    float_multiply_adds_per_second: float | None
    bytes_per_second: dict[int, float]  # by the size of the buffer

    def as_dict(self) -> dict[str, Any]:
        result = asdict(self)
        for variant in result["variants"]:
            variant["layers"] = [row.pop("layer") | row for row in variant["layers"]]
            for row in variant["layers"]:
                del row["formulas"], row["step_iterations"]
        return result

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield (
            f"{self.library} on {self.device}: {self.level} kernels, "
            f"loaded in {self.load_ms:.1f} ms, threads: {self.threads}"
        )
        if self.emulated:
            yield "These times are meaningless: the CPU is emulated. Measure a board with ssh://."
        if self.integer_multiply_adds_per_second and self.float_multiply_adds_per_second:
            rates = [rate / 1e9 for rate in self.bytes_per_second.values()] or [0]
            yield (
                f"measured peak: {self.integer_multiply_adds_per_second / 1e9:.0f} G "
                f"multiply-adds/s in integers, {self.float_multiply_adds_per_second / 1e9:.0f} G "
                f"in floats, {min(rates):.0f} to {max(rates):.0f} GB/s by a layer's size"
            )
        for variant in self.variants:
            shapes = ", ".join(f"{name!r} {shape}" for name, shape in variant.shapes.items())
            grown = f", growing to {sizes_text(variant.grown)}" * bool(variant.grown)
            shapes += f" ({sizes_text(variant.sizes)}{grown})" * bool(variant.sizes)
            yield (
                f"{shapes or 'no inputs'}: median {variant.median_ms:.3f} ms, "
                f"fastest {variant.min_ms:.3f} ms, 90% within {variant.p90_ms:.3f} ms, "
                f"{variant.calls} calls"
            )
            yield from _table(variant.layers)
            if variant.scaling:
                yield str(variant.scaling)
            elif variant.layers and self.threads > 1:
                yield "--threads 1 also gives the serial share, and the speed-up on more cores"
            if worst := max(variant.layers, key=lambda each: each.median_ms, default=None):
                yield f"slowest layer: {worst.layer.tensor!r}, {worst.share:.1%} of the time"


def bench(
    library: str | os.PathLike[str],
    *,
    device: str = "local",
    threads: int | None = None,
    per_layer: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Timing:
    """Times each variant of `library` for a second, on random inputs.

    `per_layer` adds a second of calls that read the clock after each step, and measures the peak.
    `shapes` and `dims` choose the run-time sizes, and the variants that take them; any other
    dimension gets a typical size.
    """
    described = read_input_sizes(library)
    try:
        chosen = chosen_sizes(described, shapes or {}, dims or {})
    except ValueError as error:
        raise InputError(f"{library}: {error}") from None
    with open_device(device) as where:
        model = where.load(library, threads)
        layers = read_layers(library)[model.level] if per_layer else [[] for _ in model.variants]
        peaks = _Peaks(model, measured=per_layer and not where.emulated)
        try:
            variants = tuple(
                _time_variant(model, described[n], sizes, layers[n], peaks, where.emulated)
                for n, sizes in chosen.items()
            )
        except ValueError as error:
            raise InputError(f"{library} refuses random inputs: {error}") from None
        return Timing(
            library=str(library),
            device=where.name,
            emulated=where.emulated,
            level=model.level,
            threads=model.threads,
            load_ms=model.load_seconds * 1000,
            variants=variants,
            integer_multiply_adds_per_second=peaks.rate(Peak.INTEGERS),
            float_multiply_adds_per_second=peaks.rate(Peak.FLOATS),
            bytes_per_second=dict(sorted(peaks.bandwidths.items())),
        )


class _Peaks:
    def __init__(self, model: LoadedModel, measured: bool) -> None:
        self.bandwidths: dict[int, float] = {}
        self.rate: Callable[..., float | None] = cache(
            lambda *what: (measured and model.peak(*what) * model.threads) or None
        )

    def floor(self, layer: Layer) -> tuple[float, str] | None:
        """The roofline: the fewest seconds that `layer` could take, and what bounds them."""
        size = min(max(layer.moved_bytes, _SMALLEST_BUFFER), _LARGEST_BUFFER)
        size = 1 << size.bit_length() - 1
        multiply_adds = self.rate(Peak.FLOATS if "float" in layer.precision else Peak.INTEGERS)
        if not multiply_adds or not (bandwidth := self.rate(Peak.BYTES, size)):
            return None
        self.bandwidths[size] = bandwidth
        computing, moving = layer.multiply_adds / multiply_adds, layer.moved_bytes / bandwidth
        return max((computing, "compute"), (moving, "memory"))


def _time_variant(
    model: LoadedModel,
    variant: InputSizes,
    sizes: Sizes,
    layers: Sequence[Layer],
    peaks: _Peaks,
    emulated: bool,
) -> VariantTiming:
    stream = CallStream(model, variant, sizes)
    # An emulated call may take long, and more of them would tell no more.
    effort = (0, 1) if emulated else (SECONDS, FEWEST_CALLS)
    if not emulated:
        stream.time(WARM_UP_SECONDS, 1)
    times = np.multiply(stream.time(*effort), 1000)
    grown = {
        name: end for name in sizes if (end := max(x[name] for x in stream.calls)) > sizes[name]
    }
    steps = stream.time_steps(*effort) if layers else None
    known = {name: statistics.median_low(call[name] for call in stream.calls) for name in sizes}
    if any(layer.dimensions.keys() - sizes.keys() for layer in layers):
        known = variant.counted(sizes, stream.run()) | known
    iterations = np.array([count for layer in layers for count in layer.iterations_at(known)])
    scaling = None
    if steps is not None and len(iterations) and model.threads == 1 and peaks.rate(Peak.INTEGERS):
        scaling = predict_scaling(np.median(steps, axis=0), iterations)
    return VariantTiming(
        shapes={port.name: list(port.shape) for port in variant.ports_at(sizes)},
        sizes=dict(sizes),
        grown=grown,
        calls=len(times),
        median_ms=float(np.median(times)),
        min_ms=float(times.min()),
        p90_ms=float(np.percentile(times, 90)),
        layers=() if steps is None else tuple(_by_layer(layers, steps, peaks, known)),
        scaling=scaling,
    )


def _by_layer(
    layers: Sequence[Layer], steps: np.ndarray, peaks: _Peaks, sizes: Sizes
) -> Iterator[LayerTiming]:
    parts = np.split(steps, np.cumsum([layer.steps for layer in layers])[:-1], axis=1)
    medians = [float(np.median(part.sum(axis=1))) for part in parts]
    total = sum(medians) or 1
    for each, part, seconds in zip(layers, parts, medians, strict=True):
        layer, counts = each.at(sizes), each.iterations_at(sizes)
        iterations = counts[np.median(part, axis=0).argmax()] if counts else None
        floor = peaks.floor(layer) if seconds and layer.dimensions.keys() <= sizes.keys() else None
        of_peak, bound = (layer.repetitions * floor[0] / seconds, floor[1]) if floor else (None, "")
        yield LayerTiming(layer, 1000 * seconds, seconds / total, of_peak, bound, iterations)


def _table(timings: Sequence[LayerTiming]) -> Iterator[str]:
    numbers = "ms", "share", "of peak", "multiply-adds", "bytes", "iterations"
    rows = [(*numbers, "bound", "method", "op", "result", "tensor")] if timings else []
    for each in timings:
        layer = each.layer
        rows.append(
            (
                f"{each.median_ms:.4f}",
                f"{each.share:.1%}",
                "" if each.of_peak is None else f"{each.of_peak:.0%}",
                f"{layer.repetitions * layer.multiply_adds:,}",
                f"{layer.repetitions * layer.moved_bytes:,}",
                "" if each.iterations is None else f"{each.iterations:,}",
                each.bound,
                layer.method,
                layer.op,
                "x".join(map(str, layer.shape)),
                repr(layer.tensor),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        aligns = (str.rjust if i < len(numbers) else str.ljust for i in range(len(row)))
        cells = (align(cell, w) for align, cell, w in zip(aligns, row, widths, strict=True))
        yield "  ".join(["", *cells]).rstrip()
