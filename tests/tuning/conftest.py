import numpy as np
import onnx
import pytest

from tests.cli.conftest import fails, succeeds
from tests.onnx_models import ModelBuilder, random_array

__all__ = ["fails", "succeeds"]


def save_model(path, size=12, seed=0):
    """Two pointwise convolutions that differ only in their values, and a depthwise one."""
    rng, builder = np.random.default_rng(seed), ModelBuilder()
    x, zero = builder.input("x", [1, 16, size, size], "uint8"), np.uint8(120)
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
