"""A connection to the standard input and output of a local or remote process."""

import math
import os
import selectors
import signal
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from qcompile.errors import DeviceError
from qcompile.support.termination import cleaned_up

_EXIT_SECONDS = 2


class EndedError(Exception):
    """The process has ended. The message is its last line of errors, or else its exit status."""

    def __init__(self, status: int, last_line: str) -> None:
        self.status = status
        self.status_text = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        super().__init__(last_line or self.status_text)


class Channel(ABC):
    """No operation waits longer than `timeout` seconds for progress: it raises `TimeoutError`."""

    timeout: float | None

    @abstractmethod
    def send(self, data: bytes) -> None: ...

    @abstractmethod
    def read(self, most: int, seconds: float | None) -> bytes:
        """Returns from 1 to `most` bytes, and waits up to `seconds` for them."""

    @abstractmethod
    def close(self) -> None:
        """Ends the process."""

    def receive(self, count: int, extra_seconds: float = 0) -> bytearray:
        data, seconds = bytearray(), self.timeout and self.timeout + extra_seconds
        while len(data) < count:
            data += self.read(count - len(data), seconds)
        return data

    def skip_past(self, marker: bytes) -> None:
        seen = self.receive(len(marker))
        while seen != marker:
            seen = seen[1:] + self.receive(1)


class Pipes(Channel):
    """A channel to a child process."""

    def __init__(self, command: Sequence[str], timeout: float | None) -> None:
        self.timeout = timeout
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._cleanup, pipe = ExitStack(), subprocess.PIPE
        start = partial(subprocess.Popen, command, stdin=pipe, stdout=pipe, stderr=self._errors)
        try:
            # The runner ends with its input, but an ssh that is still connecting would stay.
            self._process = self._cleanup.enter_context(
                cleaned_up(start, subprocess.Popen.terminate)
            )
        except OSError as error:
            self._errors.close()
            raise DeviceError(f"cannot start {command[0]}: {error.strerror}") from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._await(self._input.fileno(), selectors.EVENT_WRITE, self.timeout)
            try:
                rest = rest[os.write(self._input.fileno(), rest) :]
            except BrokenPipeError:
                raise self._ended() from None

    def read(self, most: int, seconds: float | None) -> bytes:
        self._await(self._output.fileno(), selectors.EVENT_READ, seconds)
        if not (part := os.read(self._output.fileno(), min(most, 2**16))):
            raise self._ended()
        return part

    def close(self) -> None:
        self._stop()
        self._cleanup.close()
        self._output.close()
        self._errors.close()

    def _await(self, descriptor: int, event: int, seconds: float | None) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(descriptor, event)
            # In short waits, so that time spent suspended, as by Ctrl-Z, is not counted.
            left = seconds or math.inf
            while not selector.select(min(left, 1)):
                if (left := left - 1) <= 0:
                    raise TimeoutError

    def _stop(self) -> int:
        self._input.close()
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        return self._process.wait()

    def _ended(self) -> EndedError:
        status = self._stop()
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").splitlines()
        causes = [line.strip() for line in lines if line.strip() and "warning:" not in line.lower()]
        return EndedError(status, causes[-1] if causes else "")
