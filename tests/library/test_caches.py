"""States that grow. Expected values are ONNX Runtime's, with the states passed by hand."""

import numpy as np
import pytest

import qcompile
from qcompile.layers import read_layers
from tests.frontends.checks import weights
from tests.library.programs import build_c, linked_with, run
from tests.onnx_models import ModelBuilder, run_onnxruntime

MOST = 80  # cached tokens; more than a page
TABLE = weights(50, 128)
OWN, CROSS = ["past.k", "past.v"], ["past.cross_k", "past.cross_v"]
STATES = {"present.*": "past.*"}


def language_model(head=lambda _, y: y, **attributes):
    """An embedding and grouped attention, with its mask read as ONNX Runtime's builder does."""
    b = ModelBuilder()
    x = b.node("Gather", TABLE, b.input("ids", ["batch", "new"], "int64"))
    mask = b.input("mask", ["batch", "total"], "int64")
    last = b.node("Cast", b.node("Sub", b.node("ReduceSum", mask, [1], keepdims=0), 1), to=6)
    total = b.node("Cast", b.node("Gather", b.node("Shape", mask), 1), to=6)
    past = [b.input(f"past.{name}", ["batch", 2, "cached", 16]) for name in "kv"]
    angles = weights(200, 8)
    outputs = b.node(
        "com.microsoft.GroupQueryAttention",
        *(x, None, None, *past, last, total, np.cos(angles), np.sin(angles)),
        outputs=["y", "present.k", "present.v"],
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
        **attributes,
    )
    return b.model(head(b, outputs[0]), *outputs[1:])


def compiled(model, folder, states=STATES, **options):
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    qcompile.compile(folder / "model.onnx", folder / "model.so", states=states, **options)
    return folder / "model.so"


def ops_of(library, variant=0):
    (variants,) = read_layers(library).values()
    return [layer.op for layer in variants[variant]]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    dims = {"batch": "1..2", "new": "1..70", "cached": f"0..{MOST}", "total": "1..90"}
    return compiled(language_model(), tmp_path_factory.mktemp("caches"), dims=dims)


IDS = np.random.default_rng(0).integers(0, 50, (2, 90))


def feed(model, start, end, ids=IDS):
    return model.run({"ids": ids[:, start:end], "mask": np.ones((len(ids), end), np.int64)})["y"]


def in_pieces(model, *ends):
    model.reset()
    return np.concatenate([feed(model, *pair) for pair in zip((0, *ends), ends, strict=False)], 1)


@pytest.mark.xdist_group("caches")
def test_a_prompt_gives_the_same_bits_however_it_is_cut(library):
    empty = {f"past.{name}": np.zeros((2, 2, 0, 16), np.float32) for name in "kv"}
    feeds = {"ids": IDS, "mask": np.ones_like(IDS), **empty}
    whole = in_pieces(qcompile.load(library, threads=1), 70, 90)
    np.testing.assert_allclose(whole, run_onnxruntime(language_model(), feeds)["y"], 1e-5, 1e-5)
    model = qcompile.load(library, threads=2)
    for ends in (3, 62, 67, 90), (*range(1, MOST + 1), 90):
        assert in_pieces(model, *ends).tobytes() == whole.tobytes()
    assert ops_of(library).count("append") == 2
    assert not {"concat", "pad"} & set(ops_of(library))


