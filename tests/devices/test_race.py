"""`race`, on this machine and on SSH servers on loopback."""

import getpass
import json
import shlex
import socket
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import qcompile
from qcompile.devices import DeviceError, open_device
from qcompile.devices.hardware import read_hardware
from qcompile.devices.shell import READY
from qcompile.frontends import model_files
from qcompile.targets import find_target
from qcompile.tools.race import racing
from qcompile.tools.race.peers import difference
from tests import onnx_models, tflite_models
from tests.devices.test_ssh import assert_empties

pytestmark = pytest.mark.xdist_group("ssh")


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(racing, "ROUNDS", 1)
    monkeypatch.setattr(racing, "TURN_SECONDS", 0.01)


@pytest.fixture
def onnx_file(tmp_path):
    """With external data and an open dimension."""
    b, path = onnx_models.ModelBuilder(), tmp_path / "it's a $(model).onnx"
    y = b.node("Add", b.input("x", ["n", 8]), np.arange(8, dtype=np.float32))
    onnx.save(b.model(y), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


@pytest.fixture
def tflite_file(tmp_path):
    b = tflite_models.ModelBuilder()
    x = b.input("x", [1, 8])
    (path := tmp_path / "double.tflite").write_bytes(b.model(b.op("ADD", [x, x])))
    return path


def python_with(folder, modules):
    """A program that starts this Python, with these sources in place of its modules."""
    for name, source in modules.items():
        (folder / name).mkdir()
        (folder / name / "__init__.py").write_text(source)
    program = folder / "my python"
    start = shlex.join(["env", f"PYTHONPATH={folder}", sys.executable])
    program.write_text(f'#!/bin/sh\nexec {start} "$@"\n')
    program.chmod(0o755)
    return program


def test_a_board_races_and_keeps_nothing(board, onnx_file, tmp_path, succeeds):
    words = "--device", board.address, "--python", sys.executable, "--threads=1"
    printed = succeeds("race", onnx_file, *words, "--dim=n=1..9", "--at=n=3")
    (row,) = (line for line in printed.splitlines() if onnx_file.name in line)
    _, shape, threads, ours, peer, theirs, speedup, outputs = map(str.strip, row.split("|")[1:-1])
    assert (shape, threads, outputs) == ("3x8", "1", "equal")
    assert peer == f"ONNX Runtime {onnxruntime.__version__}"
    assert float(speedup) == pytest.approx(float(theirs) / float(ours), rel=0.02, abs=0.01)
    assert f"for {find_target('host').name}, untuned" in printed
    for private in tmp_path.name, "127.0.0.1", f"{getpass.getuser()}@", sys.executable:
        assert private not in printed
    assert socket.gethostname() not in printed.split()
    assert_empties(board.scratch)


@pytest.mark.slow
@pytest.mark.parametrize("board", ["minimal_server"], indirect=True)
def test_a_board_without_python_gives_our_times(board, tflite_file, succeeds, caplog):
    table = json.loads(succeeds("race", tflite_file, "--device", board.address, "--json"))
    assert "no python3, so only qcompile is timed" in caplog.text
    assert table["rows"][0]["threads"] == 1
    for row in table["rows"]:
        assert (row["peer"], row["speedup"], row["ms"] > 0) == ("no LiteRT found", None, True)
    assert_empties(board.scratch)


@pytest.mark.slow
def test_litert_is_raced_at_the_given_shape(tflite_file):
    (row,) = racing.race(tflite_file, threads=[1], shapes={"x": (2, 8)}).rows
    assert (row.peer.split()[0], row.shapes, row.difference) == ("LiteRT", ((2, 8),), 0)


@pytest.mark.slow
def test_a_peer_that_crashes_or_is_missing_leaves_our_times(
    board, onnx_file, tflite_file, tmp_path, caplog
):
    missing = "raise ModuleNotFoundError"
    crashing = "import os; __version__ = '0.1'; SessionOptions = lambda: os._exit(9)"
    modules = {"onnxruntime": crashing, "ai_edge_litert": missing, "tflite_runtime": missing}
    options = {"device": board.address, "python": str(python_with(tmp_path, modules))}
    rows = racing.race([onnx_file, tflite_file], threads=[1], **options).rows
    assert [row.peer for row in rows] == ["ONNX Runtime 0.1 could not be raced", "no LiteRT found"]
    assert all(row.ms > 0 and row.peer_ms is None for row in rows)
    assert "exit status 9" in caplog.text
    assert "has no ai-edge-litert" in caplog.text
    assert_empties(board.scratch)


@pytest.mark.slow
def test_an_older_litert_is_found_and_its_outputs_are_compared(tflite_file, tmp_path):
    modules = {"ai_edge_litert": "raise ImportError", "tflite_runtime": "__version__ = '2.14'"}
    python = python_with(tmp_path, modules)
    (tmp_path / "tflite_runtime/interpreter.py").write_text(f"""
import sys
sys.path.remove({str(tmp_path)!r})
from ai_edge_litert import interpreter
class Interpreter(interpreter.Interpreter):
    def get_tensor(self, index):
        values = super().get_tensor(index)
        return values + (values.max() - values.min()) / 4
""")
    table = racing.race(tflite_file, threads=[1], python=str(python))
    assert table.rows[0].peer == "LiteRT 2.14 (tflite_runtime)"
    assert "within 25%" in str(table)


@pytest.mark.slow
def test_the_table_says_tuned_only_if_records_applied(tflite_file, tmp_path, caplog):
    (records := tmp_path / "records.jsonl").touch()
    options = {"threads": [1], "records": records}
    assert not racing.race(tflite_file, **options).tuned
    assert "double.tflite is raced untuned" in caplog.text
    qcompile.tune(tflite_file, records, threads=1)
    assert racing.race(tflite_file, **options).tuned


@pytest.mark.slow
def test_a_changed_model_has_no_peer(onnx_file):
    (row,) = racing.race(onnx_file, threads=[1], consts={"x": np.zeros((1, 8), "float32")}).rows
    assert (row.peer, row.peer_ms) == ("none, since options changed the model", None)


@pytest.mark.slow
def test_a_file_outside_the_models_folder_is_left_alone(tmp_path):
    """Its copy would land outside the race's folder on the board."""
    (outside := tmp_path / "notes").write_text("kept")
    b, path = onnx_models.ModelBuilder(), tmp_path / "inner/model.onnx"
    model = b.model(b.node("Relu", b.input("x", [8])))
    unread = model.training_info.add().algorithm.initializer.add(data_type=onnx.TensorProto.FLOAT)
    unread.data_location = onnx.TensorProto.EXTERNAL
    unread.external_data.add(key="location", value="../notes")
    path.parent.mkdir()
    path.write_bytes(model.SerializeToString())
    assert model_files(path) == [path]
    assert racing.race(path, threads=[1]).rows[0].difference == 0
    assert outside.read_text() == "kept"


def test_mistakes(tflite_file, fails):
    assert "no Python 3" in fails("race", tflite_file, "--python", "absent")
    assert "local or ssh://" in fails("race", tflite_file, "--device=qemu:cortex-a53")
    assert "absent.onnx" in fails("race", tflite_file, "absent.onnx")
    assert "from 1 to 1024" in fails("race", tflite_file, "--threads=1,0", status=2)


def test_the_bytes_of_a_failed_copy_are_not_run(tmp_path):
    shell, commands = open_device("local").shell(), f"\ntouch {tmp_path}/ran\n".encode()
    with pytest.raises(DeviceError, match="cannot copy files: disk full"):
        shell.feed(f"sh -c 'echo {READY}; read x; echo disk full >&2; exit 1'", [commands])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("actual", "expected", "share"),
    [
        ([0, np.nan, np.inf], [0, np.nan, np.inf], 0),
        ([1, 4, np.inf], [0, 4, np.inf], 0.25),
        ([np.nan, 4], [0, 4], np.inf),
        ([1], [1, 1], np.inf),
        ([], [], 0),
    ],
)
def test_difference(actual, expected, share):
    assert difference({"y": np.array(actual)}, {"y": np.array(expected)}) == share


