"""This process as a device."""

import os
from collections.abc import Mapping
from time import perf_counter

import numpy as np

from qcompile import runtime
from qcompile.devices.device import Device, LoadedModel


class Local(Device):
    name = "local"

    def load(self, library: str | os.PathLike[str], threads: int | None = None) -> LoadedModel:
        return _LocalModel(library, threads)


class _LocalModel:
    def __init__(self, library: str | os.PathLike[str], threads: int | None) -> None:
        start = perf_counter()
        self._model = model = runtime.load(library, threads)
        self.load_seconds = perf_counter() - start
        self.variants, self.threads, self.level = model.variants, model.threads, model.level

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._model.run(inputs)

    def time(self, inputs: Mapping[str, np.ndarray], seconds: float, fewest: int) -> list[float]:
        times: list[float] = []
        deadline = perf_counter() + seconds
        while (start := perf_counter()) < deadline or len(times) < fewest:
            self._model.run(inputs)
            times.append(perf_counter() - start)
        return times
