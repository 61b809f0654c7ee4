import json

import numpy as np
import onnx
import pytest

from qcompile.tuning import heat, search, whole
from tests.cli.conftest import fails, succeeds
from tests.devices.conftest import board, server
from tests.onnx_models import ModelBuilder, random_array

__all__ = ["board", "fails", "server", "succeeds"]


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
    """Sets how many small batches a run has, so that no test depends on the machine's speed."""
    monkeypatch.setattr(search, "BATCH", 3)
    monkeypatch.setattr(heat, "TURN_SECONDS", 0)
    monkeypatch.setattr(whole, "PROFILE_SECONDS", 0)
    monkeypatch.setattr(whole, "COMPARISON_SECONDS", 0)
    return lambda count: monkeypatch.setattr(search, "MOST_BATCHES", count)


@pytest.fixture
def records(tmp_path):
    return tmp_path / "records.jsonl"


def lines_of(records, *outcomes):
    stored = map(json.loads, records.read_text().splitlines())
    return [line for line in stored if line["outcome"] in outcomes]
