"""Whole runs on this machine. Where a test needs a winner, it dictates the times."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import onnx
import psutil
import pytest

import qcompile
from qcompile.compiler import DEFAULT_THREADS
from qcompile.lowering.pipeline import fuse
from qcompile.runtime import host_architecture
from qcompile.schedules.core.kernel import Program
from qcompile.schedules.core.knobs import UnfitError
from qcompile.targets import find_target
from qcompile.tuning import batch, clock, decisions, model_timer, proposals, search
from qcompile.tuning.candidate_library import CandidateLibrary
from qcompile.tuning.fleet import Fleet
from qcompile.tuning.proposals import Proposer
from qcompile.tuning.tasks import TuningSetup, tasks_of
from tests.onnx_models import ModelBuilder
from tests.schedules.layers import convolution
from tests.tuning.conftest import lines_of


def dictate_layer_times(monkeypatch, trial, remeasured):
    """Every candidate takes these shares of the default's time, at first and when re-measured."""

    def time_rounds(self, _, choices, rounds):
        share = remeasured if rounds == batch.REMEASURE_ROUNDS else trial
        return np.tile([1e-5] + [share * 1e-5] * len(choices), (rounds, 1))

    monkeypatch.setattr(batch.CandidateBatch, "_time_rounds", time_rounds)


def dictate_model_times(monkeypatch, calls, layers):
    """The model and its layers take these shares of the default's time, for each tuned workload."""
    survey = model_timer.ModelTimer.survey

    def dictated(self, builds, among):
        def times(each):
            (routine,) = each.build.routines
            steps = np.array([layers if step.layer.tuned else 1 for step in routine.steps])
            tuned = len(each.build.settings.layers) - len(builds[0].settings.layers)
            return replace(each, ratio=calls**tuned, steps=[steps])

        return [*map(times, survey(self, builds, among))]

    def turn(self, device, build):
        return 1e-3 * calls ** len(build.settings.layers)

    monkeypatch.setattr(model_timer.ModelTimer, "survey", dictated)
    monkeypatch.setattr(model_timer.ModelTimer, "_turn", turn)


def test_tune_then_compile_then_resume(model, records, batches, succeeds, tmp_path, monkeypatch):
    batches(2)
    dictate_layer_times(monkeypatch, 0.5, 0.8)
    dictate_model_times(monkeypatch, 0.8, 0.8)
    family = {"x86_64": "x86-64"}.get(host_architecture(), "host")
    table = succeeds("tune", model, "--records", records, "--target", family)
    assert "6 trials in " in table
    assert f" for {find_target('host').name} with " in table
    assert table.endswith(" ms tuned, 1.56x\n")
    wins = lines_of(records, "won")
    assert len({win["workload"] for win in wins}) == 2
    use = qcompile.compile(model, tmp_path / "m.so", records=records).records
    assert (use.used, use.whole_model) == (3, True)

    batches(1)
    before = records.read_text()
    records.write_text(before + before[:50])
    report = json.loads(succeeds("tune", model, "--records", records, "--json"))
    assert report["trials"] == 3
    assert sorted(layer["count"] for layer in report["layers"]) == [1, 2]
    assert sum(layer["trials"] for layer in report["layers"]) == 9
    assert records.read_text().startswith(before + before[:50] + "\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("remeasured", "calls", "layers", "verdicts"),
    [
        (0.99, 0.8, 0.8, ["lost"]),
        (0.8, 1.1, 0.8, ["faster", "withdrawn"]),
        (0.8, 0.997, 0.8, ["faster", "withdrawn"]),
    ],
)
def test_a_gain_that_does_not_hold_is_not_used(
    remeasured, calls, layers, verdicts, model, records, batches, monkeypatch
):
    batches(1)
    dictate_layer_times(monkeypatch, 0.5, remeasured)
    dictate_model_times(monkeypatch, calls, layers)
    report = qcompile.tune(model, records, threads=1)
    decided = lines_of(records, "faster", "won", "lost", "withdrawn")
    assert [line["outcome"] for line in decided] == verdicts
    assert report.speedup == 1
    assert not any(layer.winner for layer in report.layers)


