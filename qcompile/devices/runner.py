"""Devices on which runner.c loads and calls the libraries. One runner serves many in turn."""

import math
import os
import struct
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np

from qcompile.devices.channel import Channel, EndedError
from qcompile.devices.device import Device, LoadedModel, Peak
from qcompile.errors import DeviceError
from qcompile.runtime import LoadError, Port, Signature, call_error, describe, thread_count

_GREETING = b"qcompile runner\n"
_HEARTBEAT = 2**64 - 1  # the status that a busy runner sends twice a second

# A board that sends no byte for this long, not even a heartbeat, is given up.
SILENCE_SECONDS = 30.0
# Logging in may include typing a password, for which OpenSSH's server allows as long.
LOGIN_SECONDS = 120.0


class _Opcode(IntEnum):
    LOAD = 1
    CALL = 2
    MEASURE = 3
    RESOLVE = 4
    RESET = 5
    CORES = 6


class _Answer(IntEnum):
    """What the answer to a call holds."""

    CALL_TIMES = 0
    OUTPUTS = 1
    STEP_TIMES = 2


class RunnerDevice(Device):
    """A subclass says how the runner is started on its kind of device.

    `timeout` limits the wait for each answer. Without it, a live runner may take any time.
    """

    # A remote runner can vanish unnoticed. A local one cannot, because its pipes would close.
    remote = False

    def __init__(self, name: str, timeout: float | None) -> None:
        self.name, self.timeout = name, timeout
        self._channel: Channel | None = None
        self._triple = ""
        self._model: _RunnerModel | None = None

    @abstractmethod
    def start(self, triple: str) -> Channel:
        """Starts `runner_program(triple)`."""

    def explain(self, ended: EndedError, triple: str) -> str:
        """Why the runner did not start."""
        return str(ended)

    def load(self, library: str | os.PathLike[str], threads: int | None = None) -> LoadedModel:
        count, description = thread_count(threads), describe(library)
        self._connect(description["target"]["triple"])
        self._model, code = None, Path(library).read_bytes()
        status, answer = self.ask([_Opcode.LOAD, count, len(code)], [code])
        if status:
            raise LoadError(f"{library} on {self.name}: {answer.decode(errors='replace')}")
        self._model = _RunnerModel(self, Signature(description), answer)
        return self._model

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = self._model = None

    def describe_cores(self) -> str:
        """What sysfs says of the usable cores, as runner.c lists it. Call it after a `load`."""
        return self.ask([_Opcode.CORES], [])[1].decode(errors="replace")

    def holds(self, model: LoadedModel) -> bool:
        return model is self._model

    def ask(
        self, numbers: Sequence[int], data: Sequence[bytes], seconds: float = 0
    ) -> tuple[int, bytearray]:
        """Sends a request that should take `seconds`, and returns its status and answer."""
        assert self._channel
        self._channel.timeout = self.wait_limit(SILENCE_SECONDS)
        with self._closed_on_failure():
            for part in struct.pack(f"<{len(numbers)}Q", *numbers), *data:
                self._channel.send(part)
            deadline = time.monotonic() + seconds + (self.timeout or math.inf)
            while time.monotonic() < deadline:
                status, length = struct.unpack("<2Q", self._channel.receive(16, seconds))
                if status != _HEARTBEAT:
                    return status, self._channel.receive(length)
            raise DeviceError(f"{self.name}: no answer in {self.timeout:.3g} s")

    def wait_limit(self, seconds: float) -> float | None:
        """`timeout`, but on a remote device at most `seconds`."""
        return min(self.timeout or seconds, seconds) if self.remote else self.timeout

    def _connect(self, triple: str) -> None:
        if self._channel and self._triple == triple:
            return
        self.close()
        with self._closed_on_failure():
            try:
                self._channel, self._triple = self.start(triple), triple
                self._channel.timeout = self.wait_limit(LOGIN_SECONDS)
                self.deliver(self._channel, triple)
                self._channel.skip_past(_GREETING)  # a login script may have printed something
            except EndedError as ended:
                raise DeviceError(f"{self.name}: {self.explain(ended, triple)}") from ended

    def deliver(self, channel: Channel, triple: str) -> None:
        """Sends whatever the command of `start` reads before the runner takes over."""

    @contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            waited = self._channel and self._channel.timeout
            self.close()  # after a request that was cut short, the stream cannot be parsed
            if isinstance(error, TimeoutError):
                raise DeviceError(f"{self.name}: no answer in {waited:.3g} s") from None
            if isinstance(error, EndedError):
                raise DeviceError(f"{self.name}: the run ended early: {error}") from error
            raise


