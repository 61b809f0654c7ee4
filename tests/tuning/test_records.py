import json
from pathlib import Path

import numpy as np
import pytest

import qcompile
from qcompile.schedules.core.knobs import Choice
from qcompile.schedules.core.records import (
    Outcome,
    Record,
    append_record,
    choices_for,
    read_records,
)
from qcompile.targets import find_target
from tests.onnx_models import random_array
from tests.tuning.conftest import save_model

HOST = find_target("host").name
# Users' files hold such names, so a change to them needs a new format version.
POINTWISE = (
    "conv2d(uint8[1,12,12,16] const:int8[16,1,1,16] dilation=[1,1] groups=1 padding=[0,0,0,0] "
    "strides=[1,1]) requantize -> uint8[1,12,12,16]"
)
DEPTHWISE = (
    "conv2d(uint8[1,12,12,16] const:int8[16,3,3,1] dilation=[1,1] groups=16 padding=[1,1,1,1] "
    "strides=[1,1]) requantize -> uint8[1,12,12,16]"
)


def line(**changes):
    stored = {"format_version": 1, "workload": POINTWISE, "target": HOST, "threads": 2}
    stored |= {"default_template": "contraction"}
    stored |= {"outcome": "won", "template": "contraction", "knobs": {"block": 4}}
    return json.dumps(stored | {"seconds": 1e-5, "default_seconds": 2e-5} | changes) + "\n"


@pytest.fixture
def file(tmp_path):
    def write(*lines):
        (tmp_path / "records.jsonl").write_text("".join(lines))
        return tmp_path / "records.jsonl"

    return write


def test_the_best_win_that_still_stands_is_chosen(file):
    lines = [
        line(knobs={"block": 1}, seconds=1.5e-5),
        line(knobs={"block": 2}, seconds=1.2e-5),
        line(knobs={"block": 2}, outcome="measured"),
        line(knobs={"block": 4}, seconds=1.9e-5),
        line(knobs={"block": 8}),
        line(knobs={"block": 8}, outcome="withdrawn", seconds=None, default_seconds=None),
        line(knobs={"block": 16}, outcome="measured"),
        line(knobs={"block": 16}, threads=1),
        line(knobs={"block": 16}, target="another"),
    ]
    choices = choices_for(read_records(file(*lines)), HOST, 2)
    assert choices == {POINTWISE: {"contraction": Choice("contraction", {"block": 2})}}


@pytest.mark.parametrize(
    "damaged",
    [
        line()[:70] + "\n",
        "[" * 99999 + "\n",
        "7\n",
        line(format_version=3),
        line(format_version="1"),
        line(threads=True),
        line(threads=10**9),
        line(seconds=float("nan")),
        line(default_seconds=0),
        line(seconds=None),
        line(outcome="triumphed"),
        line(knobs={"block": [4]}),
        line(knobs=[]),
        line(workload={}),
    ],
    ids=range(14),
)
def test_a_bad_line_is_skipped_with_a_warning(file, damaged, caplog):
    assert len(read_records(file(line(), damaged, "\n", line()))) == 2
    (warning,) = caplog.messages
    assert "records.jsonl: skipped line 2," in warning


@pytest.mark.parametrize(("cut", "whole"), [(1, 2), (30, 1)])
def test_a_file_that_follows_a_torn_one_loses_nothing(file, cut, whole):
    records = read_records(file(line()[:-cut], line(threads=1)))
    assert (len(records), records[-1].threads) == (whole, 1)


def test_a_file_of_the_first_release_loads_whole(model, tmp_path, caplog):
    """Its `append_record` wrote these lines, one with each outcome."""
    path = Path(__file__).with_name("records_v1.jsonl")
    stored = [*map(json.loads, path.read_text().splitlines())]
    written = [json.loads(record.as_line()) for record in read_records(path)]
    assert [each | {"format_version": 1} for each in written] == stored
    assert {each["outcome"] for each in stored} == {*Outcome} - {Outcome.FASTER}
    assert not caplog.messages
    report = qcompile.compile(model, tmp_path / "m.so", target="x86-64-avx2", records=path)
    assert (report.records.used, report.records.unfit) == (2, 0)


def test_appending_ends_a_torn_line(file):
    path = file(line()[:9])
    assert read_records(path) == []
    record = Record("w", "t", HOST, 1, Outcome.FAILED, Choice("t", {"a": True}), note="line\nbreak")
    append_record(path, record)
    assert read_records(path) == [record]


def test_a_library_does_not_replace_the_records(model, file, fails):
    path = file(line())
    assert "another name" in fails("compile", model, "--records", path, "-o", path)


def test_another_kind_of_file_is_refused(model, tmp_path, fails):
    command = "compile", model, "-o", tmp_path / "m.so", "--records"
    assert "not a file of tuning records" in fails(*command, model)
    assert "No such file" in fails(*command, tmp_path / "missing.jsonl")


def test_records_serve_any_model_with_their_layers_and_change_no_bits(file, tmp_path, succeeds):
    model, tuned, plain = (
        save_model(tmp_path / "m.onnx", seed=1),
        tmp_path / "a.so",
        tmp_path / "b.so",
    )
    records = file(line(knobs={"block": 4, "long_gone": 3}), line(target="another", threads=7))
    assert "used by 2 of " in succeeds("compile", model, "-o", tuned, "--records", records)
    report = qcompile.compile(model, plain, threads=1, records=records)
    assert (report.records.used, report.records.unfit) == (0, 0)
    assert f"{HOST!r} with --threads 2" in str(report)
    x = random_array(np.random.default_rng(0), (1, 16, 12, 12), "uint8")
    np.testing.assert_array_equal(qcompile.load(tuned)(x), qcompile.load(plain)(x))


@pytest.mark.parametrize(
    "change",
    [
        {"template": "long_gone"},
        {"template": "depthwise"},
        {"knobs": {"block": 5}},
        {"knobs": {"block": True}},
        {"knobs": {"block": "4"}},
        {"knobs": {"pixels": 10**30}},
    ],
    ids=str,
)
def test_a_record_that_does_not_fit_is_counted_and_ignored(change, model, file, monkeypatch):
    sizes = qcompile.codegen.library.Sizes(0, 0, 0, 0)
    monkeypatch.setattr("qcompile.compiler.write_library", lambda *_, **__: sizes)
    report = qcompile.compile(model, "unwritten.so", records=file(line(**change)))
    assert (report.records.used, report.records.unfit) == (0, 2)


@pytest.mark.parametrize(
    ("target", "workload", "template", "counts"),
    [
        ("x86-64-avx2", DEPTHWISE, "depthwise", (1, 0)),
        ("x86-64-avx512vnni", DEPTHWISE, "depthwise", (0, 1)),  # it slides by default
        ("x86-64-avx2", POINTWISE, "short_sums", (0, 0)),  # of a layer with smaller weights
    ],
    ids=["same default", "new default", "other weights"],
)
def test_a_record_for_a_former_default_is_out_of_date(
    target, workload, template, counts, model, file, monkeypatch
):
    sizes = qcompile.codegen.library.Sizes(0, 0, 0, 0)
    monkeypatch.setattr("qcompile.compiler.write_library", lambda *_, **__: sizes)
    names = {"template": template, "default_template": template}
    records = file(line(target=target, workload=workload, knobs={}, **names))
    report = qcompile.compile(model, "unwritten.so", target=target, records=records)
    assert (report.records.used, report.records.unfit) == counts
