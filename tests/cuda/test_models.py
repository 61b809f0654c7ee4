"""Whole models give a CPU's bits, through the real host code."""

import numpy as np
import pytest

import qcompile
from qcompile.devices import random_inputs
from tests.cuda.conftest import TARGET
from tests.models import test_lstm
from tests.models.test_detection import DETECTORS, detector, random_scene, with_ties
from tests.onnx_models import corpus_file
from tests.tensorflow.graphs import Graph
from tests.tflite_models import ModelBuilder

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cuda")]


@pytest.fixture
def compare(gpu, tmp_path):
    """Makes two calls, so that a state counts. Returns the GPU's report."""

    def compare(path, feed=lambda model: random_inputs(model.inputs), **options):
        cpu = qcompile.load(qcompile.compile(path, tmp_path / "cpu.so", **options).library)
        report = qcompile.compile(path, tmp_path / "gpu.so", target=TARGET, **options)
        feeds = feed(cpu)
        inputs = [feeds[port.name] for port in cpu.inputs]
        for outputs in gpu.run(report.library, inputs, inputs):
            for found, (name, expected) in zip(outputs, cpu.run(feeds).items(), strict=True):
                assert found.tobytes() == expected.tobytes(), name
        return report

    return compare


@pytest.mark.parametrize(
    ("name", "rounding"),
    [
        ("mlperf_ad01_int8.tflite", "fp32"),
        ("mlperf_kws_dscnn_int8.tflite", "tflite"),
        ("mlperf_resnet8_int8.tflite", "fp32"),
        ("mlperf_vww_int8.tflite", "fp32"),
        ("utensor_mnist_mlp_eightbit.pb", "fp32"),
    ],
)
def test_published_models(name, rounding, compare):
    report = compare(corpus_file(f"models/{name}"), rounding=rounding)
    assert "has not yet run on hardware" in str(report)


def test_fake_quants_whose_ranges_are_inputs(compare, tmp_path):
    graph, rng = Graph(), np.random.default_rng(0)
    for op, shape in ("FakeQuantWithMinMaxVars", ()), ("FakeQuantWithMinMaxVarsPerChannel", 7):
        arrays = rng.normal(size=(50, 7)), -rng.random(shape), rng.random(shape)
        graph.node(op, *(graph.feed(np.asarray(a, np.float32)) for a in arrays), num_bits=5)
    compare(graph.save(tmp_path), lambda _: graph.feeds)


def test_detection(compare, gpu, tmp_path):
    (tmp_path / "m.tflite").write_bytes(detector(**DETECTORS["regular, uint8"]))
    rng = np.random.default_rng(0)
    report = compare(tmp_path / "m.tflite", lambda model: random_scene(rng, model, 0.05))
    assert not report.scalar_layers
    assert not any(b".local" in image.ptx for image in gpu.images)


def test_an_lstm(compare, tmp_path):
    (tmp_path / "m.tflite").write_bytes(test_lstm.single("int8", (1, 3, 7)))
    compare(tmp_path / "m.tflite")


def test_top_k(compare, tmp_path):
    b, rng, feeds, outputs = ModelBuilder(), np.random.default_rng(0), {}, []
    for shape, k, dtype in ([1001], 5, "uint8"), ([140, 70], 9, "float32"):
        x = b.input(f"x{k}", shape, dtype)
        feeds[x] = with_ties(rng, shape, dtype)
        outputs += b.op("TOPK_V2", [x, k], [b.tensor(dtype), b.tensor("int32")])
    (tmp_path / "m.tflite").write_bytes(b.model(*outputs))
    compare(tmp_path / "m.tflite", lambda _: feeds)
