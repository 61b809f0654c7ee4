"""The examples of docs/architecture.md, in a process of their own, since they add an op."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

CHECKS = """
import sys

import numpy as np
from tvm import relax

import qcompile
from qcompile.graph import GraphBuilder, bindings_of
from tests.onnx_models import ModelBuilder, run_onnxruntime

onnx, x = ModelBuilder(), np.linspace(-3, 3, 49, dtype="float32")
y = onnx.node("Shrink", onnx.input("x", x.shape), lambd=1.5, bias=0.3)
report = qcompile.compile(onnx.save(sys.argv[1] + "/model.onnx", y), sys.argv[1] + "/model.so")
expected = run_onnxruntime(onnx.model(y), {"x": x})[y]
np.testing.assert_array_equal(qcompile.load(report.library)(x), expected)

graph = GraphBuilder()
negated = graph.emit(relax.op.negative(graph.input("x", (4,), "float32")))
module = graph.module({"y": graph.emit(relax.op.abs(graph.emit(relax.op.negative(negated))))})
left = [op_name(call) for _, call in bindings_of(remove_double_negations()(module)["main"])]
assert [*filter(None, left)] == ["relax.abs"], left
"""


def test_the_op_and_the_rewrite_work(tmp_path):
    page = (ROOT / "docs" / "architecture.md").read_text()
    program = "\n".join([*re.findall(r"```python\n(.*?)```", page, re.DOTALL), CHECKS])
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, check=True)
