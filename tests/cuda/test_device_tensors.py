"""Tensors that stay on the GPU: by DLPack in Python, and by pointers and streams in C."""

from pathlib import Path

import numpy as np
import pytest
from tvm.relax import op

from qcompile.codegen import write_library
from qcompile.graph import GraphBuilder, State, constant, dims, shape_argument
from qcompile.lowering.pipeline import lower
from qcompile.targets import find_target
from tests.cuda.conftest import TARGET
from tests.library.programs import build_c, linked_with, run

pytestmark = pytest.mark.xdist_group("cuda")

FRAMEWORK = Path(__file__).with_name("guest_tensors.py").read_text()
PRELUDE = f"""{FRAMEWORK}
model, stream = runtime.load(arguments[0]), enter()
x = np.float32([[1, -2, 3], [4, 5, -6]])
copies = np.array(2)
"""


def running_total(counted):
    """Adds the rows of x to a state. If `counted`, a value decides the rows of one output."""
    graph, state = GraphBuilder(), State("total", 0)
    shape = (dims.variable("rows", 1, 9), 3) if counted else (1, 3)
    x, copies = graph.input("x", shape, "float32"), graph.input("copies", (), "int64")
    total = graph.emit(op.add(graph.recall(state, (3,), "float32"), op.sum(x, [0])))
    graph.remember(state, total)
    rows = graph.count(copies, 0, 4, "too many copies") if counted else 1
    totals = op.broadcast_to(total, shape_argument((rows, 3)))
    return graph.module({"totals": totals, "signs": op.less(x, constant(0, "float32"))})


@pytest.fixture(scope="module")
def library(stand_in, tmp_path_factory):
    path, target = tmp_path_factory.mktemp("tensors") / "model.so", find_target(TARGET)
    write_library([lower(running_total(x), target, 1, []) for x in (False, True)], target, path)
    return path


def test_dlpack_both_ways(stand_in, library):
    code = """
result = []
for options in {}, {"versioned": False}, {"offset": 4}:
    inputs = FrameworkTensor(x, stream, **options), FrameworkTensor(copies, stream)
    before = count("copies")
    outputs = model(*inputs)
    result.append(count("copies") - before)
    result += [TakenTensor(y, stream, "versioned" in options).download() for y in outputs]
totals, signs = model(FrameworkTensor(x[:1], stream), copies)
result += [np.asarray(totals), np.from_dlpack(model(totals, copies)[0], device="cpu")]
"""
    found = stand_in.evaluate(PRELUDE + code, str(library))
    signs = np.array([[False, True, False], [False, False, True]])
    total = np.float32([[5, 3, -3]] * 2)
    # A count is read back and a state is kept. Only a misaligned input is copied besides.
    expected = [2, total, signs, 2, 2 * total, signs, 3, 3 * total, signs]
    expected += [np.float32([[16, 7, -6]]), np.float32([[32, 14, -12]])]
    for pair in zip(found, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)


def test_memory_lasts_as_long_as_its_last_user(stand_in, library):
    code = """
import weakref
given = FrameworkTensor(x, stream)
totals, signs = model(given, copies)
alive, taken, unused = weakref.ref(given), TakenTensor(totals, stream), signs.__dlpack__()
del given, totals, signs, model
result = [alive() is None, taken.download().tolist(), driver.stand_in_objects()]
del taken
result.append(driver.stand_in_objects())
del unused
result.append(driver.stand_in_objects())
"""
    # The framework keeps four objects. An output holds its memory and the CUDA context.
    assert stand_in.evaluate(PRELUDE + code, str(library)) == [True, [[5, 3, -3]] * 2, 8, 6, 4]


def test_a_flag_on_the_gpu_chooses_the_variant(gpu, tmp_path):
    def variant(negates):
        graph = GraphBuilder()
        x = graph.input("x", (dims.variable("n", 0, 9), 3), "float32")
        graph.input("negates", (1,), "bool")
        graph.flags["negates"] = negates
        return graph.module({"y": op.negative(x) if negates else op.abs(x)})

    path, target = tmp_path / "model.so", find_target(TARGET)
    write_library([lower(variant(x), target, 1, []) for x in (False, True)], target, path)
    code = """
class Buffer(ctypes.Structure):  # a qcompile_input; a qcompile_output has its bytes as `rank`
    _fields_ = ("data", c_void_p), ("rank", c_size_t), ("shape", c_void_p)
given, result, shapes = FrameworkTensor(x, stream), [], np.int64([2, 3, 1])
for flag in (FrameworkTensor(np.array([value]), stream) for value in (False, True)):
    y = model(given, flag)
    result.append(np.asarray(y).tolist())
    at = shapes.ctypes.data
    inputs = (Buffer * 2)((given.address, 2, at), (flag.address, 1, at + 16))
    other = model(FrameworkTensor(x * 0, stream), flag)
    call = model._context, inputs, byref(Buffer(other.address, x.nbytes)), None, stream, None
    assert not ctypes.CDLL(arguments[0]).model_run_on_device(*call)
    result.append(np.asarray(other).tolist())
result.append(TakenTensor(model(FrameworkTensor(x[:0], stream), flag), stream).download().shape)
"""
    plain, negated = [[1, 2, 3], [4, 5, 6]], [[-1, 2, -3], [-4, -5, 6]]
    found = gpu.evaluate(PRELUDE + code, str(path))
    assert found == [plain, plain, negated, negated, (0, 3)]


