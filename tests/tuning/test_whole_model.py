"""What comes into force, with made-up libraries on a made-up device, whose time is simulated."""

from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from qcompile.errors import DeviceError
from qcompile.schedules.core.records import model_record, read_records
from qcompile.schedules.core.settings import ModelSettings
from qcompile.targets import find_target
from qcompile.tuning import decisions
from qcompile.tuning.cores import CoreKind, DataCache
from qcompile.tuning.model_builds import ModelBuild
from qcompile.tuning.model_timer import ModelTimer
from qcompile.tuning.significance import is_faster, is_settled
from qcompile.tuning.tasks import TuningSetup
from qcompile.tuning.whole_model import WholeModel

DEFAULT = ModelSettings(threads=4)
SMALL, LARGE = (replace(DEFAULT, l1_bytes=1 << 15, l2_bytes=1 << n) for n in (18, 21))


class SimulatedBoard:
    """Stands in for the clock, the builds and the fleet. A turn takes a second."""

    stopped = False

    def __init__(self, folder, monkeypatch):
        self.folder, self.records = folder, folder / "records.jsonl"
        self.elapsed, self.budget, self.built = 0, 1000, 0
        self.seconds, self.outputs = {}, {}  # by l2_bytes
        self._noise = np.random.default_rng(0)
        monkeypatch.setattr(ModelTimer, "_load", lambda _, device, build: self._load(build))
        self.setup = TuningSetup(find_target("raspberry-pi-5"), 4, 4, self.records)

    @property
    def left(self):
        return self.budget - self.elapsed

    def start(self):
        return WholeModel("key", self, self.setup, self, self)

    def in_force(self):
        record = self.records.exists() and model_record(read_records(self.records), "key", 4)
        return record.settings if record else None

    def library(self, settings):
        self.built += 1
        (path := self.folder / str(self.built) / "model.so").parent.mkdir()
        path.write_text(str(settings))
        return ModelBuild(settings, path, [None])

    def seconds_at(self, *_):
        return 0

    seconds_for = seconds_at

    def submit(self, job):
        (future := Future()).set_result(job(SimpleNamespace(name="board")))
        return future

    def reconnect(self, _):
        pass

    def _load(self, build):
        assert build.path.exists()
        key = build.settings.l2_bytes

        def time_call(*_):
            if isinstance(seconds := self.seconds.get(key, 1), Exception):
                raise seconds
            self.elapsed += 0.5
            return seconds * self._noise.normal(1, 0.01)

        return SimpleNamespace(time_call=time_call, outputs=lambda _: self.outputs.get(key))


@pytest.fixture
def simulated(tmp_path, monkeypatch):
    return SimulatedBoard(tmp_path, monkeypatch)


def wins(rng, ratio, noise):
    """Whether a library wins, on a machine that drifts and now and then stalls."""
    times = np.empty((0, 2))
    while not is_settled(times):
        stalls = np.where(rng.random(2) < 0.05, 3, 1)
        row = rng.uniform(1, 2) * stalls * rng.normal([ratio, 1], noise)
        times = np.vstack([times, row])
    return is_faster(times)


@pytest.mark.parametrize(
    ("ratio", "noise", "least", "most"),
    [(1, 0.05, 0, 8), (1.02, 0.02, 0, 0), (0.98, 0.01, 190, 200), (0.9, 0.05, 190, 200)],
)
def test_noise_rarely_wins_and_a_gain_rarely_loses(ratio, noise, least, most):
    rng = np.random.default_rng(0)
    assert least <= sum(wins(rng, ratio, noise) for _ in range(200)) <= most


def test_settings_must_beat_those_in_force(simulated):
    simulated.seconds = {SMALL.l2_bytes: 0.8, LARGE.l2_bytes: 0.9}
    whole = simulated.start()
    assert whole.challenge("small", SMALL)
    assert not whole.challenge("large", LARGE)
    assert simulated.in_force() == SMALL
    assert whole.seconds / whole.default_seconds == pytest.approx(0.8, abs=0.02)


def test_settings_must_beat_the_default_too(simulated):
    simulated.seconds = {SMALL.l2_bytes: 0.8}
    assert (whole := simulated.start()).challenge("small", SMALL)
    simulated.seconds = {SMALL.l2_bytes: 1.2, LARGE.l2_bytes: 1.1}
    assert not whole.challenge("large", LARGE)
    assert simulated.in_force() == DEFAULT


@pytest.mark.parametrize("fault", ["differs", "ended early"])
def test_a_fast_library_that_is_wrong_or_crashes_fails(fault, simulated):
    simulated.seconds = {SMALL.l2_bytes: 0.5 if fault == "differs" else DeviceError(fault)}
    simulated.outputs = {SMALL.l2_bytes: [b"other"]} if fault == "differs" else {}
    assert not (whole := simulated.start()).challenge("small", SMALL)
    assert fault in whole.trials[0].verdict
    assert simulated.in_force() is None


def test_nothing_wins_without_time_for_enough_rounds(simulated, monkeypatch):
    simulated.seconds, simulated.budget = {SMALL.l2_bytes: 0.5}, 8
    whole = simulated.start()
    assert not whole.challenge("not begun", SMALL)
    monkeypatch.setattr(ModelTimer, "comparison_seconds", lambda *_: 0)
    assert not whole.challenge("cut short", SMALL)
    assert [trial.verdict for trial in whole.trials] == ["no time"] * 2
    assert simulated.in_force() is None


@pytest.mark.parametrize(("seconds", "kept"), [(0.9, SMALL), (1.05, DEFAULT)])
@pytest.mark.parametrize("own", [False, True])
def test_earlier_records_are_checked_again(seconds, kept, own, simulated):
    simulated.seconds = {SMALL.l2_bytes: seconds}
    simulated.start().resume(SMALL, own=own)
    assert simulated.in_force() == kept


def test_a_run_without_time_to_check_them_keeps_the_models_own_records(simulated):
    simulated.seconds = {SMALL.l2_bytes: 0.8}
    assert simulated.start().challenge("small", SMALL)
    simulated.budget = simulated.elapsed + 5
    (whole := simulated.start()).resume(SMALL, own=True)
    whole.finish()
    assert simulated.in_force() == SMALL


def test_a_shared_cache_is_tried_whole_and_in_part(simulated):
    simulated.seconds = {1 << 20: 0.9, 1 << 18: 0.8}
    kinds = [CoreKind(4, (DataCache(1, 1 << 15, 1), DataCache(2, 1 << 20, 4)))]
    decisions.decide_caches(whole := simulated.start(), simulated.setup, kinds)
    assert [trial.verdict for trial in whole.trials] == ["kept", "kept"]
    assert simulated.in_force() == SMALL
