"""Whole-model settings: how they are proposed, what they do to a library, and where they apply."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import qcompile
from qcompile.codegen.link import sources
from qcompile.codegen.plan.steps import StepThreads, step_labels
from qcompile.frontends import read_model
from qcompile.layers import read_layers
from qcompile.lowering.pipeline import fuse
from qcompile.passes.pipeline import optimize
from qcompile.schedules.core.knobs import Choice
from qcompile.schedules.core.records import read_records
from qcompile.schedules.core.settings import DepthFirstRule, ModelSettings, label_of
from qcompile.targets import find_target
from qcompile.tuning import decisions, mixing, tuner
from qcompile.tuning.clock import Clock
from qcompile.tuning.fleet import Fleet
from qcompile.tuning.model_builds import ModelBuilds
from qcompile.tuning.model_timer import ModelTimer, SurveyedBuild
from qcompile.tuning.tasks import TuningSetup, tasks_of
from tests.onnx_models import ModelBuilder, random_array, run_onnxruntime
from tests.schedules.layers import convolution
from tests.schedules.test_float_winograd import layer as float_layer
from tests.tuning.conftest import save_model
from tests.tuning.test_records import HOST, line

pytestmark = pytest.mark.xdist_group("settings")

DECIDE_FOR_THE_BOARD = tuner._Run.decide_for_the_board
SHAPE = 1, 16, 96, 24


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Two equal pairs of an expansion and a projection, whose wide tensors have 216 KB."""
    rng, builder = np.random.default_rng(0), ModelBuilder()
    x, zero = builder.input("x", SHAPE, "uint8"), np.uint8(120)
    for shape in [(96, 16, 1, 1), (16, 96, 1, 1)] * 2:
        weights = random_array(rng, shape, "int8") // 2
        x = builder.node("QLinearConv", x, 0.1, zero, weights, 0.004, np.int8(0), 0.1, zero)
    return builder.save(tmp_path_factory.mktemp("chain") / "model.onnx", x)


def builds_of(model, folder):
    graphs = [optimize(graph, []) for graph in read_model(model)]
    return ModelBuilds(graphs, find_target("host"), Clock(600), folder)


def grouped(build):
    """For each convolution, whether it is tiled depth-first."""
    (routine,) = build.routines
    ends = [(n, step.group.length) for n, step in enumerate(routine.steps) if step.group]
    inside = {n - back for n, length in ends for back in range(length)}
    return [n in inside for n, step in enumerate(routine.steps) if step.layer.multiply_adds]


def surveyed(build, slow):
    """Each step takes a second, but two if its layer is one of `slow`."""
    labels = [label_of(step.layer) for step in build.routines[0].steps]
    return SurveyedBuild(build, 1, [np.array([1 + (label in slow) for label in labels], float)])


