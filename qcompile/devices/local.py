"""This process as a device."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter

import numpy as np

from qcompile import runtime
from qcompile.devices.channel import Pipes
from qcompile.devices.device import Device, LoadedModel, Peak
from qcompile.devices.shell import DeviceShell


class Local(Device):
    name = "local"

    def load(self, library: str | os.PathLike[str], threads: int | None = None) -> LoadedModel:
        return LocalModel(library, threads)

    def shell(self) -> DeviceShell:
        return DeviceShell(self.name, Pipes(["sh"], None))


class LocalModel(runtime.Model):
    def __init__(self, library: str | os.PathLike[str], threads: int | None) -> None:
        start = perf_counter()
        super().__init__(*runtime.open_library(library, threads))
        self.load_seconds = perf_counter() - start

    def time(self, inputs: Mapping[str, np.ndarray], seconds: float, fewest: int) -> list[float]:
        times: list[float] = []
        deadline = perf_counter() + seconds
        while (start := perf_counter()) < deadline or len(times) < fewest:
            self.run(inputs)
            times.append(perf_counter() - start)
        return times

    def time_steps(
        self, inputs: Mapping[str, np.ndarray], seconds: float, fewest: int
    ) -> np.ndarray:
        call, steps = self.timed_call(inputs)
        rows: list[np.ndarray] = []
        deadline = perf_counter() + seconds
        while perf_counter() < deadline or len(rows) < fewest:
            rows.append(np.empty(steps, np.int64))
            call(rows[-1].ctypes.data)
        return np.array(rows) / 1e9

    def timed_call(self, inputs: Mapping[str, np.ndarray]) -> tuple[Callable[[int], object], int]:
        """A call that writes each step's nanoseconds to an address, and the number of steps."""
        arrays = [np.asarray(x, order="C") for x in self._library.signature.in_order(inputs)]
        variant = self._library.signature.variant_for(arrays)
        steps = self._library.interface.step_count(self._context, variant.index)
        if variant.has_run_time_sizes:
            return partial(self._run_sized, variant, arrays), steps
        arrays += [np.empty(port.shape, port.dtype) for port in variant.outputs]

        def call(times: int) -> None:
            buffers, error = variant.pack(*(x.ctypes.data for x in arrays)), runtime.ErrorText()
            time_steps = self._library.interface.time_steps
            if status := time_steps(self._context, variant.index, buffers, times, error):
                raise runtime.call_error(status, error.value)

        return call, steps

    def peak(self, what: Peak, buffer_bytes: int = 0) -> float:
        return float(self._library.interface.measure(self._context, what, buffer_bytes))