@pytest.mark.slow
def test_a_killed_run_leaves_nothing_in_force_and_the_next_confirms(
    model, records, batches, monkeypatch
):
    def used():
        return qcompile.compile(model, records.with_name("m.so"), records=records).records.used

    batches(1)
    dictate_layer_times(monkeypatch, 0.5, 0.8)
    dictate_model_times(monkeypatch, 0.8, 0.8)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(decisions, "decide_layers", lambda *_: sys.exit())
        qcompile.tune(model, records, threads=1)
    assert lines_of(records, "faster")
    assert not used()
    batches(0)
    assert qcompile.tune(model, records, threads=1).speedup == pytest.approx(1.25)
    assert used()


def test_the_baseline_is_what_compile_gives_without_records(model, records, batches, monkeypatch):
    """Even on one core, whose count the defaults are not balanced for."""
    counts, start = [], Program.__init__

    def noting(self, *arguments, **named):
        start(self, *arguments, **named)
        counts.append(self.threads)

    def probe(self, profile, _):
        found = real_probe(self, profile, 1)
        counts.clear()
        return found

    real_probe = Fleet.probe
    monkeypatch.setattr(Fleet, "probe", probe)
    monkeypatch.setattr(Program, "__init__", noting)
    monkeypatch.setattr(proposals, "defaults_for_other_cpus", lambda _: [])
    batches(1)
    dictate_layer_times(monkeypatch, 0.5, 0.8)
    dictate_model_times(monkeypatch, 0.8, 0.8)
    assert qcompile.tune(model, records).threads == 1
    assert qcompile.compile(model, records.with_name("m.so"), records=records).records.used
    assert set(counts) == {DEFAULT_THREADS}


def test_a_run_ends_when_its_budget_is_spent(model, records, batches, monkeypatch):
    """Time passes only in trials here."""
    monkeypatch.setattr(clock.Clock, "elapsed", property(lambda _: 20 * len(spent)))
    spent, attempt = [], batch.CandidateBatch._measure
    monkeypatch.setattr(
        batch.CandidateBatch, "_measure", lambda *given: spent.append(attempt(*given))
    )
    dictate_layer_times(monkeypatch, 1, 1)
    assert qcompile.tune(model, records, budget=100).seconds == 100


@pytest.mark.slow
def test_a_run_without_time_for_anything_says_so(model, records, batches, monkeypatch):
    monkeypatch.setattr(clock.Clock, "left", 0)
    monkeypatch.setattr(clock, "GRACE_SECONDS", 60)
    *_, layers, verdict = str(qcompile.tune(model, records)).splitlines()
    assert "no room to time any layer" in layers
    assert "larger --budget" in verdict


def test_a_library_that_cannot_be_built_costs_one_trial(model, records, batches, monkeypatch):
    culprits, module, write = [], search.LayerHarness.module, search.write_candidate_library

    def marking(self, choice):
        culprits.extend([choice] * (not culprits and choice != self._task.default))
        return None if choice in culprits else module(self, choice)

    def writing(modules, *rest):
        if None in modules:
            raise RuntimeError("LLVM gave up")
        write(modules, *rest)

    monkeypatch.setattr(search.LayerHarness, "module", marking)
    monkeypatch.setattr(search, "write_candidate_library", writing)
    monkeypatch.setattr(search, "_priority", lambda task: len(task.layers))
    dictate_layer_times(monkeypatch, 1, 1)
    batches(4)
    report = qcompile.tune(model, records)
    assert (report.trials, report.failures) == (3, 1)
    assert lines_of(records, "failed")[0]["knobs"] == culprits[0].knobs