@pytest.mark.xdist_group("caches")
def test_a_call_that_fails_loses_nothing(library):
    model = qcompile.load(library, threads=1)
    expected = in_pieces(model, 70, 80, 82)
    in_pieces(model, 70)
    padded = {"ids": IDS[:, 70:72], "mask": np.int64([np.arange(72) < 72, np.arange(72) < 71])}
    for call, message in [
        (lambda: feed(model, 70, 75, IDS + 50), "an index"),
        (lambda: feed(model, 60, 75), "one entry for each cached token and each new one"),
        (lambda: feed(model, 70, 75, IDS[:1]), "batch is 1 in the inputs, but 2 in the state"),
        (lambda: model.run(padded), "the attention mask has padding"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    too_long = {"ids": IDS[:, :21], "mask": np.ones((2, 91), np.int64)}
    with pytest.raises(ValueError, match=r"the cache is full: 'mask' has 91 positions, .* for 90;"):
        model.run(too_long)
    assert feed(model.context(), 0, 4).tobytes() == expected[:, :4].tobytes()
    assert feed(model, 70, 82).tobytes() == expected[:, 70:].tobytes()
    with pytest.raises(ValueError, match=r"the cache is full: cached is 82, .* 0\.\.80; reset"):
        feed(model, 82, 83)
    model.reset()
    assert feed(model, 0, 4, IDS[:1]).tobytes() == expected[:1, :4].tobytes()


WINDOWED = {"local_window_size": 4, "sliding_window_cache": 1}
RANGES = {"batch": 1, "new": "1..6", "cached": "0..11", "total": "1..12"}


def test_a_state_stands_in_for_a_cache_that_drops_tokens(tmp_path):
    source = language_model(**WINDOWED)
    model = qcompile.load(compiled(source, tmp_path, dims=RANGES), threads=1)
    past = {name: np.zeros((1, 2, 4, 16), np.float32) for name in OWN}
    for start, end in (0, 6), (6, 7), (7, 8), (8, 12):
        feeds = {"ids": IDS[:1, start:end], "mask": np.ones((1, end), np.int64)}
        expected, past["past.k"], past["past.v"] = run_onnxruntime(source, feeds | past).values()
        np.testing.assert_allclose(model.run(feeds)["y"], expected, 1e-5, 1e-5)


@pytest.mark.parametrize(("states", "cached"), [({}, "0..11"), ({}, 4), (STATES, 4)])
def test_a_cache_that_drops_tokens_must_be_a_state_that_grows(states, cached, tmp_path):
    with pytest.raises(qcompile.CompileError, match="sliding_window_cache must be a state that"):
        compiled(language_model(**WINDOWED), tmp_path, states, dims=RANGES | {"cached": cached})


FULL_IN_C = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
  static int64_t values[91];
  static float y[64];
  qcompile_input inputs[] = {{values, 2, (int64_t[]){1, 1}}, {values, 2, (int64_t[]){1, 91}}};
  model_context *context;
  qcompile_error error;
  if (model_load(1, &context, NULL)) return 1;
  if (model_run(context, inputs, &(qcompile_output){y, sizeof y}, &error)) puts(error.text);
}
"""


@pytest.mark.xdist_group("caches")
def test_c_says_that_a_mask_is_beyond_the_cache(library, tmp_path):
    printed = run(build_c(FULL_IN_C, tmp_path / "full", *linked_with(library))).stdout
    assert printed.startswith(
        'the cache is full: "mask" has 91 positions, but there is room for 90'
    )


@pytest.mark.slow
def test_fixed_and_run_time_lengths_give_the_same_bits(tmp_path_factory):
    b = ModelBuilder(opset=23)
    x, mask = b.input("x", [1, 2, "new", 24]), b.input("mask", ["new", "total"])
    past = [b.input(f"past.{name}", [1, 2, "cached", 24]) for name in "kv"]
    outputs = ["y", "present.k", "present.v"]
    source = b.model(*b.node("Attention", x, x, x, mask, *past, is_causal=1, outputs=outputs))
    x, mask = weights(1, 2, 70, 24), weights(70, 70)
    last, first = {"x": x[:, :, 3:], "mask": mask[3:]}, x[:, :, :3]

    ranges = {"new": "1..99", "cached": "0..99", "total": "1..99"}
    growing = qcompile.load(compiled(source, tmp_path_factory.mktemp("growing"), dims=ranges))
    growing.run({"x": first, "mask": mask[:3, :3]})
    sizes, feeds = {"new": 67, "cached": 3, "total": 70}, last | dict.fromkeys(past, first)
    fixed = qcompile.load(compiled(source, tmp_path_factory.mktemp("fixed"), {}, dims=sizes))
    found = fixed.run(feeds)["y"]
    assert found.tobytes() == growing.run(last)["y"].tobytes()
    np.testing.assert_allclose(found, run_onnxruntime(source, feeds)["y"], 1e-5, 1e-5)


# Each result is the tanh of the last `encoded` that a first call was given.
CALLS_IN_C = r"""
#include <stdio.h>
#include "model.h"

int main(void) {
  static float x[32], encoded[70 * 32], y[32];
  const int64_t one[] = {1, 2, 1, 16}, many[] = {1, 2, 70, 16};
  model_context *context;
  if (model_load(1, &context, NULL)) return 1;
  for (int call = 0; call < 3; call++) {
    char is_later = call == 1;
    for (int i = 0; i < 70 * 32; i++) encoded[i] = call;
    qcompile_input inputs[] = {{x, 4, one}, {encoded, 4, many}, {&is_later, 1, one}};
    if (model_run(context, inputs, &(qcompile_output){y, sizeof y}, NULL)) return 1;
    printf("%.3f ", y[0]);
  }
}
"""


def merged_decoder():
    """Spelled-out attention over its own tokens and an encoder's, in Optimum's two branches."""

    def attend(b, q, k, v):
        scores = b.node("MatMul", q, b.node("Transpose", k, perm=[0, 1, 3, 2]))
        return b.node("MatMul", b.node("Softmax", scores), v)

    def branch(is_later):
        b = ModelBuilder()
        own, cross = ([b.node(op, x) for op in ("Neg", "Tanh")] for x in ("x", "encoded"))
        if is_later:
            own = [b.node("Concat", *pair, axis=2) for pair in zip(OWN, own, strict=True)]
            none = [b.node("Identity", np.zeros((0, 2, 1, 16), np.float32)) for _ in CROSS]
            return b.model(attend(b, attend(b, "x", *own), *CROSS), *own, *none).graph
        return b.model(attend(b, attend(b, "x", *own), *cross), *own, *cross).graph

    b = ModelBuilder()
    lengths = {"x": "new", "encoded": 70} | dict.fromkeys(OWN, "cached") | dict.fromkeys(CROSS, 70)
    for name, tokens in lengths.items():
        b.input(name, [1, 2, tokens, 16])
    flag = b.input("is_later", [1], "bool")
    outputs = ["y", *(name.replace("past", "present") for name in OWN + CROSS)]
    b.node("If", flag, outputs=outputs, else_branch=branch(False), then_branch=branch(True))
    return b.model(*outputs)


@pytest.mark.slow
def test_a_flag_chooses_between_a_first_call_and_later_ones(tmp_path):
    source = merged_decoder()
    library = compiled(source, tmp_path, dims={"new": "1..3", "cached": "0..9"})
    model, rng = qcompile.load(library, threads=1), np.random.default_rng(0)
    past = {name: weights(1, 2, 70 * (name in CROSS), 16) for name in OWN + CROSS}
    for is_later, tokens in (False, 3), (True, 1), (True, 2), (False, 1), (True, 3):
        x, encoded = (rng.standard_normal((1, 2, n, 16), np.float32) for n in (tokens, 70))
        feeds = {"x": x, "encoded": encoded, "is_later": np.array([is_later])}
        expected, *present = run_onnxruntime(source, feeds | past).values()
        np.testing.assert_allclose(model.run(feeds)["y"], expected, 1e-5, 1e-5)
        past |= {name: y for name, y in zip(past, present, strict=True) if y.size}
    program = build_c(CALLS_IN_C, tmp_path / "calls", *linked_with(library))
    assert run(program).stdout.split() == ["0.000", "0.000", f"{np.tanh(2):.3f}"]
    assert set(ops_of(library, variant=1)) == {
        "negative",
        "tanh",
        "append",
        "attention",
        "permute_dims",
    }


@pytest.mark.slow
def test_states_that_other_ops_read_or_that_do_not_only_grow(tmp_path):
    b = ModelBuilder()
    x = b.input("x", [2, "new"], "int32")
    joined = b.node(
        "Concat", b.input("past.all", [2, "all"], "int32"), x, axis=1, outputs="present.all"
    )
    earlier = b.input("past.turned", [2, "turned"], "int32")
    turned = b.node("Concat", x, b.node("Neg", earlier), axis=1, outputs="present.turned")
    source = b.model(b.node("Concat", joined, turned, axis=1, outputs="y"), joined, turned)
    library = compiled(source, tmp_path, dims={"new": "1..4", "all": "0..9", "turned": "2..20"})
    model = qcompile.load(library, threads=1)
    for _ in range(2):
        past = {"past.all": np.zeros((2, 0), np.int32), "past.turned": np.zeros((2, 2), np.int32)}
        for count in 3, 1, 4, 1, 4:
            feeds = {"x": np.int32(IDS[:, count : 2 * count])}
            y, past["past.all"], past["past.turned"] = run_onnxruntime(
                source, feeds | past
            ).values()
            np.testing.assert_array_equal(model.run(feeds)["y"], y, strict=True)
        model.reset()


def test_a_failed_first_call_leaves_the_first_rows_zero_at_another_width(tmp_path):
    b = ModelBuilder()
    past, x = b.input("past.rows", ["kept", "width"]), b.input("x", [1, "width"])
    rows = b.node("Concat", past, x, axis=0, outputs="present.rows")
    y = b.node("Add", rows, b.node("Gather", [0.0], b.input("index", [], "int64")))
    library = compiled(b.model(y, rows), tmp_path, dims={"kept": "2..9", "width": "1..3"})
    model = qcompile.load(library, threads=1)
    with pytest.raises(ValueError, match="outside"):
        model(np.float32([[7]]), np.int64(5))
    found = model(np.float32([[1, 2, 3]]), np.int64(0))
    np.testing.assert_array_equal(found, [[0, 0, 0], [0, 0, 0], [1, 2, 3]])