@cache
def runner_program(triple: str) -> bytes:
    from qcompile.codegen.link import toolchain  # imports TVM, which a local run does not need

    return toolchain.program(triple, Path(__file__).with_suffix(".c"))


class _RunnerModel:
    def __init__(self, device: RunnerDevice, signature: Signature, answer: bytearray) -> None:
        self._device, self._signature = device, signature
        self.variants = signature.ports
        self.threads, nanoseconds = struct.unpack_from("<2Q", answer)
        self.load_seconds = nanoseconds / 1e9
        self.level = answer[16:].decode(errors="replace")

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        call, answer = self._call(inputs, 0, 1, _Answer.OUTPUTS)
        outputs, offset = {}, len(call.extents)
        shapes = call.output_shapes(answer[:offset])
        for port, shape in zip(call.outputs, shapes, strict=True):
            flat = np.frombuffer(answer, port.dtype, math.prod(shape), offset)
            outputs[port.name] = flat.reshape(shape).copy()
            offset += flat.nbytes
        return outputs

    def reset(self) -> None:
        self._expect_held()
        self._ask([_Opcode.RESET], [])

    def time(self, inputs: Mapping[str, np.ndarray], seconds: float, fewest: int) -> list[float]:
        _, answer = self._call(inputs, seconds, fewest, _Answer.CALL_TIMES)
        return [nanoseconds / 1e9 for (nanoseconds,) in struct.iter_unpack("<Q", answer)]

    def time_steps(
        self, inputs: Mapping[str, np.ndarray], seconds: float, fewest: int
    ) -> np.ndarray:
        _, answer = self._call(inputs, seconds, fewest, _Answer.STEP_TIMES)
        (calls,) = struct.unpack_from("<Q", answer)
        return np.frombuffer(answer, "<i8", offset=8).reshape(calls, -1) / 1e9

    def peak(self, what: Peak, buffer_bytes: int = 0) -> float:
        self._expect_held()
        _, answer = self._device.ask([_Opcode.MEASURE, what, buffer_bytes], [])
        return float(struct.unpack("<d", answer)[0])

    def _expect_held(self) -> None:
        if not self._device.holds(self):
            raise DeviceError(f"{self._device.name} no longer holds this model; load it again")

    def _call(
        self, inputs: Mapping[str, np.ndarray], seconds: float, fewest: int, wanted: _Answer
    ) -> tuple["_CallLayout", bytearray]:
        self._expect_held()
        arrays = [np.asarray(value) for value in self._signature.in_order(inputs)]
        variant, extents = self._signature.variant_for(arrays), bytearray()
        if variant.has_run_time_sizes:
            given = variant.extents(*(extent for array in arrays for extent in array.shape))
            extents = self._ask([_Opcode.RESOLVE, variant.index, len(given)], [bytes(given)])
        call = _CallLayout(variant.outputs, bytes(extents))
        sizes = [*(array.nbytes for array in arrays), *call.output_bytes]
        request = [_Opcode.CALL, variant.index, round(seconds * 1e9), fewest, wanted]
        request += [len(arrays), len(sizes), len(extents) // 8]
        for size, port in zip(sizes, (*variant.inputs, *variant.outputs), strict=True):
            request += size, len(port.shape)
        return call, self._ask(request, [call.extents, *(x.tobytes() for x in arrays)], seconds)

    def _ask(self, request: Sequence[int], data: Sequence[bytes], seconds: float = 0) -> bytearray:
        status, answer = self._device.ask(request, data, seconds)
        if status:
            raise call_error(status, answer)
        return answer


@dataclass(frozen=True)
class _CallLayout:
    outputs: Sequence[Port]
    extents: bytes  # of all ports before the call, as int64; empty if the sizes are fixed

    @property
    def output_bytes(self) -> list[int]:
        shapes = zip(self.output_shapes(self.extents), self.outputs, strict=True)
        return [math.prod(shape) * port.dtype.itemsize for shape, port in shapes]

    def output_shapes(self, extents: bytes | bytearray) -> list[Sequence[int]]:
        if not extents:
            return [port.shape for port in self.outputs]
        count = sum(len(port.shape) for port in self.outputs)
        numbers = np.frombuffer(extents, "<i8").tolist()
        own = iter(numbers[len(numbers) - count :])
        return [[next(own) for _ in port.shape] for port in self.outputs]
