"""Time a library's calls on random inputs."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from qcompile.cli.common import add_json, add_library, blaming
from qcompile.devices import LoadedModel, open_device
from qcompile.runtime import Port

EXAMPLE = "qcompile bench model.so --threads 2"

WARM_UP_SECONDS = 0.2
SECONDS = 1.0
FEWEST_CALLS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_library(parser)
    add_json(parser)


def execute(options: argparse.Namespace) -> None:
    with open_device(options.device) as device:
        model = device.load(options.library, options.threads)
        with blaming(options.library):
            variants = [_timed(model, ports, device.emulated) for ports, _ in model.variants]
    load_ms = model.load_seconds * 1000

    if options.json:
        where = {"device": device.name, "emulated": device.emulated, "level": model.level}
        result = where | {"threads": model.threads, "load_ms": load_ms, "variants": variants}
        print(json.dumps(result, indent=2))
        return
    print(
        f"{options.library} on {device.name}: {model.level} kernels, loaded in {load_ms:.1f} ms, "
        f"threads: {model.threads}"
    )
    if device.emulated:
        print("These times are meaningless: the CPU is emulated. Measure a board with ssh://.")
    for variant in variants:
        shapes = ", ".join(f"{name!r} {shape}" for name, shape in variant["shapes"].items())
        print(
            f"{shapes}: median {variant['median_ms']:.3f} ms, fastest {variant['min_ms']:.3f} ms, "
            f"90% within {variant['p90_ms']:.3f} ms, {variant['calls']} calls"
        )


def _timed(model: LoadedModel, ports: Sequence[Port], emulated: bool) -> dict[str, Any]:
    inputs = random_inputs(ports)
    if emulated:  # a call may take long, and more of them would tell no more
        seconds = model.time(inputs, 0, 1)
    else:
        model.time(inputs, WARM_UP_SECONDS, 1)
        seconds = model.time(inputs, SECONDS, FEWEST_CALLS)
    times = np.multiply(seconds, 1000)
    return {
        "shapes": {port.name: list(port.shape) for port in ports},
        "calls": len(times),
        "median_ms": float(np.median(times)),
        "min_ms": float(times.min()),
        "p90_ms": float(np.percentile(times, 90)),
    }


def random_inputs(ports: Sequence[Port]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {port.name: _sample(port, random) for port in ports}


def _sample(port: Port, random: np.random.Generator) -> np.ndarray:
    if port.dtype.kind == "f":
        return np.asarray(random.standard_normal(port.shape), port.dtype)
    if port.dtype.kind in "iu" and port.dtype.itemsize <= 2:
        limits = np.iinfo(port.dtype)
        return np.asarray(random.integers(limits.min, limits.max + 1, port.shape), port.dtype)
    return np.zeros(port.shape, port.dtype)  # wider integers are indices, of an unknown range
