"""Runs on this machine, a real SSH server and a real RPC tracker, all on loopback, with faults."""

import socket
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from tvm import rpc
from tvm.rpc.tracker import Tracker

import qcompile
from qcompile.devices import DeviceError, open_device
from qcompile.tuning import batch, fleet, search
from qcompile.tuning.candidate_library import CandidateLibrary
from tests.library.lowered import write
from tests.library.sized import sized_model
from tests.library.test_run_time_sizes import assert_right, feeds
from tests.tuning.conftest import lines_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ssh")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def serving(kind, **options):
    port = free_port()
    started = kind("127.0.0.1", port, port + 99, silent=True, **options)
    try:
        yield started
    finally:
        started.terminate()


@pytest.fixture(scope="module")
def tracker():
    """With one server, and a way to add another."""

    @contextmanager
    def server(count):
        with serving(rpc.Server, key="board", tracker_addr=("127.0.0.1", own.port)) as started:
            deadline = time.monotonic() + 30
            while len(rpc.connect_tracker("127.0.0.1", own.port).summary()["server_info"]) < count:
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield started

    with serving(Tracker) as own, server(1):
        yield SimpleNamespace(address=f"rpc://127.0.0.1:{own.port}/board", server=server)


def runners():
    """Among the processes that this one started, which include the servers."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            program = Path(process.exe())
            if program.name == "runner" or program.parent.name == "the board's $tmp":
                found.append(process)
    return found


@pytest.mark.parametrize("kind", ["local", "board", "tracker"])
def test_a_crash_a_hang_and_wrong_bytes_cost_a_trial_each(
    kind, model, records, batches, request, monkeypatch
):
    address = kind if kind == "local" else request.getfixturevalue(kind).address
    outputs = CandidateLibrary.outputs

    def faulty(self, candidate):
        if candidate == 1:
            for runner in runners():
                runner.kill()
        if candidate == 2:
            self._model._device.timeout = 0.3
            self._streams[candidate].time(0, 10**12)
        first, *rest = outputs(self, candidate)
        return [first[:-1] + bytes([first[-1] ^ (candidate == 3)]), *rest]

    monkeypatch.setattr(CandidateLibrary, "outputs", faulty)
    monkeypatch.setattr(search, "BATCH_SIZE", 4)
    batches(1)
    report = qcompile.tune(model, records, device=address)
    crash, hang, wrong = (line["note"] for line in lines_of(records, "failed"))
    assert "ended early" in crash
    assert "no answer" in hang
    assert "differs" in wrong
    assert address not in crash + hang
    assert (report.trials, len(lines_of(records, "measured"))) == (4, 1)
    assert report.default_ms > 0
    assert psutil.wait_procs(runners(), 10)[1] == []


@pytest.mark.parametrize("connected", [False, True])
def test_a_note_has_none_of_the_words_of_ssh(connected, library, tmp_path, monkeypatch):
    """They name the host as the user's configuration resolves it."""
    greeting = "head -c 1 >/dev/null; echo qcompile runner" if connected else ":"
    (ssh := tmp_path / "ssh").write_text(
        f"#!/bin/sh\n{greeting}\necho Connection to lab.example closed. >&2\nexit 255\n"
    )
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("qcompile.devices.ssh.runner_program", lambda _: b"x")
    with open_device("ssh://board") as device, pytest.raises(DeviceError) as failure:
        device.load(library)
    assert "lab.example" in str(failure.value)
    assert ("cannot connect" in str(failure.value)) != connected
    assert fleet.cause_of(failure.value, device) == "the run ended early: exit status 255"


def test_losing_a_server_loses_no_trial(tracker, model, records, batches, monkeypatch, caplog):
    attempt, lost = batch.CandidateBatch._measure, []

    def losing(self, library, choice):
        doomed = psutil.Process(second.proc._proc.pid) if not lost else None
        if doomed and set(doomed.children(recursive=True)) & set(runners()):
            lost.append(second.terminate())
            self._device.timeout = 0.3  # it will never answer
        attempt(self, library, choice)

    monkeypatch.setattr(batch.CandidateBatch, "_measure", losing)
    monkeypatch.setattr(fleet, "RECONNECT_SECONDS", 2)
    batches(3)
    with tracker.server(2) as second:
        report = qcompile.tune(model, records, device=tracker.address)
    assert lost
    assert "going on with the other 1" in caplog.text
    assert (report.trials, report.failures) == (9, 0)


def test_losing_the_only_device_keeps_the_records(board, model, records, batches, monkeypatch):
    attempt = batch.CandidateBatch._measure

    def losing(self, library, choice):
        if records.stat().st_size:
            self._device._destination[1] = "no-such-user"
            self._device.close()
        attempt(self, library, choice)

    monkeypatch.setattr(batch.CandidateBatch, "_measure", losing)
    monkeypatch.setattr(fleet, "RECONNECT_ATTEMPTS", 1)
    with pytest.raises(DeviceError, match=r"cannot connect: .* the next run resumes"):
        qcompile.tune(model, records, device=board.address)
    assert len(lines_of(records, "measured", "failed")) == 1


def test_a_tracker_that_cannot_serve(tracker, model, records, fails):
    command = "tune", model, "--records", records, "--device"
    assert "no server has that key; the tracker has 'board'" in fails(
        *command, tracker.address + "s"
    )
    assert "not of the form" in fails(*command, tracker.address.removesuffix("/board"))
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"rpc://127.0.0.1:{ours.getsockname()[1]}/board"
        assert "cannot reach the tracker: Connection refused" in fails(*command, address)
        ours.listen()
        with pytest.raises(DeviceError, match="cannot reach the tracker: no answer"):
            open_device(address, timeout=0.2).servers()


@pytest.mark.parametrize("kind", ["board", "tracker"])
def test_remote_devices_take_run_time_sizes(kind, request, tmp_path):
    write(tmp_path / "m.so", sized_model())
    with open_device(request.getfixturevalue(kind).address) as opened:
        model = opened.load(tmp_path / "m.so", threads=2)
        for rows, copies in (2, 3), (0, 1), (18, 0):
            assert_right(model, rows, copies)
        with pytest.raises(ValueError, match="the rows are paired"):
            model.run(feeds(3))
