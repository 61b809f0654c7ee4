"""From a scheduled function to machine code."""

from pathlib import Path

import tvm
from tvm import tirx
from tvm.tirx.build import codegen_build

from qcompile.codegen.stages import Kernel, split_stages
from qcompile.schedules.lowering import lowering
from qcompile.targets import Target


def build_kernel(function: tirx.PrimFunc, target: Target) -> tvm.runtime.Module:
    """The code that a library would hold, for `inspect_source`. TVM cannot call it."""
    return _build(function, target, "kernel")[0]


def write_kernel(function: tirx.PrimFunc, target: Target, path: Path) -> Kernel:
    """Writes an object file whose symbols start with the file's stem."""
    module, kernel = _build(function, target, path.stem)
    module.write_to_file(str(path))
    return kernel


def _build(function: tirx.PrimFunc, target: Target, name: str) -> tuple[tvm.runtime.Module, Kernel]:
    llvm = tvm.target.Target(target.llvm)
    module = tvm.IRModule({name: function.with_attrs({"global_symbol": name, "target": llvm})})
    # A context of our own, so that the caller's options do not reach the library.
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        stages, kernel = split_stages(lowering(target)(module)[name], name)
        return codegen_build(stages, llvm), kernel
