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
from qcompile.compiler import lower
from qcompile.devices import open_device
from qcompile.devices.child import Child
from qcompile.devices.rpc import Rpc
from qcompile.devices.runner import RunnerDevice
from qcompile.errors import DeviceError
from qcompile.graph import GraphBuilder
from qcompile.runtime import LoadError
from qcompile.targets import Gpu, Profile, Target
from qcompile.tuning.clock import Clock

T = TypeVar("T")

# What a crash, a hang or a refusal on a device raises.
FAILURES = DeviceError, LoadError, OSError, ValueError

CONNECT_SECONDS = 30
RECONNECT_SECONDS = 10
# The last device is worth waiting for: a board may be rebooting.
LAST_ATTEMPTS, PAUSE_SECONDS = 5, 3

_log = logging.getLogger("qcompile")


class LostError(Exception):
    """A device no longer runs even a trivial library, so its job goes to another."""


class Fleet(AbstractContextManager["Fleet"]):
    def __init__(self, name: str, folder: Path, clock: Clock) -> None:
        self.is_local = name == "local"  # then building would disturb measuring
        self._clock, self._probe = clock, folder / "probe.so"
        first = self._open(name)
        count = first.servers() if isinstance(first, Rpc) else 1
        self.devices = [first, *(self._open(name) for _ in range(count - 1))]
        self._lock = threading.Lock()
        self._idle: SimpleQueue[RunnerDevice | LostError] = SimpleQueue()
        for device in self.devices:
            self._idle.put(device)
        self._workers = ThreadPoolExecutor(count)

    def __exit__(self, *_: object) -> None:
        try:
            self._workers.shutdown(cancel_futures=True)
        finally:
            for device in self.devices:
                device.close()

    def greet(self, profile: Profile, threads: int | None) -> tuple[Target, int]:
        """Loads a trivial library, which tells the level and the threads that the devices have."""
        graph = GraphBuilder()
        module = graph.module({"y": relax.op.negative(graph.input("x", (1,), "int32"))})
        write_library([lower(module, t, 1, []) for t in profile.levels], profile, self._probe)
        try:
            model = self.devices[0].load(self._probe, threads)
        except LoadError as error:
            raise DeviceError(str(error).removeprefix(f"{self._probe} on ")) from None
        self._level = model.level
        level = next(level for level in profile.levels if level.name == model.level)
        if isinstance(level, Gpu):
            return level, threads or 1  # its kernels do not depend on them
        if threads and model.threads < threads:
            name = self.devices[0].name
            raise DeviceError(f"{name} has cores for {model.threads} threads, not for {threads}")
        return level, model.threads

    def submit(self, job: Callable[[RunnerDevice], T]) -> Future[T]:
        """A job that raises `LostError` is run again. It fails if no device is left."""
        return self._workers.submit(self._run, job)

    def expect_alive(self, device: RunnerDevice) -> None:
        """Starts afresh after a failure. Raises `LostError` if the device itself is to blame."""
        if self.devices[1:] and self._clock.search_left < 0:
            raise LostError(f"{device.name}: a device failed as the search ended")
        for attempt in range(1, LAST_ATTEMPTS + 1):
            device.close()
            device.timeout = self._clock.patience(RECONNECT_SECONDS)
            cause = None if self._clock.stopped else self._fault(device)
            if self._clock.stopped:  # Ctrl-C reaches the runner too
                raise LostError("stopped")
            if not cause:
                return
            if attempt == LAST_ATTEMPTS or self.devices[1:] or self._clock.search_left < 0:
                raise LostError(cause)
            time.sleep(PAUSE_SECONDS)

    def _fault(self, device: RunnerDevice) -> str | None:
        try:
            level = device.load(self._probe, 1).level
        except FAILURES as error:
            return str(error)
        return None if level == self._level else f"{device.name}: a device runs only {level}"

    def _open(self, name: str) -> RunnerDevice:
        timeout = self._clock.patience(CONNECT_SECONDS)
        device = Child(name, timeout) if self.is_local else open_device(name, timeout)
        if device.emulated:
            raise DeviceError(
                f"{name} is emulated, so its times mean nothing; tune on a board, with --device "
                "ssh://USER@HOST"
            )
        assert isinstance(device, RunnerDevice)
        return device

    def _run(self, job: Callable[[RunnerDevice], T]) -> T:
        while not isinstance(idle := self._idle.get(), LostError):
            try:
                return job(idle)
            except LostError as error:
                self._retire(idle, error)
            finally:
                if idle in self.devices:
                    self._idle.put(idle)
        self._idle.put(idle)
        raise DeviceError(f"{idle}; the records so far are kept, and the next run resumes")

    def _retire(self, device: RunnerDevice, cause: LostError) -> None:
        device.close()
        with self._lock:
            self.devices = [other for other in self.devices if other is not device]
            if not self.devices:
                self._idle.put(cause)
            elif not self._clock.stopped:
                with tqdm.external_write_mode(sys.stderr):
                    _log.warning("%s; going on with the other %d", cause, len(self.devices))
