"""A model file becomes a Relax graph. Whatever is peculiar to a format ends here.

Each format is a package. They share `tensor.Tensor`, and the layers that `layers` builds from it.
"""

import os
from pathlib import Path

import tvm

from qcompile.errors import CompileError
from qcompile.frontends import onnx, tensorflow, tflite
from qcompile.frontends.options import ModelOptions

__all__ = ["ModelOptions", "read_model"]

_LFS_POINTER = b"version https://git-lfs"
_WHOLE_MODEL = ModelOptions()


def read_model(
    path: str | os.PathLike[str], options: ModelOptions = _WHOLE_MODEL
) -> list[tvm.IRModule]:
    """One module for each variant of the input shapes. The file's content tells its format."""
    file = Path(path)
    tensorflow.refuse_saved_model(file)
    try:
        content = file.read_bytes()
    except OSError as error:
        raise CompileError(f"cannot read {file}: {error.strerror}") from None
    if not content:
        raise CompileError(f"{file} is empty")
    if content.startswith(_LFS_POINTER):
        raise CompileError(f"{file} is a Git LFS pointer; fetch the model with `git lfs pull`")
    if flatbuffer := tflite.parse(content, file):
        return [tflite.convert(flatbuffer, options, shapes) for shapes in options.variants()]
    if options.rounding == "tflite":
        raise CompileError(f"--rounding tflite is only for TFLite models, and {file} is not one")
    if graph := onnx.parse(content, file):
        return [onnx.convert(graph, options, shapes) for shapes in options.variants()]
    if frozen := tensorflow.parse(content, file):
        return [tensorflow.convert(frozen, options, shapes) for shapes in options.variants()]
    raise CompileError(
        f"{file} is not an ONNX, TFLite or GraphDef model, or is damaged or cut short"
    )
