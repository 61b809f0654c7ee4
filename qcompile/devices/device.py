"""The interface that all devices implement."""

import os
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from enum import IntEnum
from typing import Protocol

import numpy as np

from qcompile.devices.shell import DeviceShell
from qcompile.errors import DeviceError
from qcompile.runtime import Port


class Peak(IntEnum):
    """`enum qc_peak` of the C runtime."""

    INTEGERS = 0  # multiply-adds of the level's best instruction
    FLOATS = 1
    BYTES = 2  # read or written


class LoadedModel(Protocol):
    """A library on a device. Its members and errors are those of `qcompile.Model`."""

    variants: tuple[tuple[tuple[Port, ...], tuple[Port, ...]], ...]
    threads: int
    level: str
    load_seconds: float

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]: ...

    def reset(self) -> None: ...

    def time(self, inputs: Mapping[str, np.ndarray], seconds: float, fewest: int) -> list[float]:
        """Each call's seconds. It makes at least `fewest` calls, and goes on for `seconds`."""

    def time_steps(
        self, inputs: Mapping[str, np.ndarray], seconds: float, fewest: int
    ) -> np.ndarray:
        """Like `time`, but a row for each call, with the seconds of each step."""

    def peak(self, what: Peak, buffer_bytes: int = 0) -> float:
        """Measures one core's peak rate per second; 0 on a GPU."""


class Device(AbstractContextManager["Device"]):
    name: str
    emulated = False  # if so, its times mean nothing

    @abstractmethod
    def load(self, library: str | os.PathLike[str], threads: int | None = None) -> LoadedModel:
        """Replaces the library that was loaded before, whose model may no longer be used."""

    def shell(self) -> DeviceShell:
        """Starts a shell there, which the caller closes."""
        raise DeviceError(f"{self.name} has no shell to run programs in; use local or ssh://")

    def close(self) -> None:
        """Ends whatever the device has started."""

    def __exit__(self, *_: object) -> None:
        self.close()
