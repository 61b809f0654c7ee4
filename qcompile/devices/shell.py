"""A shell on a device, which runs one command after another over a single connection."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from qcompile.devices.channel import Channel, EndedError
from qcompile.errors import DeviceError

_FINISHED = b"\nqcompile: finished with "
READY = "qcompile: ready"

# The folder goes when the connection does, whatever has become of the programs that used it.
_START = """\
folder=$(mktemp -d) || exit
trap 'rm -rf "$folder"' EXIT; trap exit HUP INT PIPE TERM"""


class DeviceShell:
    """Its commands may keep files in "$folder"."""

    def __init__(self, name: str, channel: Channel) -> None:
        self._name, self._channel, self._unread = name, channel, b""
        with self._failing_as("cannot start a shell"):
            self._finish(_START)  # whose output is that of the login scripts

    def run(self, command: str) -> tuple[int, str]:
        """The command's exit status, and its output and errors."""
        with self._failing_as("the run ended early"):
            return self._finish(f"{{ {command}\n}} </dev/null 2>&1")

    def feed(self, command: str, parts: Iterable[bytes]) -> None:
        """Runs a command that reads exactly these bytes, and prints `READY` before and after."""
        with self._failing_as("cannot copy files"):
            # If the command fails, the shell must not read the rest of the bytes as commands.
            self._channel.send(f"{command} || exit\n".encode(errors="surrogateescape"))
            self._read_past(READY.encode())
            for part in parts:
                self._channel.send(part)
            self._read_past(READY.encode())

    def close(self) -> None:
        self._channel.close()

    def _finish(self, command: str) -> tuple[int, str]:
        text = f"{command}; printf '%s%s\\n' '{_FINISHED.decode()}' $?\n"
        self._channel.send(text.encode(errors="surrogateescape"))
        output = self._read_past(_FINISHED)
        return int(self._read_past(b"\n")), output.decode(errors="replace")

    def _read_past(self, marker: bytes) -> bytes:
        while marker not in self._unread:
            self._unread += self._channel.read(2**16, None)
        before, _, self._unread = self._unread.partition(marker)
        return before

    @contextmanager
    def _failing_as(self, problem: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, EndedError):
                raise DeviceError(f"{self._name}: {problem}: {error}") from None
            raise
