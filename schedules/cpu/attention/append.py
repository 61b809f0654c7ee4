"""The template for appending to a cache. It writes only the new positions, into the cache."""

from tvm import ir, s_tir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Shape, dims, dtype_of, shape_of
from qcompile.ops.attention import PAGE
from qcompile.ops.caches import APPEND
from qcompile.ops.serial import held, procedure, store
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.tir.strips import annotations
from qcompile.schedules.tir.transposes import transposing

# The attribute of a kernel whose result is its first argument's buffer.
IN_PLACE = "qcompile.in_place"


def lower(group: Group, program: Program) -> Lowered | Declined:
    if group.op != APPEND:
        return Declined()
    kernel, start = group.kernel(program, "append"), group.attributes["start"]
    cache, new = map(kernel.read, group.operands)
    shape, lanes = shape_of(group.operands[1]), program.target.vector_bytes // 4

    def write(_: ir.Var, source: ir.Var, target: ir.Var) -> None:
        with T.serial(0, shape[0]) as row:
            if len(group.shape) == 4:
                _into_pages(source, target, row, start, shape, lanes)
                return
            marks = annotations(lanes)
            with T.serial(0, shape[1]) as j, T.serial(0, shape[2], annotations=marks) as d:
                store(target, row, j + start, d, source[row, j, d])

    result = procedure("append", group.shape, [cache, new], write, dtype_of(group.anchor))
    return Lowered(kernel.call([result], mark_in_place), "append")


def mark_in_place(sch: s_tir.Schedule) -> None:
    sch.mod["main"] = sch.mod["main"].with_attr(IN_PLACE, True)


def _into_pages(
    source: ir.Var, target: ir.Var, row: ir.Expr, start: dims.Extent, shape: Shape, lanes: int
) -> None:
    """Transposes a vector of positions at a time. A single token has no vector to fill."""
    _, count, channels = shape
    first, end = (held(tirx.const(0, "int32") + x) for x in (start, start + count))
    with T.serial(first // PAGE, (end + PAGE - 1) // PAGE) as page:
        offset = held(page * PAGE - first)
        low, high = held(tirx.max(-offset, 0)), held(tirx.min(end - page * PAGE, PAGE))
        with T.If(high - low >= lanes):
            with T.Then(), T.serial(0, (high - low + lanes - 1) // lanes) as vector:
                at = held(tirx.min(low + vector * lanes, high - lanes))
                marks = transposing("float32", lanes)
                with T.serial(0, channels, annotations=marks) as d, T.serial(0, lanes) as j:
                    store(target, row, page, d, at + j, source[row, offset + at + j, d])
            with T.Else(), T.serial(low, high) as j, T.serial(0, channels) as d:
                store(target, row, page, d, j, source[row, offset + j, d])
