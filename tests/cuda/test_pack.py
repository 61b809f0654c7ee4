"""The folder for a machine with a GPU, run under emulation."""

import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from benchmarks import gpu_pack, gpu_peers
from qcompile import ops
from qcompile.graph import op_name
from qcompile.graph.bodies import CONTROL_OPS, all_bindings
from qcompile.schedules.core.records import read_records
from tests.cuda.conftest import TARGET
from tests.cuda.op_cases import FAMILIES
from tests.library.programs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cuda")]

MODEL = ROOT / "examples" / "shapes_qdq.onnx"


def check(gpu, folder, *options):
    """The exit status, and the results by the names of their jobs."""
    command = [sys.executable, folder / "check.py", "--timing", "0", *options]
    done = subprocess.run(command, env=gpu.environment(), capture_output=True, text=True)
    assert done.stdout == (folder / "results.txt").read_text(), done.stderr
    jobs = json.loads((folder / "results.json").read_text())["jobs"]
    return done.returncode, {job["name"]: job for job in jobs}


@pytest.fixture(scope="module")
def folder(stand_in, tmp_path_factory):
    pack = gpu_pack.GpuPack(tmp_path_factory.mktemp("pack"), TARGET)
    gpu_pack.add_model(pack, MODEL, {})
    gpu_pack.add_candidates(pack, MODEL, {}, 1)
    pack.room = 100
    pack.add("too large", lambda scratch: (scratch / "x").write_bytes(bytes(range(256))) and [{}])
    return pack.folder


def test_it_has_every_op():
    """Control flow and `append` are in the models that it calls several times."""
    modules = [family()[0] for family in FAMILIES.values()]
    packed = {op_name(call) for module in modules for _, call in all_bindings(module)}
    assert ops.DEFINITIONS.keys() - packed == {*CONTROL_OPS, ops.APPEND}


def test_bits_times_and_records(gpu, folder):
    status, jobs = check(gpu, folder)
    assert (status, jobs[MODEL.name]["status"]) == (0, "ok")
    assert jobs[MODEL.name]["seconds"] > 0
    records = read_records(folder / "records.jsonl")
    assert len({record.choice for record in records}) == len(records) > 1
    assert all(record.ratio > 0 and record.target == TARGET for record in records)
    assert "for its size: too large" in (folder / "results.txt").read_text()


def test_a_wrong_bit_and_a_crash_are_reported_and_the_rest_goes_on(gpu, folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "pack")
    zipfile.ZipFile(own / "0.zip").extractall(files := tmp_path / "files")
    arrays = dict(np.load(files / "calls.npz"))
    arrays["0_out_0"].reshape(-1).view(np.uint8)[0] ^= 1
    np.savez(files / "calls.npz", **arrays)
    shutil.make_archive(own / "0", "zip", files)
    listing = json.loads((own / "jobs.json").read_text())
    first = listing["jobs"][0]
    listing["jobs"] = [first | {"name": "crash", "archive": "jobs.json"}, first]
    (own / "jobs.json").write_text(json.dumps(listing))
    status, jobs = check(gpu, own)
    assert (status, [job["status"] for job in jobs.values()]) == (1, ["failed", "wrong"])
    assert ": 1 of " in jobs[MODEL.name]["note"]


def test_it_stops_when_the_time_is_up(gpu, folder):
    status, jobs = check(gpu, folder, "--seconds", "0.02")
    assert (status, {job["status"] for job in jobs.values()}) == (1, {"out of time"})


def test_a_peer_runs_the_model_without_its_weights(folder, tmp_path):
    job = next(x for x in json.loads((folder / "jobs.json").read_text())["jobs"] if "peer" in x)
    zipfile.ZipFile(folder / job["archive"]).extractall(tmp_path)
    assert (tmp_path / "peer.onnx").stat().st_size < MODEL.stat().st_size
    arrays = np.load(tmp_path / "calls.npz")
    call = gpu_peers.onnxruntime("CPUExecutionProvider", {}, job, tmp_path, [arrays["0_in_0"]])
    assert call()[0].shape == arrays["0_out_0"].shape