@pytest.mark.slow
def test_groups_and_threads_are_picked_one_by_one(chain, tmp_path):
    builds, plain = builds_of(chain, tmp_path), ModelSettings(threads=2, l2_bytes=2**30)
    (untiled,) = builds.joint_library([plain])
    layers, steps = untiled.routines[0].layers, step_labels(untiled.routines[0].steps)
    labels = [label_of(layer) for layer in layers if layer.multiply_adds]
    rules = {label: DepthFirstRule(2**18 + n // 2, eager=True) for n, label in enumerate(labels)}
    alone = replace(plain, step_threads=dict.fromkeys(steps, "one"))
    tiled, serial = builds.joint_library([replace(plain, depth_first=rules), alone])
    assert (grouped(untiled), grouped(tiled)) == ([False] * 4, [True] * 4)

    before = surveyed(untiled, labels[2:])
    groups = mixing.mix_depth_first([before, surveyed(tiled, labels[:1])], find_target("host"))
    threads = mixing.mix_step_threads([before, surveyed(serial, labels[:1])], 1.05)
    mixed, threaded = builds.joint_library([groups, threads])
    assert grouped(mixed) == [False, False, True, True]
    ones = [step for step in threaded.routines[0].steps if step.threads == StepThreads.ONE]
    assert [label_of(step.layer) for step in ones] == labels[2:]


@pytest.mark.slow
def test_compile_gives_the_library_that_won(chain, records, batches, monkeypatch, tmp_path):
    """Any new library wins, so every kind of setting comes into force."""
    monkeypatch.setattr(tuner._Run, "decide_for_the_board", DECIDE_FOR_THE_BOARD)
    monkeypatch.setattr(Fleet, "core_kinds", lambda _: [])
    tables, written, measured, survey = sources.tables, [], [], ModelTimer.survey

    def noting(plans, target, _):
        written.append(tables(plans, target, "model"))
        return tables(plans, target, _)

    def compare(self, builds):
        assert self._on_device(lambda device: self._outputs(device, builds[0])) == self._expected
        measured.append(written[-1])
        return np.tile([1] + [2] * len(builds[1:]), (8, 1))

    def favoring_the_second(self, builds, among):
        first, *others = survey(self, builds, among)
        return [replace(first, steps=[1e6 * (1 + each) for each in first.steps]), *others]

    monkeypatch.setattr(sources, "tables", noting)
    monkeypatch.setattr(ModelTimer, "compare", compare)
    monkeypatch.setattr(ModelTimer, "survey", favoring_the_second)
    batches(0)
    report = qcompile.tune(chain, records)
    settings = read_records(records)[-1].settings
    assert settings.l2_bytes == 2**18
    assert settings.depth_first
    assert settings.step_threads or report.threads == 1

    library = tmp_path / "model.so"
    assert "tuned as a whole model" in str(qcompile.compile(chain, library, records=records))
    assert written[-1] == measured[-1]
    x = random_array(np.random.default_rng(0), SHAPE, "uint8")
    (expected,) = run_onnxruntime(chain, {"x": x}).values()
    np.testing.assert_array_equal(qcompile.load(library)(x), expected)
    assert qcompile.verify(chain, library, per_layer=True).passed


def test_settings_apply_only_to_their_model(model, records, batches, monkeypatch, tmp_path):
    batches(0)
    qcompile.tune(model, records, threads=1)
    # The model keeps the defaults that it was measured with, whatever wins other models add.
    records.write_text(records.read_text() + line(threads=1))
    sizes = qcompile.codegen.library.Sizes(0, 0, 0, 0)
    monkeypatch.setattr("qcompile.compiler.write_library", lambda *_, **__: sizes)

    def use(path, **options):
        found = qcompile.compile(path, tmp_path / "m.so", records=records, **options).records
        return found.whole_model, found.used

    (copy := tmp_path / "copy.onnx").write_bytes(model.read_bytes())
    assert use(model) == use(copy, threads=1) == (True, 0)
    assert use(model, threads=2) == (False, 0)
    assert use(model, shapes={"x": (1, 16, 12, 12)})[0] is False
    assert use(save_model(tmp_path / "other.onnx", seed=1)) == (False, 2)
    edited = tmp_path / f"{HOST}.toml"
    edited.write_text(f'format_version = 1\nbase = "{HOST}"\nl1_bytes = 8192\n')
    assert use(model, target=edited)[0] is False


@pytest.mark.parametrize(
    "settings",
    [
        [],
        {"unknown": 1},
        {"l1_bytes": 1},
        {"threads": True},
        {"layers": {"w": {"t": {"template": "t", "knobs": {"block": []}}}}},
        {"layers": 3},
        {"depth_first": {"x": {"cache_bytes": 4096, "tasks_per_thread": 0}}},
        {"step_threads": {"x": "some"}},
    ],
    ids=range(8),
)
def test_damaged_settings_are_skipped(settings, records, caplog):
    stored = {"format_version": 2, "model": "m", "target": HOST, "threads": 2}
    stored |= {"seconds": 1, "default_seconds": 2}
    lines = [stored | {"settings": each} for each in ({"l2_bytes": 4096}, settings)]
    records.write_text("\n".join(map(json.dumps, lines)))
    assert [record.settings for record in read_records(records)] == [ModelSettings(l2_bytes=4096)]
    assert "skipped line 2" in caplog.text


def tasks_for(target, *modules):
    setup = TuningSetup(find_target(target), 4, 4, "unused")
    return tasks_of([fuse(module, setup.target) for module in modules], setup, [])


def test_a_close_instruction_is_proposed_for_all_layers():
    rng = np.random.default_rng(0)
    layers = [convolution(rng, (1, 8, 8), 64, outputs, 1)[0] for outputs in (32, 48)]
    tried, _ = tasks = tasks_for("aarch64-i8mm", *layers)
    for template, ratio in ("contraction:sdot", 1.02), ("contraction:smlal", 2):
        tried.ratios[Choice(template, vars(tried.spaces[template].default))] = ratio
    (switch,) = decisions.layer_candidates(SimpleNamespace(settings=ModelSettings()), tasks)
    assert [task.choice_in(switch).template for task in tasks] == ["contraction:sdot"] * 2


def test_float_winograd_has_no_alternative_since_its_bits_differ():
    (task,) = tasks_for(
        "x86-64-avx2", float_layer(np.ones((64, 3, 3, 64), np.float32), (1, 16, 16))
    )
    assert list(task.spaces) == ["winograd"]


@pytest.mark.slow
def test_a_layer_takes_the_instruction_that_its_record_names(model, records, tmp_path):
    other = next(x for x in find_target("host").instructions[::-1] if "maddubs" not in x)
    records.write_text(line(template=f"contraction:{other}", knobs={}))
    qcompile.compile(model, library := tmp_path / "m.so", records=records)
    ((layers,),) = read_layers(library).values()
    assert [other in layer.method for layer in layers if layer.tuned] == [True, True]
    x = random_array(np.random.default_rng(0), (1, 16, 12, 12), "uint8")
    qcompile.compile(model, plain := tmp_path / "plain.so")
    np.testing.assert_array_equal(qcompile.load(library)(x), qcompile.load(plain)(x))
