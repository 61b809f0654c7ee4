import getpass
import os
import shlex
import shutil
import socket
import subprocess
import time
from functools import cache
from types import SimpleNamespace

import pytest

from tests.cli.conftest import fails, succeeds
from tests.library.conftest import library, wide_library
from tests.library.lowered import affine, write
from tests.library.programs import run

__all__ = ["fails", "library", "succeeds", "wide_library"]


@pytest.fixture(scope="session")
def library_for(tmp_path_factory):
    """Gives the model of `library` for a target."""

    @cache
    def built(target):
        path = tmp_path_factory.mktemp(target) / "model.so"
        write(path, affine(4), affine(7), target=target)
        return path

    return built


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """An OpenSSH server on loopback, with its own keys, and a client that knows only those."""
    sshd = shutil.which("sshd", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if not sshd or not shutil.which("ssh"):
        pytest.skip("needs openssh-server and openssh-client")
    if os.geteuid() == 0:  # the service would make this, and sshd insists on it
        os.makedirs("/run/sshd", 0o755, exist_ok=True)  # noqa: PTH103
    folder = tmp_path_factory.mktemp("ssh")
    for key in "host", "user":
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    scratch = folder / "the board's $tmp"
    scratch.mkdir()
    (folder / "sshd_config").write_text(f"""
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
AuthenticationMethods publickey
PidFile none
StrictModes no
SetEnv "TMPDIR={scratch}"
ForceCommand printf 'Welcome to the board'; eval "$SSH_ORIGINAL_COMMAND"
""")
    (folder / "known_hosts").write_text(f"board {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(f"""
Host my-board
    Port {port}
    RequestTTY force
    RemoteCommand top
Host *
    HostName 127.0.0.1
    HostKeyAlias board
    IdentityFile {folder}/user
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {folder}/known_hosts
    BatchMode yes
""")
    # ssh finds its configuration by the account's home, whatever HOME says.
    client = shlex.join([shutil.which("ssh"), "-F", str(folder / "ssh_config")])
    (folder / "bin").mkdir()
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {client} "$@"\n')
    (folder / "bin/ssh").chmod(0o755)

    log = folder / "log"
    log.touch()
    with subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", log]) as process:
        try:
            deadline = time.monotonic() + 30
            while "Server listening" not in log.read_text():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline
                time.sleep(0.02)
            address = f"ssh://{getpass.getuser()}@127.0.0.1:{port}"
            yield SimpleNamespace(address=address, port=port, scratch=scratch, bin=folder / "bin")
        finally:
            process.terminate()


@pytest.fixture
def board(server, monkeypatch):
    monkeypatch.setenv("PATH", str(server.bin), prepend=os.pathsep)
    return server
