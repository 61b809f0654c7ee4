"""From a scheduled function to machine code."""

from pathlib import Path

import tvm
from tvm import s_tir, tirx
from tvm.tirx.build import codegen_build

from qcompile.codegen.stages import Kernel, split_stages
from qcompile.schedules.strips import cut_into_strips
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
        stages, kernel = split_stages(_lowering()(module)[name], name)
        return codegen_build(stages, llvm), kernel


def _lowering() -> tvm.transform.Pass:
    """The CPU's part of TVM's default pipeline, up to the entry point.

    `StorageRewrite` and `CommonSubexprElim` are left out: they hoist buffers and values out of
    their stage, and LLVM does their work anyway.
    """
    return tvm.transform.Sequential(
        [
            s_tir.transform.CanonicalizeLoop(),
            s_tir.transform.LowerInitBlock(),
            s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
            s_tir.transform.ConvertBlocksToOpaque(),
            s_tir.transform.CompactBufferAllocation(),
            s_tir.transform.LowerMatchBuffer(),
            s_tir.transform.LowerOpaqueBlock(),
            cut_into_strips,
            tirx.transform.StmtSimplify(),
            tirx.transform.FlattenBuffer(),
            tirx.transform.NarrowDataType(32),
            s_tir.transform.LoopPartition(),
            tirx.transform.VectorizeLoop(),
            s_tir.transform.HoistIfThenElse(),
            tirx.transform.UnrollLoop(),
            s_tir.transform.RenormalizeSplitPattern(),
            tirx.transform.StmtSimplify(),
            tirx.transform.RemoveNoOp(),
            s_tir.transform.RewriteUnsafeSelect(),
            tirx.transform.LowerIntrin(),
        ]
    )
