"""Quantized models are judged by ONNX Runtime, against the float ones."""

import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import qcompile
from qcompile import CompileError, InputError
from tests.cli.conftest import fails, succeeds
from tests.onnx_models import ModelBuilder, corpus_file, random_array, run_onnxruntime

__all__ = ["fails", "succeeds"]


class Net(ModelBuilder):
    def __init__(self, opset=17):
        super().__init__(opset)
        self.rng = np.random.default_rng(0)

    def weights(self, *shape, terms=100):
        return random_array(self.rng, shape) / np.float32(terms**0.5)

    def conv(self, x, before, after, **more):
        kernel = self.weights(after, before, 3, 3, terms=9 * before)
        return self.node("Conv", x, kernel, self.weights(after), pads=[1] * 4, **more)

    def norm(self, x, channels, **more):
        gain, shift, mean, variance = self.rng.uniform(0.5, 1.5, (4, channels)).astype("float32")
        return self.node("BatchNormalization", x, gain, shift - 1, mean - 1, variance, **more)

    def dense(self, x, before, after):
        product = self.node("MatMul", x, self.weights(before, after, terms=before))
        return self.node("Add", product, self.weights(after))


def residual(opset=17):
    n = Net(opset)
    x = n.conv(n.input("x", ["batch", 3, 8, 8]), 3, 8, outputs="stem", name="Conv_0")
    x = n.node("Relu", n.norm(x, 8, outputs="normed"), outputs="rectified")
    x = n.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = n.node("Relu", n.node("Add", x, n.norm(n.conv(x, 8, 8), 8)))
    x = n.node("Flatten", n.node("GlobalAveragePool", x))
    return n.model(n.node("Gemm", x, n.weights(5, 8, terms=8), n.weights(5), transB=1))


def old_export():
    model = residual(opset=7)
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    return model


def detector():
    n = Net()
    x = n.conv(n.input("x", [1, 3, 8, 8]), 3, 8)
    x = n.node("Mul", x, n.node("Sigmoid", x))
    a, b = n.node("Split", x, axis=1, outputs=2)
    x = n.node("Concat", a, n.node("Clip", n.conv(b, 4, 4), 0.25, 6.0), axis=1)
    x = n.node("ConvTranspose", x, n.weights(8, 4, 2, 2, terms=8), n.weights(4), strides=[2, 2])
    x = n.node("LeakyRelu", x)
    boxes = n.node("Mul", n.conv(x, 4, 4), 640.0, outputs="boxes")
    scores = n.node("Sigmoid", n.conv(x, 4, 2), outputs="scores")
    return n.model(n.node("Concat", boxes, scores, axis=1, outputs="y"), scores)


def attention():
    n = Net()
    x = n.input("x", [1, 6, 16])
    q, k, v = (n.dense(x, 16, 16) for _ in range(3))
    scores = n.node("Mul", n.node("MatMul", q, n.node("Transpose", k, perm=[0, 2, 1])), 0.25)
    masked = n.node("Add", scores, np.triu(np.full((6, 6), -np.inf, np.float32), 1))
    x = n.node("Add", x, n.node("MatMul", n.node("Softmax", masked), v))
    x = n.node("LayerNormalization", x, 1 + n.weights(16), n.weights(16))
    return n.model(n.dense(x, 16, 4))


def odd_products():
    n = Net()
    x = n.node("MatMul", n.weights(4, 6, terms=6), n.input("x", [2, 6, 8]))
    x = n.node("Reshape", n.node("MatMul", x, n.weights(2, 8, 8, terms=8)), [8, 8])
    tied = n.constant(n.weights(8, 8, terms=8))
    x = n.node("Gemm", x, tied, n.weights(1, 8), alpha=0.5, beta=2.0)
    return n.model(n.node("Gemm", x, tied, transB=1))


def quantized(folder, model, count=32, **options):
    """The report and the samples."""
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "float.onnx")
    shape = [d.dim_value or 1 for d in model.graph.input[0].type.tensor_type.shape.dim]
    samples = random_array(np.random.default_rng(1), [count, *shape])
    np.save(folder / "x.npy", samples)
    paths = folder / "float.onnx", folder / "x.npy", folder / "int8.onnx"
    return qcompile.quantize(*paths, **options), samples


