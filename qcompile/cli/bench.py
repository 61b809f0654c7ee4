"""Time a library's calls from Python, on random inputs."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qcompile.cli.common import add_json, add_library, run_model
from qcompile.runtime import Port, load

EXAMPLE = "qcompile bench model.so --threads 2"

WARM_UP_SECONDS = 0.2
SECONDS = 1.0
FEWEST_CALLS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_library(parser)
    add_json(parser)


def execute(options: argparse.Namespace) -> None:
    start = time.perf_counter()
    model = load(options.library, options.threads)
    load_ms = (time.perf_counter() - start) * 1000

    variants: list[dict[str, Any]] = []
    for ports, _ in model.variants:
        random = np.random.default_rng(0)
        inputs = {port.name: _sample(port, random) for port in ports}
        call = partial(run_model, model, inputs, options.library)
        _milliseconds(call, WARM_UP_SECONDS, 1)
        times = _milliseconds(call, SECONDS, FEWEST_CALLS)
        variants.append(
            {
                "shapes": {port.name: list(port.shape) for port in ports},
                "calls": len(times),
                "median_ms": float(np.median(times)),
                "min_ms": min(times),
                "p90_ms": float(np.percentile(times, 90)),
            }
        )

    if options.json:
        result = {"threads": model.threads, "load_ms": load_ms, "variants": variants}
        print(json.dumps(result, indent=2))
        return
    print(f"{options.library}: loaded in {load_ms:.1f} ms, threads: {model.threads}")
    for variant in variants:
        shapes = ", ".join(f"{name!r} {shape}" for name, shape in variant["shapes"].items())
        print(
            f"{shapes}: median {variant['median_ms']:.3f} ms, fastest {variant['min_ms']:.3f} ms, "
            f"90% within {variant['p90_ms']:.3f} ms, {variant['calls']} calls"
        )


def _sample(port: Port, random: np.random.Generator) -> np.ndarray:
    if port.dtype.kind == "f":
        return np.asarray(random.standard_normal(port.shape), port.dtype)
    if port.dtype.kind in "iu" and port.dtype.itemsize <= 2:
        limits = np.iinfo(port.dtype)
        return np.asarray(random.integers(limits.min, limits.max + 1, port.shape), port.dtype)
    return np.zeros(port.shape, port.dtype)  # wider integers are indices, of an unknown range


def _milliseconds(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < fewest:
        call()
        times.append((time.perf_counter() - start) * 1000)
    return times
