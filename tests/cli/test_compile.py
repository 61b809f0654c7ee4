"""The `compile` command, through to a library that runs."""

import json

import numpy as np
import onnx
import pytest

import qcompile
from tests.onnx_models import ModelBuilder


@pytest.fixture
def model(tmp_path):
    """y = 2 * relu(x), where x is named "a=b:0" and has the shape [batch, 3]."""
    builder = ModelBuilder()
    positive = builder.node("Relu", builder.input("a=b:0", ["batch", 3]))
    doubled = builder.node("Add", positive, positive)
    onnx.save(builder.model(doubled), tmp_path / "model.onnx")
    return tmp_path / "model.onnx", positive


def test_shapes_make_variants_and_the_name_is_the_prefix(tmp_path, model, succeeds):
    shapes = ["--shape", "a=b:0=1,3", "--shape=a=b:0=2,3"]
    report = succeeds("compile", model[0], "-o", tmp_path / "m.so", *shapes, "--name", "net")
    assert "m.so" in report
    assert " net_run(" in (tmp_path / "m.h").read_text()
    loaded = qcompile.load(tmp_path / "m.so")
    assert loaded(np.float32([[-1, 0, 2]])).tolist() == [[0, 0, 4]]
    assert loaded(np.ones((2, 3), np.float32)).tolist() == [[2, 2, 2]] * 2


def test_a_cut_and_the_report_as_json(tmp_path, model, succeeds):
    path, middle = model
    options = ["--outputs", middle, "--threads", 2, "--rounding", "fp32", "--json"]
    report = json.loads(succeeds("compile", path, "-o", tmp_path / "m.so", *options))
    assert report["library_bytes"] == (tmp_path / "m.so").stat().st_size
    outputs = qcompile.load(tmp_path / "m.so").run({"a=b:0": np.float32([[-1, 0, 2]])})
    assert {name: y.tolist() for name, y in outputs.items()} == {middle: [[0, 0, 2]]}


def test_errors_are_one_line_and_write_nothing(tmp_path, model, fails):
    (tmp_path / "page.onnx").write_text("<html></html>")
    output = ["-o", tmp_path / "m.so"]
    assert "page.onnx" in fails("compile", tmp_path / "page.onnx", *output)
    assert "absent.onnx" in fails("compile", tmp_path / "absent.onnx", *output)
    assert "x86-64-avx2" in fails("compile", model[0], *output, "--target", "x86-64-avx3")
    assert "C identifier" in fails("compile", model[0], *output, "--name", "a-b")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "page.onnx"]