V8, V8_2 = "fp asimd crc32", "fp asimd asimdhp asimdrdm asimddp"


def probed(parts, features, system="machine: aarch64\nbits: 64"):
    cores = (
        f"processor\t: {n}\nFeatures\t: {features}\nCPU implementer\t: 0x41\nCPU part\t: {part}\n"
        for n, part in enumerate(parts)
    )
    return read_hardware("\n".join([system, *cores, "Serial\t: 10000000abcdef"]))


@pytest.mark.parametrize(
    ("parts", "features", "target"),
    [
        (["0xd0b"] * 4, V8_2, "raspberry-pi-5"),
        (["0xd08"] * 4, V8, "raspberry-pi-4"),
        (["0xd03"] * 4 + ["0xd08"] * 2, V8, "aarch64-neon"),
        (["0xd05"] * 4 + ["0xd0b"] * 4, V8_2, "aarch64-dotprod"),
        (["0xd49"], f"{V8_2} i8mm", "aarch64-i8mm"),
    ],
)
def test_the_target_fits_all_cores(parts, features, target):
    assert probed(parts, features).best_target() == target


def test_32_bit_programs_on_a_64_bit_kernel():
    assert probed(["0xd08"], V8, "machine: aarch64\nbits: 32").best_target() == "armv7"


def test_an_unknown_architecture_has_no_target():
    with pytest.raises(DeviceError, match="no target fits this riscv64 CPU"):
        probed([], "", "machine: riscv64").best_target()


def test_a_board_is_described_but_not_identified():
    system = "machine: aarch64\nkernel: 6.1.43-alice\nloader: /lib/ld-musl-aarch64.so.1\n"
    system += "board: Radxa ROCK 5B\0\ncpu0 kHz: 1800000\ncpu1 kHz: 1800000\ncpu2 kHz: 2400000"
    hardware = probed(["0xd05", "0xd05", "0xd0b"], V8_2, system)
    assert hardware.board == "Radxa ROCK 5B"
    assert (hardware.kernel, hardware.platform) == ("6.1.43", "musl")
    assert [*map(str, hardware.cores)] == ["2 x Cortex-A55 at 1.8 GHz", "1 x Cortex-A76 at 2.4 GHz"]
    assert "abcdef" not in repr(hardware)
