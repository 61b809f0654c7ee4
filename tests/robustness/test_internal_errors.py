"""A bug in any stage reaches the user as one line that names the layer and takes the blame."""

import numpy as np
import pytest

import qcompile
from qcompile.cli import main
from qcompile.errors import CompileError
from tests.onnx_models import ModelBuilder

# For each stage, a function that it calls for the layer, and the words for what it was doing.
_STAGES = {
    "passes": ("qcompile.passes.integer_products.op_name", "optimizing"),
    "fusion": ("qcompile.lowering.fuse.reduces_rows", "fusing"),
    "scheduling": ("qcompile.schedules.core.kernel.Kernel.read", "scheduling"),
    "lowering": ("qcompile.schedules.tir.strips._strips", "building"),
    "llvm": ("qcompile.codegen.cpu.kernels.codegen_build", "building"),
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CACHE", "off")
    b = ModelBuilder()
    x, w = b.input("x", [4, 16]), np.ones([16, 64], np.float32)
    return b.save(tmp_path / "model.onnx", b.node("MatMul", x, w, outputs="scores"))


def _break(monkeypatch, name, exception):
    def fail(*_, **__):
        raise exception

    monkeypatch.setattr(name, fail)


def _assert_blames_qcompile(error, activity):
    assert f"internal error while {activity} the layer 'scores'" in str(error)
    assert "a fault of qcompile" in str(error)
    assert "planted" in str(error)
    assert "second line" not in str(error)
    assert "planted\nsecond line" in str(error.__cause__)


@pytest.mark.parametrize("stage", _STAGES)
def test_compile(stage, model, monkeypatch):
    function, activity = _STAGES[stage]
    _break(monkeypatch, function, IndexError("planted\nsecond line"))
    with pytest.raises(CompileError) as raised:
        qcompile.compile(model, model.with_suffix(".so"))
    _assert_blames_qcompile(raised.value, activity)
    assert [path.name for path in model.parent.iterdir()] == [model.name]


def test_inspect(model, monkeypatch):
    _break(monkeypatch, _STAGES["passes"][0], bug := ZeroDivisionError("planted\nsecond line"))
    with pytest.raises(CompileError) as raised:
        qcompile.inspect(model)
    _assert_blames_qcompile(raised.value, "optimizing")
    assert raised.value.__cause__ is bug


def test_tune(model, monkeypatch):
    _break(
        monkeypatch,
        "qcompile.schedules.core.knobs.Space.__init__",
        IndexError("planted\nsecond line"),
    )
    with pytest.raises(CompileError) as raised:
        qcompile.tune(model, model.with_suffix(".jsonl"), budget=60, threads=1)
    _assert_blames_qcompile(raised.value, "scheduling")


def test_the_command_prints_one_line(model, monkeypatch, capsys):
    _break(monkeypatch, "qcompile.codegen.library.make_plan", KeyError("planted"))
    assert main(["compile", str(model), "-o", str(model.with_suffix(".so"))]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"qcompile: {model}: internal error while compiling. This is a fault of")


def test_ctrl_c_within_a_pass_is_no_fault(model, monkeypatch):
    _break(monkeypatch, _STAGES["scheduling"][0], KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        qcompile.compile(model, model.with_suffix(".so"))
