"""SmolLM2 and Whisper as tasks, at sizes that an emulator gets through in about a minute."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks import language
from benchmarks.arm.tasks import PlannedCall, RaceTask
from benchmarks.language_runtimes import language_inputs
from benchmarks.models import compile_once

PROMPT = 32  # tokens
HEARD_SECONDS = 10  # of the 30 that Whisper's encoder is published for
_POSITIONS_A_SECOND, _WIDTH = 50, 384


def smollm2(folders: list[Path], libraries: Path, target: str) -> Iterator[RaceTask]:
    folder = language.find(folders, "smollm2_int4")
    model, library = folder / "model.onnx", libraries / f"{folder.name}.so"
    head_size = language.decoder_shape(folder)["head_size"]
    compile_once(model, library, [*language.options_for(head_size), f"--target={target}"])

    def call(count: int, cached: int, title: str = "", resets: bool = False) -> PlannedCall:
        sizes = {"sequence_length": count, "past_sequence_length": cached}
        sizes["total_sequence_length"] = cached + count
        feeds = language_inputs([*range(1000 + cached, 1000 + cached + count)], cached)
        return PlannedCall(feeds, title, resets=resets, sizes=sizes)

    calls = [
        call(1, 0),
        call(PROMPT, 0, f"SmolLM2 int4, a prompt of {PROMPT}", resets=True),
        call(1, PROMPT, "SmolLM2 int4, the next token"),
    ]
    yield RaceTask(model, library, calls, "language", head_size)


def whisper(folders: list[Path], libraries: Path, target: str) -> Iterator[RaceTask]:
    random = np.random.default_rng(0)
    positions = HEARD_SECONDS * _POSITIONS_A_SECOND
    model = libraries / f"whisper_encoder_{HEARD_SECONDS}s.onnx"
    _shorten(language.find(folders, "whisper_encoder_int8.onnx"), model, positions)
    options = ["--outputs=last_hidden_state", f"--shape=input_features=1,80,{2 * positions}"]
    compile_once(model, library := model.with_suffix(".so"), [*options, f"--target={target}"])
    feeds = {"input_features": random.uniform(-1, 1, (1, 80, 2 * positions)).astype(np.float32)}
    call = PlannedCall(feeds, f"Whisper-tiny, encoding {HEARD_SECONDS} s")
    yield RaceTask(model, library, [call], "whisper")

    model = language.find(folders, "whisper_decoder_int8.onnx")
    library = libraries / f"{model.stem}.so"
    compile_once(model, library, [*language.DECODER_OPTIONS, f"--target={target}"])
    heard = random.standard_normal((1, 30 * _POSITIONS_A_SECOND, _WIDTH), np.float32)

    def step(count: int, cached: int, title: str = "") -> PlannedCall:
        feeds = {
            "input_ids": np.arange(1000 + cached, 1000 + cached + count)[None],
            "encoder_hidden_states": heard,
            "use_cache_branch": np.array([cached > 0]),
        }
        sizes = {"decoder_sequence_length": count, "past_decoder_sequence_length": cached}
        return PlannedCall(feeds, title, sizes=sizes)

    calls = [step(4, 0), step(1, 4), step(1, 5, "Whisper-tiny, decoding a token")]
    yield RaceTask(model, library, calls, "whisper")


def _shorten(encoder: Path, copy: Path, positions: int) -> None:
    """Only the table of positions fixes the encoder's length."""
    model = onnx.load(encoder)
    (table,) = (x for x in model.graph.initializer if x.name == "embed_positions.weight")
    rows = onnx.numpy_helper.to_array(table)[:positions]
    table.CopyFrom(onnx.numpy_helper.from_array(rows, table.name))
    model.graph.ClearField("value_info")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    onnx.save(model, copy)