def test_a_search_ends_when_its_candidates_run_out(model, records, batches, monkeypatch):
    """Each task has two, and the second cannot be scheduled. Neither is proposed twice."""
    offered, propose, module = {}, Proposer.propose, search.LayerHarness.module

    def two_in_all(self, _):
        choices = offered.setdefault(self._task, propose(self, 2))
        return [choice for choice in choices if choice not in self._task.ratios]

    def refusing(self, choice):
        if choice == offered[self._task][1]:
            raise UnfitError("too many registers")
        return module(self, choice)

    monkeypatch.setattr(Proposer, "propose", two_in_all)
    monkeypatch.setattr(search.LayerHarness, "module", refusing)
    dictate_layer_times(monkeypatch, 1, 1)
    batches(5)
    report = qcompile.tune(model, records)
    assert (report.trials, report.failures) == (4, 2)
    notes = [line["note"] for line in lines_of(records, "failed")]
    assert notes == ["it cannot be built: too many registers"] * 2


def test_a_model_without_knobs(tmp_path, records, succeeds):
    builder = ModelBuilder()
    onnx.save(builder.model(builder.node("Relu", builder.input("x", [3]))), tmp_path / "m.onnx")
    assert "no layer" in succeeds("tune", tmp_path / "m.onnx", "--records", records)


def test_what_is_refused(model, records, fails, tmp_path):
    command, content = ("tune", model, "--records"), model.read_bytes()
    assert "is emulated" in fails(*command, records, "--device", "qemu:cortex-a53")
    other = "aarch64-neon" if host_architecture() == "x86_64" else "x86-64-sse4"
    assert "name a board" in fails(*command, records, "--target", other)
    assert "not for 1024" in fails(*command, records, "--threads", 1024)
    assert "positive number" in fails(*command, records, "--budget", "nan", status=2)
    assert not records.exists()
    assert "cannot write" in fails(*command, tmp_path / "missing" / "records.jsonl")
    assert "one of the files to read" in fails(*command, model)
    (notes := tmp_path / "notes.txt").write_text("not records\n")
    assert "not a file of tuning records" in fails(*command, notes)
    assert model.read_bytes() == content


@pytest.mark.slow
def test_ctrl_c_leaves_records_and_nothing_else(model, records, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "qcompile", "tune", model, "--records", records],
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A shell's background jobs inherit an ignored Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (
            records.exists() and b"knobs" in records.read_bytes()
        ):
            time.sleep(0.02)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert children
    assert psutil.wait_procs(children, 10)[1] == []
    assert list(scratch.iterdir()) == []
    assert lines_of(records, "measured")
    assert not lines_of(records, "failed")


@pytest.mark.slow
def test_a_runner_that_dies_of_ctrl_c_first_fails_no_candidate(
    model, records, batches, monkeypatch, request
):
    """The signal reaches the tuner only after the whole batch, as it may on a busy machine."""
    outputs, finish = CandidateLibrary.outputs, search.Search._finish_batch

    def interrupting_the_runner(self, candidate):
        if candidate == 1:
            runner = self._model._device._channel._process
            runner.send_signal(signal.SIGINT)
            assert runner.wait() == -signal.SIGINT
        return outputs(self, candidate)

    def interrupting_the_tuner(self, task):
        wait([self._running[task][1]])
        signal.raise_signal(signal.SIGINT)
        finish(self, task)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(CandidateLibrary, "outputs", interrupting_the_runner)
    monkeypatch.setattr(search.Search, "_finish_batch", interrupting_the_tuner)
    dictate_layer_times(monkeypatch, 1, 1)
    batches(1)
    with pytest.raises(KeyboardInterrupt):
        qcompile.tune(model, records)
    assert len(lines_of(records, "measured")) == 2
    assert not lines_of(records, "failed")


def test_a_wrong_profile_still_proposes_the_right_ones_default(tmp_path):
    right = find_target("x86-64-avx512vnni")
    wrong = replace(right, vector_registers=8, l1_bytes=4096, l2_bytes=16384)
    module, _ = convolution(np.random.default_rng(0), (1, 28, 28), 64, 64)
    (best,), (misled,) = (
        tasks_of([fuse(module, target)], TuningSetup(target, 1, 1, tmp_path / "unused"), [])
        for target in (right, wrong)
    )
    assert best.default != misled.default
    assert set(misled.spaces) == {"winograd", "contraction", "contraction:vpdpwssd.512"}
    assert best.default in Proposer(misled, [misled]).propose(search.BATCH_SIZE)
