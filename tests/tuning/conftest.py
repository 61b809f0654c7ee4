import json

import numpy as np
import onnx
import pytest

from qcompile.tuning import batch, clock, decisions, fleet, model_timer, search, tuner
from tests.cli.conftest import fails, succeeds
from tests.devices.conftest import board, library, server
from tests.onnx_models import ModelBuilder, random_array

__all__ = ["board", "fails", "library", "server", "succeeds"]


def save_model(path, seed=0):
    """Two pointwise convolutions that differ only in their values, and a depthwise one."""
    rng, builder = np.random.default_rng(seed), ModelBuilder()
    x, zero = builder.input("x", [1, 16, 12, 12], "uint8"), np.uint8(120)
    outputs = []
    for groups, window in (1, 1), (1, 1), (16, 3):
        weights = random_array(rng, (16, 16 // groups, window, window), "int8")
        operands = x, 0.1, zero, weights, 0.004, np.int8(0), 0.1, zero
        outputs.append(builder.node("QLinearConv", *operands, group=groups, pads=[window // 2] * 4))
    onnx.save(builder.model(*outputs), path)
    return path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tuning") / "model.onnx")


@pytest.fixture
def batches(monkeypatch):
    """Sets how many small batches a run has, so that no test depends on the machine's speed.

    The budget never runs out, only a true hang meets a timeout, and all tasks seem equally slow.
    Nothing is tuned but each layer's own schedule.
    """
    weigh = decisions.weigh_tasks

    def weigh_evenly(whole, tasks):
        weigh(whole, tasks)
        for task in tasks:
            assert task.seconds > 0
            task.seconds = 1e-5

    monkeypatch.setattr(decisions, "weigh_tasks", weigh_evenly)
    monkeypatch.setattr(decisions, "_CLOSE_RATIO", 0)
    monkeypatch.setattr(tuner._Run, "decide_for_the_board", lambda *_: None)
    monkeypatch.setattr(clock.Clock, "elapsed", 0.0)
    monkeypatch.setattr(batch, "HANG_SECONDS", 60)
    monkeypatch.setattr(fleet, "RECONNECT_SECONDS", 60)
    monkeypatch.setattr(search, "BATCH_SIZE", 3)
    monkeypatch.setattr(batch, "TURN_SECONDS", 0)
    monkeypatch.setattr(model_timer, "LEAST_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(model_timer, "TURN_SECONDS", 0)
    monkeypatch.setattr(model_timer, "SURVEY_ROUNDS", 1)
    return lambda count: monkeypatch.setattr(search, "MOST_BATCHES", count)


@pytest.fixture
def records(tmp_path):
    return tmp_path / "records.jsonl"


def lines_of(records, *outcomes):
    stored = map(json.loads, records.read_text().splitlines())
    return [line for line in stored if line.get("outcome") in outcomes]
