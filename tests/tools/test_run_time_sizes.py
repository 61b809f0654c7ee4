"""The commands, on a model whose batch, height and width are given at run time."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image

import qcompile
from qcompile.schedules.core.records import Outcome, append_record, layer_records, read_records
from qcompile.support.input_sizes import InputSizes, read_input_sizes
from qcompile.tools.samples import Samples
from tests.cli.conftest import succeeds
from tests.onnx_models import ModelBuilder, random_array, run_onnxruntime
from tests.tuning.conftest import batches

__all__ = ["batches", "succeeds"]

pytestmark = pytest.mark.xdist_group("run-time sizes")

DIMS = {"batch": "1..3", "height": "4..40", "width": "4..64"}


def save_network(path):
    """Adds a convolution of stride 4, enlarged again, to the image. So the sides divide by 4."""
    b, rng = ModelBuilder(), np.random.default_rng(0)
    x = b.input("x", ["batch", 3, "height", "width"])
    w = random_array(rng, (8, 3, 3, 3)) / 5
    small = b.node("Conv", x, w, strides=[4, 4], pads=[1] * 4, outputs="small")
    mixed = b.node("Conv", b.node("Relu", small), random_array(rng, (3, 8, 1, 1)) / 3)
    b.node("Add", x, b.node("Resize", mixed, None, np.float32([1, 1, 4, 4])), outputs="y")
    b.node("ReduceMean", small, [2, 3], keepdims=0, outputs="scores")
    return b.save(path, "y", "scores")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_network(tmp_path_factory.mktemp("sizes") / "model.onnx")


@pytest.fixture(scope="module")
def library(model):
    qcompile.compile(model, model.with_suffix(".so"), dims=DIMS)
    return model.with_suffix(".so")


def save_arrays(folder, shapes):
    folder.mkdir()
    rng = np.random.default_rng(1)
    arrays = [random_array(rng, shape) for shape in shapes]
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array)
    return arrays


def test_run_takes_each_array_at_its_own_size(model, library, tmp_path):
    arrays = save_arrays(tmp_path / "in", [(2, 3, 8, 12), (3, 40, 4), (4, 3, 4, 8)])
    results = qcompile.run(library, tmp_path / "in", tmp_path / "out.npz", top=1, threads=1)
    calls = {0: arrays[0], 2: arrays[1][None], 3: arrays[2][:2], 5: arrays[2][2:]}
    expected = {first: run_onnxruntime(model, {"x": x}) for first, x in calls.items()}
    scores = np.concatenate([each["scores"] for each in expected.values()])
    for saved in np.load(tmp_path / "out.npz"), results.outputs:
        assert {*saved} - {"sample_names"} == {"scores", *(f"y/{first}" for first in calls)}
        np.testing.assert_allclose(saved["scores"], scores, atol=1e-5)
        for first, each in expected.items():
            np.testing.assert_allclose(saved[f"y/{first}"], each["y"], atol=1e-5, strict=True)
    assert [guesses[0].index for guesses in results.classes] == scores.argmax(1).tolist()
    assert "float32 [1..2, 3, 4..40, 4..12]" in str(qcompile.run(library, tmp_path / "in"))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 3, 44, 8), r"expected \[batch=1..3, 3, height=4..40, width=4..64\]$"),
        ((1, 8, 44, 3), "transpose the array"),
        ((1, 3, 6, 8), r"0.npy: .*height may be any multiple of 4"),
    ],
)
def test_run_refuses_a_size_that_does_not_fit(library, tmp_path, shape, message):
    save_arrays(tmp_path / "in", [shape])
    with pytest.raises(qcompile.InputError, match=message):
        qcompile.run(library, tmp_path / "in", threads=1)


@pytest.mark.parametrize(
    ("own", "taken"),
    [((12, 20), (12, 20)), ((13, 23), (12, 24)), ((400, 200), (40, 20)), ((1, 3), (4, 12))],
)
@pytest.mark.parametrize("name", ["upright.png", "sideways.jpg", "sideways.tiff"])
def test_an_image_gets_the_nearest_valid_size(library, tmp_path, own, taken, name):
    pixels = random_array(np.random.default_rng(0), (*own, 3), "uint8")
    exif = Image.Exif()
    if "sideways" in name:
        exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels) if exif else pixels).save(tmp_path / name, exif=exif)
    (sample,) = Samples(tmp_path / name, read_input_sizes(library))
    assert sample.inputs["x"].shape == (1, 3, *taken)
    if own == taken and "jpg" not in name:
        np.testing.assert_allclose(sample.inputs["x"][0], pixels.transpose(2, 0, 1) / 255)


def test_a_fixed_height_keeps_the_proportions_of_a_line_of_text(tmp_path):
    Image.new("RGB", (100, 24)).save(tmp_path / "line.png")
    port = qcompile.runtime.Port("x", (1, 3, 48, range(32, 961)), np.dtype("float32"))
    (sample,) = Samples(tmp_path / "line.png", [[port]])
    assert sample.inputs["x"].shape == (1, 3, 48, 200)


def test_sizes_that_depend_on_each_other_are_found():
    a, b = (["a", 1, 100], ["b", 50, 60])
    ports = tuple(
        qcompile.runtime.Port(x, (range(m, n + 1),), np.dtype("int8")) for x, m, n in (a, b)
    )
    sizes = InputSizes(ports, (("a",), ("b",)), [([[2, a], [-1, b]], False)])  # 2a == b
    assert sizes.nearest({"a": 1}) == {"a": 25, "b": 50}
    assert sizes.nearest({"b": 100}) == {"a": 30, "b": 60}


def test_bench_gives_the_figures_of_the_chosen_size(library, monkeypatch, succeeds):
    for name in "SECONDS", "WARM_UP_SECONDS":
        monkeypatch.setattr(f"qcompile.tools.bench.{name}", 0)
    assert "'x' [2, 3, 16, 24] (batch=2, height=16, width=24)" in str(qcompile.bench(library))
    flags = "--shape", "*=1,3,8,60", "--per-layer", "--json", "--threads", "1"
    (variant,) = json.loads(succeeds("bench", library, *flags))["variants"]
    assert variant["sizes"] == {"batch": 1, "height": 8, "width": 60}
    first = next(layer for layer in variant["layers"] if layer["multiply_adds"])
    assert (first["shape"], first["multiply_adds"]) == ([1, 2, 15, 8], 2 * 15 * 8 * 27)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"height": 11}}, "cannot take height=11; the nearest is height=12"),
        ({"dims": {"height": 44}}, r"outside its range, 4\.\.40"),
        ({"dims": {"depth": 4}}, "no run-time dimension 'depth', only 'batch'"),
        ({"shapes": {"x": (1, 3, 8)}}, r"expected \[1..3, 3, 4..40, 4..64\]"),
        ({"shapes": {"z": (1,)}}, "no input 'z'"),
        ({"shapes": {"x": (1, 3, 8, 8)}, "dims": {"width": 4}}, "width 4, but --shape 8"),
    ],
)
def test_bench_refuses_sizes_that_the_library_does_not_take(library, options, message):
    with pytest.raises(qcompile.InputError, match=message):
        qcompile.bench(library, **options)


def test_inspect_shows_the_ranges(model, library):
    for facts in qcompile.inspect(library), qcompile.inspect(model, dims=DIMS):
        assert "'x' float32 [batch=1..3, 3, height=4..40, width=4..64]" in str(facts)
        assert "height: the graph takes any multiple of 4 from 4 to 40" in str(facts)
        (variant,) = json.loads(json.dumps(facts.as_dict()))["variants"]
        assert variant["inputs"][0]["shape"][2]["high"] == 40


def test_verify_checks_the_layers_at_both_ends(model, library):
    result = qcompile.verify(model, library, per_layer=True, threads=1)
    assert result.passed, result.reason
    assert len(result.layers) == 3
    ends = {name: f"{sizes[0]}..{sizes[-1]}" for name, sizes in result.sizes.items()}
    assert ends == DIMS


@pytest.mark.slow
def test_a_model_is_quantized_on_mixed_sizes_and_stays_open(model, tmp_path):
    shapes = [(1 + n % 2, 3, 4 + 4 * (n % 7), 8 + 8 * (n % 5)) for n in range(18)]
    save_arrays(tmp_path / "in", shapes)
    quantized, library = tmp_path / "int8.onnx", tmp_path / "int8.so"
    assert qcompile.quantize(model, tmp_path / "in", quantized, dims=DIMS).layers == 2
    assert onnx.load(quantized).graph.input[0].type == onnx.load(model).graph.input[0].type
    qcompile.compile(quantized, library, dims=DIMS, target="x86-64-avx2")
    options = {"original": model, "per_layer": True, "threads": 1, "page": tmp_path / "page.html"}
    result = qcompile.verify(quantized, library, tmp_path / "in", device="qemu:max", **options)
    assert result.passed, result.reason
    assert result.sizes["width"] == [8, 16, 24, 32, 40]
    assert result.accuracy.layers
    assert all(0 < output.rms < 0.05 for output in result.accuracy.outputs)


@pytest.mark.slow
def test_records_of_one_size_apply_to_the_ranges(model, library, tmp_path, batches):
    batches(1)
    records, tuned = tmp_path / "records.jsonl", tmp_path / "tuned.so"
    with pytest.raises(qcompile.CompileError, match="--at: the graph cannot take width=9"):
        qcompile.tune(model, records, dims=DIMS, at={"width": 9})
    report = qcompile.tune(model, records, threads=1, dims=DIMS, at={"width": 60})
    assert report.sizes == {"batch": 2, "height": 16, "width": 60}
    assert report.trials
    assert not report.failures
    # Whether anything wins depends on the clock, so one of the measured candidates is declared to.
    known = layer_records(read_records(records), report.target, 1)
    tried = next(each for each in known if each.outcome == Outcome.MEASURED)
    records.unlink()
    append_record(records, replace(tried, outcome=Outcome.WON))
    assert qcompile.compile(model, tuned, dims=DIMS, records=records).records.used == 1
    for shape in (1, 3, 4, 4), (3, 3, 40, 64):
        x = random_array(np.random.default_rng(0), shape)
        np.testing.assert_array_equal(
            qcompile.load(tuned, 1)(x)[0], qcompile.load(library, 1)(x)[0]
        )


@pytest.mark.slow
def test_quantize_gives_every_sample_the_constants(tmp_path):
    b = ModelBuilder()
    x = b.node("Mul", b.input("x", [1, "length", 16]), b.input("gain", [1, "length", 1]))
    y = b.node("MatMul", x, random_array(np.random.default_rng(0), (16, 16)))
    model, quantized = b.save(tmp_path / "model.onnx", y), tmp_path / "int8.onnx"
    first, *_ = save_arrays(tmp_path / "in", [(1, 30 - n, 16) for n in range(12)])
    options = {"dims": {"length": "1..30"}, "consts": {"gain": 50}}
    assert qcompile.quantize(model, tmp_path / "in", quantized, **options).layers == 1
    feeds = {"x": first, "gain": np.full((1, 30, 1), 50, np.float32)}
    found, expected = (run_onnxruntime(each, feeds)[y] for each in (quantized, model))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