@pytest.mark.parametrize("make", [residual, old_export, detector, attention, odd_products])
def test_the_result_is_standard_close_to_float_and_all_in_integers(tmp_path, make):
    report, samples = quantized(tmp_path, make())
    result = onnx.load(report.model)
    onnx.checker.check_model(result, full_check=True)
    assert [opset.domain for opset in result.opset_import] == [""]
    assert (report.samples, report.float_layers) == (len(np.concatenate(samples)), ())
    assert qcompile.inspect(report.model).precision.integer_share == 1
    expected = run_onnxruntime(tmp_path / "float.onnx", {"x": samples[0]})
    actual = run_onnxruntime(result, {"x": samples[0]})
    assert list(actual) == list(expected)
    for name, values in expected.items():
        assert np.linalg.norm(actual[name] - values) < 0.05 * np.linalg.norm(values)


@pytest.mark.parametrize(
    ("target", "dtype"), [("x86-64", "uint8"), ("raspberry-pi-5", "int8"), ("cuda-sm80", "int8")]
)
def test_the_types_suit_the_target_and_the_batch_stays_open(tmp_path, target, dtype):
    report, samples = quantized(tmp_path, residual(), target=target)
    graph = onnx.load(report.model).graph
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert {zero.dtype.name for zero in zeros} == {dtype}
    weights = [n.input for n in graph.node if np.ndim(constants.get(n.input[0])) > 1]
    assert [(constants[w].dtype.name, constants[z].tolist()) for w, _, z in weights] == [
        ("int8", [0] * len(constants[w])) for w, _, _ in weights
    ]
    assert len(weights) == 3
    assert "BatchNormalization" not in {node.op_type for node in graph.node}
    (batch,) = run_onnxruntime(report.model, {"x": samples[:3, 0]}).values()
    assert batch.shape == (3, 5)


def test_an_embedding_table_becomes_bytes(tmp_path):
    n = Net()
    rows = n.node("Gather", n.weights(2**14, 16), n.input("x", [1, 5], "int64"))
    paths = n.save(tmp_path / "float.onnx", n.dense(rows, 16, 4)), tmp_path, tmp_path / "int8.onnx"
    ids = n.rng.integers(2**14, size=(8, 5))
    np.save(tmp_path / "x.npy", ids)
    assert qcompile.quantize(*paths).model_bytes < 0.26 * paths[0].stat().st_size
    (expected,), (actual,) = (run_onnxruntime(p, {"x": ids[:1]}).values() for p in paths[::2])
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


def test_the_same_samples_give_the_same_bytes(tmp_path):
    quantized(tmp_path, detector())
    first = (tmp_path / "int8.onnx").read_bytes()
    quantized(tmp_path, detector())
    assert (tmp_path / "int8.onnx").read_bytes() == first


@pytest.mark.parametrize("name", ["Conv_0", "stem", "normed", "rectified_QuantizeLinear_Output"])
def test_a_layer_stays_in_float_by_any_of_its_names(tmp_path, name):
    report, _ = quantized(tmp_path, residual(), keep_float=[name])
    assert (report.layers, report.float_layers) == (2, ("normed",))
    (remark,) = qcompile.inspect(report.model).precision.float_layers
    assert remark.reason == "its input is not quantized and its weights are not quantized"


def test_boxes_and_scores_in_one_output_stay_in_float(tmp_path):
    report, samples = quantized(tmp_path, detector())
    (warning,) = report.warnings
    assert warning.startswith("'y' spans")
    assert "its part 'scores'" in warning
    outputs = run_onnxruntime(report.model, {"x": samples[0]})
    np.testing.assert_array_equal(outputs["y"][:, 4:], outputs["scores"])


