"""An unchanged model gets its library from the cache, and any change gets a new one."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array

import qcompile
from qcompile import cache, compiler, reuse
from tests.library.programs import ROOT
from tests.onnx_models import ModelBuilder
from tests.tuning.test_records import line

NAME = 'a "b"\n\\猫'
FLOAT, OPSET = onnx.TensorProto.FLOAT, make_opsetid("", 21)


def save(weight=2.0):
    """Its weights are external, so the model's own file is the same for any."""
    b = ModelBuilder()
    codes = b.input(NAME, [1, 2], "uint8")
    x = b.node("DequantizeLinear", codes, 1.0, np.uint8(0))
    save_external(b.model(b.node("MatMul", x, np.full((2, 2), weight, "float32"))))


def save_external(model):
    Path("w.bin").unlink(missing_ok=True)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch):
    """Grows with each library that is really built."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    monkeypatch.delenv(reuse.VARIABLE)
    built, write = [], compiler.write_library
    monkeypatch.setattr(
        compiler, "write_library", lambda *a, **k: built.append(a) or write(*a, **k)
    )
    save()
    Path("r.jsonl").write_text(line())
    return built


def test_the_files_and_the_report_are_the_same(builds):
    options = {"records": "r.jsonl", "input_stats": {NAME: (0, 1)}}
    Path("other").mkdir()
    first = qcompile.compile("m.onnx", "m.so", **options)
    second = qcompile.compile("m.onnx", "other/m.so", **options)
    assert len(builds) == 1
    assert first.float_layers
    assert second == replace(
        first, library="other/m.so", header="other/m.h", seconds=second.seconds
    )
    for name in ("m.so", "m.h"):
        assert Path(name).read_bytes() == Path("other", name).read_bytes()
    with pytest.raises(qcompile.CompileError, match="cannot write missing/m"):
        qcompile.compile("m.onnx", "missing/m.so", **options)


def test_new_external_data_gives_a_new_library():
    for weight in (2.0, 3.0):
        save(weight)
        qcompile.compile("m.onnx", "m.so")
        assert qcompile.load("m.so")(np.uint8([[1, 4]])).tolist() == [[5 * weight] * 2]


def test_so_does_external_data_that_shapes_the_graph():
    for shape in ([2, 3], [3, 2]):
        b = ModelBuilder()
        save_external(b.model(b.node("Reshape", b.input("x", [6], "uint8"), np.int64(shape))))
        qcompile.compile("m.onnx", "m.so")
        assert list(qcompile.load("m.so")(np.zeros(6, "uint8")).shape) == shape


def test_so_does_external_data_that_chooses_a_branch():
    """The branches differ only in their names, and in which constant they read once more."""

    def graph(nodes, inputs, output, constants=()):
        *inputs, output = (make_tensor_value_info(n, FLOAT, [1, 1]) for n in (*inputs, output))
        return make_graph(nodes, "graph", inputs, [output], constants)

    def results(condition, read):
        branches = {
            f"{name}_branch": graph([make_node("MatMul", ["xab", w], [name])], [], name)
            for name, w in zip(("then", "else"), read)
        }
        nodes = [make_node("Mul", ["x", "a"], ["xa"]), make_node("Mul", ["xa", "b"], ["xab"])]
        nodes.append(make_node("If", ["c"], ["y"], **branches))
        values = {"a": np.float32([[2]]), "b": np.float32([[3]]), "c": np.array(condition)}
        constants = [from_array(value, name) for name, value in values.items()]
        save_external(make_model(graph(nodes, ["x"], "y", constants), opset_imports=[OPSET]))
        [layer] = qcompile.compile("m.onnx", "m.so").float_layers
        return layer.tensor, qcompile.load("m.so")(np.float32([[1]])).item()

    assert [results(c, "ab") for c in (True, False)] == [("then", 12), ("else", 18)]
    assert [results(c, "aa") for c in (True, False)] == [("then", 12), ("else", 12)]


def test_entries_are_private():
    qcompile.compile("m.onnx", "m.so")
    assert {entry.stat().st_mode & 0o077 for entry in Path("cache").iterdir()} == {0}


def test_any_other_request_is_built_anew(builds):
    requests = [
        {},
        {"name": "other"},
        {"threads": 1},
        {"target": "raspberry-pi-5"},
        {"records": "r.jsonl"},
        {"fake_quant": "tract"},
        {"input_stats": {NAME: (0, 1)}},
        {"dump": "dump"},
    ]
    for count, options in enumerate(requests, 1):
        qcompile.compile("m.onnx", "m.so", **options)
        assert len(builds) == count, options
    with pytest.raises(qcompile.CompileError, match="stays in float"):
        qcompile.compile("m.onnx", "m.so", strict=True)
    Path("r.jsonl").write_text(line(knobs={"block": 8}))
    qcompile.compile("m.onnx", "m.so", records="r.jsonl")
    assert len(builds) == len(requests) + 1


@pytest.mark.parametrize("reason", ["off", "too large"])
def test_weights_can_stay_out_of_the_cache(reason, monkeypatch):
    save(1234.5)
    if reason == "off":
        monkeypatch.setenv(reuse.VARIABLE, "off")
    else:
        monkeypatch.setattr(cache, "largest_entry", lambda: 10_000)
    qcompile.compile("m.onnx", "m.so")
    weights, entries = np.full(4, 1234.5, "float32").tobytes(), list(Path("cache").iterdir())
    assert weights in Path("m.so").read_bytes()
    assert entries
    assert not any(weights in entry.read_bytes() for entry in entries)


def test_the_key_follows_all_of_the_compilers_source(tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "qcompile", tmp_path / "qcompile", symlinks=True)
    for name in ("schedules", "targets"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.setattr(cache, "_PACKAGE", package)
    keys = [cache.package_key(), cache.package_key()]
    for pattern in ("passes/*.py", "schedules/x86/*.py", "codegen/c/*.c", "codegen/**/*.in"):
        with next(package.glob(pattern)).open("a") as file:
            file.write("\n")
        keys.append(cache.package_key())
    assert len(set(keys)) == len(keys) - 1