def test_what_is_refused(stand_in, library):
    code = """
import os
def refusal(function, *inputs, **options):
    try:
        function(*inputs, **options)
    except (BufferError, TypeError, ValueError) as error:
        return str(error)
good = FrameworkTensor(x, stream)
result = [
    refusal(model, FrameworkTensor(x.T.copy().T, stream), copies),
    refusal(model, FrameworkTensor(x, stream, device=1), copies),
    refusal(model, FrameworkTensor(np.float16(x), stream), copies),
    refusal(model, FrameworkTensor(x.ravel(), stream), copies),
    refusal(model, good),
    refusal(model, good, np.array(5)),
    refusal(model(good, copies)[0].__dlpack__, dl_device=(2, 1)),
]
os.environ["STAND_IN_OWNER"] = "2"
result.append(refusal(model, good, copies))
"""
    messages = [
        "'x' is not contiguous",
        "'x' is on GPU 1, but the model is on GPU 0",
        "got 'x' of dtype float16; expected float32",
        "got 'x' of shape [6]",
        "got 1 inputs; expected 2",
        "too many copies; it is 5",
        "can only be shared on its GPU",
        '"x" is on GPU 2, but the model is on GPU 0',
    ]
    for found, part in zip(stand_in.evaluate(PRELUDE + code, str(library)), messages, strict=True):
        assert part in found


IN_C = r"""
#include <stdio.h>
#include "model.h"

int cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *);
int cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *), cuMemAlloc_v2(char **, size_t);
int cuMemcpyHtoDAsync_v2(char *, const void *, size_t, void *);
int cuMemcpyDtoHAsync_v2(void *, char *, size_t, void *);
extern int stand_in_waits, stand_in_graph_launches;

int main(void) {
  model_context *context;
  void *primary, *streams[3] = {0};
  char *memory;
  float x[] = {1, 2, 3}, totals[3];
  if (model_load(0, &context, NULL)) return 1;
  cuDevicePrimaryCtxRetain(&primary, 0), cuCtxPushCurrent_v2(primary);
  cuStreamCreate(&streams[0], 1), cuStreamCreate(&streams[1], 1), cuMemAlloc_v2(&memory, 1024);
  cuMemcpyHtoDAsync_v2(memory, x, sizeof x, streams[0]);

  qcompile_input inputs[] = {{memory, 2, (int64_t[]){1, 3}}, {memory + 256, 0, NULL}};
  qcompile_output outputs[] = {{memory + 516, sizeof totals}, {memory + 768, 3}};
  int waits = stand_in_waits;
  for (int call = 0; call < 5; call++)
    if (model_run_on_device(context, inputs, outputs, NULL, streams[call % 3], NULL)) return 2;
  printf("%d waits, %d replays\n", stand_in_waits - waits, stand_in_graph_launches);
  cuMemcpyDtoHAsync_v2(totals, memory + 516, sizeof totals, streams[1]);
  cuStreamSynchronize(streams[1]);
  printf("%g %g %g\n", totals[0], totals[1], totals[2]);

  qcompile_error error;
  if (model_run(context, inputs, outputs, &error)) puts(error.text);
  inputs[0].data = x;
  if (model_run_on_device(context, inputs, outputs, NULL, NULL, &error)) puts(error.text);
  model_free(context);
}
"""


def test_c_queues_calls_on_the_callers_streams_in_order(stand_in, library, tmp_path):
    driver = stand_in.folder / "libcuda.so.1"
    (tmp_path / "libdriver.so").symlink_to(driver)
    program = build_c(IN_C, tmp_path / "program", *linked_with(library, tmp_path / "libdriver.so"))
    printed = run(program, environment=stand_in.environment()).stdout.splitlines()
    assert printed[:2] == ["0 waits, 3 replays", "5 10 15"]
    assert printed[2].startswith('the data of "x" is in a GPU\'s memory, which only')
    assert printed[3:] == ['the data of "x" is not in a GPU\'s memory']