def test_uneven_parts_that_share_a_scale_get_a_warning(tmp_path, capsys):
    n = Net()
    x = n.input("x", [1, 3, 8, 8])
    parts = n.node("Mul", x, 100.0), n.node("Sigmoid", x, outputs="scores")
    quantized(tmp_path, n.model(n.conv(n.node("Concat", *parts, axis=1, outputs="both"), 6, 2)))
    words = "quantize", tmp_path / "float.onnx", "--data", tmp_path, "-o", tmp_path / "int8.onnx"
    assert qcompile.cli.main([*map(str, words)]) == 0
    printed = capsys.readouterr()
    assert "1 of 1 convolutions and matmuls" in printed.out
    (line,) = printed.err.splitlines()
    assert line.startswith("qcompile: warning: 'both' spans")
    assert "'scores' only 0 to 0.9" in line
    assert "gets 1 of the 256 codes" in line


def test_memory_does_not_grow_with_the_samples(tmp_path):
    quantized(tmp_path, residual())
    peaks = []
    for count in 10, 100:
        np.save(tmp_path / "x.npy", np.ones((count, 3, 8, 8)))
        tracemalloc.start()
        qcompile.quantize(tmp_path / "float.onnx", tmp_path / "x.npy", tmp_path / "int8.onnx")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 50_000


def test_open_sizes_are_those_of_the_samples(tmp_path):
    n = Net()
    n.save(tmp_path / "float.onnx", n.conv(n.input("x", ["n", 3, "h", "w"]), 3, 4))
    np.save(tmp_path / "x.npy", random_array(n.rng, [4, 3, 8, 6]))
    paths = tmp_path / "float.onnx", tmp_path / "x.npy", tmp_path / "int8.onnx"
    with pytest.raises(CompileError, match="add --shape x=1,3,h,w"):
        qcompile.quantize(*paths)
    assert qcompile.quantize(*paths, shapes={"x": (2, 3, 8, 6)}).samples == 4
    assert qcompile.inspect(paths[2], shapes={"x": (1, 3, 5, 9)}).precision.integer_share == 1


def test_a_failure_names_its_cause_and_leaves_the_earlier_result(tmp_path, monkeypatch, fails):
    monkeypatch.chdir(tmp_path)
    _, samples = quantized(tmp_path, residual())
    earlier = (tmp_path / "int8.onnx").read_bytes()
    n = Net()
    n.save("relu.onnx", n.node("Relu", n.input("x", [1, 3, 8, 8])))
    n.save("log.onnx", n.conv(n.node("Exp", n.node("Mul", "x", 1e3)), 3, 2))
    n.save("custom.onnx", n.node("acme.Magic", "x"))
    samples[7, 0, 0, 0, 0] = np.nan
    np.save("nan.npy", samples)

    def error(model="float.onnx", data="x.npy", *more, output="int8.onnx"):
        return fails("quantize", model, "--data", data, "-o", output, *more)

    assert "nan.npy[7]: 'x' holds NaN" in error(data="nan.npy")
    assert "did you mean 'stem'" in error("float.onnx", "x.npy", "--keep-float", "stme")
    assert "relu.onnx: there is no convolution" in error("relu.onnx")
    assert "infinite or NaN" in error("log.onnx")
    assert "custom.onnx: ONNX Runtime cannot load it" in error("custom.onnx")
    assert "quantized already" in error("int8.onnx", output="again.onnx")
    assert "another name" in error(output="float.onnx")
    assert "another name" in error(output="x.npy")
    assert "cannot write no/int8.onnx" in error(output="no/int8.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'qcompile[onnxruntime]'" in error()
    assert (tmp_path / "int8.onnx").read_bytes() == earlier
    assert not [*tmp_path.glob(".*"), *tmp_path.glob("again*")]


def test_a_published_model(tmp_path):
    model = corpus_file("models/micro_kws_m_float.onnx")
    (port,) = qcompile.inspect(model).variants[0].inputs
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((20, *port.shape)))
    with pytest.raises(InputError, match="No such file"):
        qcompile.quantize(model, tmp_path / "y.npy", tmp_path / "int8.onnx")
    report = qcompile.quantize(model, tmp_path / "x.npy", tmp_path / "int8.onnx")
    assert qcompile.inspect(report.model).precision.integer_share == 1
    with pytest.raises(CompileError, match="only ONNX"):
        qcompile.quantize(corpus_file("models/mlperf_resnet8_float.tflite"), tmp_path, report.model)
