"""A board that the user's own OpenSSH client reaches. It needs only a minimal BusyBox."""

import math
import re
import shlex
import shutil

from qcompile.devices.channel import Channel, EndedError, Pipes
from qcompile.devices.runner import SILENCE_SECONDS, RunnerDevice, runner_program
from qcompile.devices.shell import DeviceShell
from qcompile.errors import DeviceError
from qcompile.targets.platforms import platform_of

# Allows no shell metacharacter, since ssh may put these into a ProxyCommand, and no leading dash.
_ADDRESS = re.compile(
    r"ssh://(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9A-Fa-f:.]+(?:%\w+)?)\])"
    r"(?::(?P<port>[0-9]{1,5}))?/?"
)

_SSH_FAILED = 255

# Reads the runner from the connection and then leaves the connection to it. Yocto's BusyBox has
# neither `head -c` nor `dd iflag=fullblock`, and only blocks of one byte are never read short.
_SCRIPT = (
    'f=$(mktemp) || exit; trap "rm -f \\"\\$f\\"" EXIT; trap exit HUP PIPE TERM; '
    'dd bs=1 count=%d of="$f" 2>/dev/null || { echo "dd cannot write $f" >&2; exit 1; }; '
    'chmod 700 "$f" || exit; "$f"; s=$?; '
    "case $s in 2|126|127) b=$(getconf LONG_BIT 2>/dev/null); "
    'echo "the board is $(uname -m)${b:+ with $b-bit programs}" >&2; exit 126;; '
    "esac; exit $s"
)
_CANNOT_EXECUTE = 126


class Ssh(RunnerDevice):
    remote = True

    def __init__(self, name: str, timeout: float | None) -> None:
        super().__init__(name, timeout)
        address = _ADDRESS.fullmatch(name)
        if not address or not 0 < int(address["port"] or 22) < 2**16:
            raise DeviceError(f"{name!r} is not of the form ssh://[USER@]HOST[:PORT]")
        # What the address leaves out is left to the user's configuration.
        self._destination = [
            *(["-l", address["user"]] if address["user"] else []),
            *(["-p", address["port"]] if address["port"] else []),
            "--",
            address["host"] or address["ipv6"],
        ]

    def start(self, triple: str) -> Channel:
        return self._connected(["sh", "-c", _SCRIPT % len(runner_program(triple))])

    def shell(self) -> DeviceShell:
        # A shell sends no heartbeats, so ssh has to notice a lost board. It asks three times.
        alive = f"ServerAliveInterval={math.ceil(SILENCE_SECONDS / 3)}"
        return DeviceShell(self.name, self._connected(["sh"], "-o", alive))

    def _connected(self, command: list[str], *options: str) -> Channel:
        if not shutil.which("ssh"):
            raise DeviceError(
                f"{self.name} needs ssh; on Debian and Ubuntu: apt install openssh-client"
            )
        # A configured terminal would corrupt the stream, and a configured command displace ours.
        ssh = ["ssh", "-T", "-o", "RemoteCommand=none", *options]
        return Pipes([*ssh, *self._destination, shlex.join(command)], self.timeout)

    def deliver(self, channel: Channel, triple: str) -> None:
        channel.send(runner_program(triple))

    def explain(self, ended: EndedError, triple: str) -> str:
        if ended.status == _CANNOT_EXECUTE:
            return (
                f"cannot run a library for {triple.partition('-')[0]}: {ended}; it needs that "
                f"architecture, {platform_of(triple)} (see --platform), "
                "and a TMPDIR from which programs may run"
            )
        return f"cannot connect: {ended}" if ended.status == _SSH_FAILED else str(ended)
