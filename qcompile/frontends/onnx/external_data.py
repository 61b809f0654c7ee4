"""Which other files an ONNX model keeps its tensors in."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message


def external_files(content: bytes, folder: Path) -> list[Path]:
    """The data files of the ONNX model `content` from `folder`; none for other formats."""
    if b"location" not in content:  # which spares most models the parsing
        return []
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        return []
    names = map(os.fsdecode, dict.fromkeys(_locations(model)))
    return [folder / name for name in names if _stays_in_folder(name)]


def _stays_in_folder(location: str) -> bool:
    """ONNX refuses any other location, but only in the tensors that it reads."""
    path = Path(os.path.normpath(location))
    return not path.is_absolute() and os.pardir not in path.parts


def _locations(message: Message) -> Iterator[str]:
    """Tensors are initializers or attributes, in the graph, its subgraphs or its functions."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from _locations(part)
