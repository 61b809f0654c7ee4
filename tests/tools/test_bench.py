"""What a library records of its layers, and the profile that `bench` makes of them."""

import json

import numpy as np
import pytest

import qcompile
from qcompile.cli import main
from qcompile.devices import Peak, open_device
from qcompile.layers import read_layers
from qcompile.targets import find_target
from qcompile.tools import bench
from qcompile.tools.thread_scaling import predict_scaling
from tests.devices.emulation import device_for
from tests.onnx_models import ModelBuilder, random_array

pytestmark = pytest.mark.xdist_group("bench")


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(bench, "SECONDS", 0)
    monkeypatch.setattr(bench, "WARM_UP_SECONDS", 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """An integer matmul, then a float one."""
    b, rng = ModelBuilder(), np.random.default_rng(0)
    x, w = b.input("x", ["rows", 48], "uint8"), random_array(rng, (48, 32), "int8")
    y = b.node("Cast", b.node("MatMulInteger", x, w), to=1, outputs="first")
    y = b.node("MatMul", y, random_array(rng, (32, 16)), outputs="second")
    path = tmp_path_factory.mktemp("bench") / "model.onnx"
    path.write_bytes(b.model(y).SerializeToString())
    return path


@pytest.fixture(scope="module")
def library(model):
    return qcompile.compile(model, model.with_suffix(".so"), shapes={"x": [[8, 48], [64, 48]]})


def test_a_library_records_its_layers(library):
    (variants,) = read_layers(library.library).values()
    for rows, layers in zip((8, 64), variants, strict=True):
        facts = [(x.tensor, x.precision, x.shape, x.multiply_adds, x.live_bytes) for x in layers]
        assert [fact[:4] for fact in facts] == [
            ("first", "uint8", (rows, 32), rows * 48 * 32),
            ("second", "float32", (rows, 16), rows * 32 * 16),
        ]
        assert all(4 * rows * 32 <= fact[4] <= library.arena_bytes for fact in facts)
        assert layers[1].moved_bytes == 4 * (rows * 32 + 32 * 16 + rows * 16)
        assert all("matmul" in layer.op and layer.method for layer in layers)


def test_the_profile(library, capsys):
    timing = qcompile.bench(library.library, threads=1, per_layer=True)
    for variant in timing.variants:
        assert [row.layer.tensor for row in variant.layers] == ["first", "second"]
        assert sum(row.share for row in variant.layers) == pytest.approx(1)
        assert all(row.median_ms > 0 and row.of_peak > 0 and row.bound for row in variant.layers)
    assert "measured peak" in str(timing)
    assert "64x16   'second'\nserial share: " in str(timing)
    assert str(timing).splitlines()[-1].startswith("slowest layer: ")

    assert main(["bench", library.library, "--per-layer", "--json"]) == 0
    first, _ = json.loads(capsys.readouterr().out)["variants"][0]["layers"]
    assert {"tensor", "method", "multiply_adds", "median_ms", "share", "of_peak"} <= first.keys()


def test_the_prediction_counts_serial_steps_and_idle_cores():
    scaling = predict_scaling(np.array([1, 1, 2, 4]), np.array([0, 1, 3, 16]))
    assert (scaling.serial_share, scaling.narrow_share) == (0.25, 0.25)
    times = {2: 2 + 4 / 3 + 2, 4: 2 + 2 / 3 + 1, 8: 2 + 2 / 3 + 0.5}
    assert scaling.speed_ups == pytest.approx({cores: 8 / time for cores, time in times.items()})


def test_the_serial_share_follows_the_size(model, tmp_path):
    qcompile.compile(model, tmp_path / "m.so", dims={"rows": "1..4096"})
    one, many = (
        qcompile.bench(tmp_path / "m.so", threads=1, per_layer=True, dims={"rows": rows}).as_dict()
        for rows in (1, 4096)
    )
    (one,), (many,) = one["variants"], many["variants"]
    assert (one["scaling"]["serial_share"], many["scaling"]["serial_share"]) == pytest.approx(
        (1, 0)
    )
    assert [layer["iterations"] for layer in one["layers"]] == [1, 1]
    assert many["scaling"]["speed_ups"][8] > 6


@pytest.mark.parametrize("target", ["aarch64-i8mm", "armv7"])
def test_through_a_runner(model, tmp_path, target):
    device, path = device_for(find_target(target)), tmp_path / "m.so"
    qcompile.compile(model, path, target=target)
    (variant,) = qcompile.bench(path, device=device, per_layer=True).variants
    assert [row.layer.tensor for row in variant.layers] == ["first", "second"]
    assert all(row.median_ms > 0 for row in variant.layers)
    assert device == "local" or all(row.of_peak is None for row in variant.layers)
    with open_device(device) as opened:
        loaded = opened.load(path)
        assert all(loaded.peak(what, 4096) > 0 for what in Peak)


def test_a_model_that_refuses_random_inputs_is_named(tmp_path):
    b = ModelBuilder()
    beyond = b.node("Add", b.input("ids", [4], "int64"), np.int64(9))
    model = b.save(tmp_path / "m.onnx", b.node("Gather", np.float32([1, 2]), beyond))
    qcompile.compile(model, tmp_path / "m.so")
    with pytest.raises(qcompile.InputError, match=r"m\.so refuses random inputs: an index"):
        qcompile.bench(tmp_path / "m.so")
