"""The devices that a run measures on. Each does one job at a time, in another process."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from tqdm import tqdm
from tvm import relax

from qcompile.codegen import write_library
from qcompile.devices import open_device
from qcompile.devices.channel import EndedError
from qcompile.devices.child import Child
from qcompile.devices.rpc import Rpc
from qcompile.devices.runner import RunnerDevice
from qcompile.errors import DeviceError
from qcompile.graph import GraphBuilder
from qcompile.lowering.pipeline import lower
from qcompile.runtime import LoadError
from qcompile.targets import Gpu, Profile, Target
from qcompile.tuning.clock import Clock
from qcompile.tuning.cores import CoreKind, core_kinds

T = TypeVar("T")

# The exceptions that mean that a library crashed, hung or was refused on a device.
FAILURES = DeviceError, LoadError, OSError, ValueError

CONNECT_SECONDS = 30
RECONNECT_SECONDS = 10
# The only device that is left gets several attempts to reconnect, since it may be rebooting.
RECONNECT_ATTEMPTS, PAUSE_SECONDS = 5, 3

_log = logging.getLogger("qcompile")


def cause_of(failure: Exception, device: RunnerDevice) -> str:
    """The message without the library's path and the device's address, since records are shared."""
    if isinstance(ended := failure.__cause__, EndedError):  # its last line may be ssh's own
        return f"the run ended early: {ended.status_text}"
    return str(failure).rpartition(f"{device.name}: ")[2]


class DeviceLostError(Exception):
    """A device no longer runs even a trivial library, so its job goes to another."""


class Fleet(AbstractContextManager["Fleet"]):
    def __init__(self, name: str, folder: Path, clock: Clock) -> None:
        self.is_local = name == "local"  # if so, building would disturb the measurements
        self._clock, self._trivial_library = clock, folder / "probe.so"
        first = self._open(name)
        count = first.servers() if isinstance(first, Rpc) else 1
        self.devices = [first, *(self._open(name) for _ in range(count - 1))]
        self._lock = threading.Lock()
        # Once all devices are lost, the queue holds the last one's error, which every job finds.
        self._idle: SimpleQueue[RunnerDevice | DeviceLostError] = SimpleQueue()
        for device in self.devices:
            self._idle.put(device)
        self._workers = ThreadPoolExecutor(count)

    def __exit__(self, *_: object) -> None:
        try:
            self._workers.shutdown(cancel_futures=True)
        finally:
            for device in self.devices:
                device.close()

    def probe(self, profile: Profile, threads: int | None) -> tuple[Target, int]:
        """Finds the devices' instruction set level and thread count, with a trivial library."""
        graph = GraphBuilder()
        module = graph.module({"y": relax.op.negative(graph.input("x", (1,), "int32"))})
        write_library(
            [lower(module, t, 1, []) for t in profile.levels], profile, self._trivial_library
        )
        try:
            model = self.devices[0].load(self._trivial_library, threads)
        except LoadError as error:
            raise DeviceError(str(error).removeprefix(f"{self._trivial_library} on ")) from None
        self._level = model.level
        level = next(level for level in profile.levels if level.name == model.level)
        if isinstance(level, Gpu):
            return level, threads or 1  # GPU kernels do not depend on the thread count
        if threads and model.threads < threads:
            name = self.devices[0].name
            raise DeviceError(f"{name} has cores for {model.threads} threads, not for {threads}")
        return level, model.threads

    def core_kinds(self) -> list[CoreKind]:
        """Call it after `probe`. A fleet's boards are of one kind, so the first speaks for all."""
        return core_kinds(self.devices[0].describe_cores())

    def submit(self, job: Callable[[RunnerDevice], T]) -> Future[T]:
        """Runs `job` on the next idle device.

        If it raises `DeviceLostError`, it runs again on another, and fails when none is left.
        """
        return self._workers.submit(self._run, job)

    def reconnect(self, device: RunnerDevice) -> None:
        """Reconnects after a failure. Raises `DeviceLostError` if the device itself has failed."""
        if self.devices[1:] and self._clock.search_left < 0:
            raise DeviceLostError(f"{device.name}: a device failed as the search ended")
        for attempt in range(1, RECONNECT_ATTEMPTS + 1):
            device.close()
            device.timeout = self._clock.timeout(RECONNECT_SECONDS)
            cause = None if self._clock.stopped else self._health_problem(device)
            if self._clock.stopped:  # Ctrl-C reaches the runner too
                raise DeviceLostError("stopped")
            if not cause:
                return
            if attempt == RECONNECT_ATTEMPTS or self.devices[1:] or self._clock.search_left < 0:
                raise DeviceLostError(cause)
            time.sleep(PAUSE_SECONDS)

    def _health_problem(self, device: RunnerDevice) -> str | None:
        try:
            level = device.load(self._trivial_library, 1).level
        except FAILURES as error:
            return str(error)
        return None if level == self._level else f"{device.name}: a device runs only {level}"

    def _open(self, name: str) -> RunnerDevice:
        timeout = self._clock.timeout(CONNECT_SECONDS)
        device = Child(name, timeout) if self.is_local else open_device(name, timeout)
        if device.emulated:
            raise DeviceError(
                f"{name} is emulated, so its times mean nothing; tune on a board, with --device "
                "ssh://USER@HOST"
            )
        assert isinstance(device, RunnerDevice)
        return device

    def _run(self, job: Callable[[RunnerDevice], T]) -> T:
        while not isinstance(idle := self._idle.get(), DeviceLostError):
            try:
                return job(idle)
            except DeviceLostError as error:
                self._retire(idle, error)
            finally:
                if idle in self.devices:
                    self._idle.put(idle)
        self._idle.put(idle)
        raise DeviceError(f"{idle}; the records so far are kept, and the next run resumes")

    def _retire(self, device: RunnerDevice, cause: DeviceLostError) -> None:
        device.close()
        with self._lock:
            self.devices = [other for other in self.devices if other is not device]
            if not self.devices:
                self._idle.put(cause)
            elif not self._clock.stopped:
                with tqdm.external_write_mode(sys.stderr):
                    _log.warning("%s; going on with the other %d", cause, len(self.devices))
