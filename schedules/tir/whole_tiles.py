"""A tile's epilogue as one run of vectors, across the ends of its pixels.

With 16 or 24 channels, a pixel fills only part of a register of bytes, and narrowing it takes as
many shuffles as a whole one. Where the results of a tile are contiguous, its vectors go on into the
next pixel. Operands that are not, such as padded accumulators and each channel's multiplier, are
shuffled into that order. No loop is left, so the accumulators can stay in registers.
"""

import math
from collections.abc import Iterator

import tvm
import tvm_ffi
from tvm import ir, s_tir, sym, tirx
from tvm.s_tir.schedule import LoopRV

from qcompile.schedules.tir.accesses import Access, accesses_of, counted_in, variables_in
from qcompile.schedules.tir.guards import conjuncts, renamed
from qcompile.schedules.tir.strips import as_vector, lanes_marked, substitute, vectors_over
from qcompile.schedules.tir.vectors import joined

_LAST_PIXELS = "qcompile.last_tile_pixels"


def mark_whole_tile(sch: s_tir.Schedule, pixels: LoopRV, last: int = 0) -> None:
    """Marks a loop over a tile's pixels, whose body is a vectorized loop over channels.

    `last` is the number of pixels in a tile that is not full, or 0 if that is not known.
    """
    sch.annotate(pixels, _LAST_PIXELS, last)


@tirx.transform.prim_func_pass(opt_level=0, name="VectorizeWholeTiles")
def vectorize_whole_tiles(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
    """Runs once blocks are lowered, while the guards are still in place."""
    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.For, _versions)]))


def _versions(pixels: tirx.For) -> tirx.Stmt:
    """A marked loop as the code for a full tile and, under its guard, for the last one."""
    if _LAST_PIXELS not in pixels.annotations:
        return pixels
    rolled = tirx.For(pixels.loop_var, pixels.min, pixels.extent, pixels.kind, pixels.body)
    body, tests = pixels.body, []
    if isinstance(body, tirx.IfThenElse):
        body, tests = body.then_case, list(conjuncts(body.condition))
    if not isinstance(body, tirx.For) or not isinstance(pixels.extent, tirx.IntImm):
        return rolled
    channels, store = body, body.body
    if isinstance(store, tirx.IfThenElse):
        store, tests = store.then_case, [*tests, *conjuncts(store.condition)]
    plain = isinstance(store, tirx.BufferStore) and isinstance(channels.extent, tirx.IntImm)
    if not plain or not lanes_marked(channels) or channels.loop_var in variables_in(*tests):
        return rolled
    var, last = pixels.loop_var, int(pixels.annotations[_LAST_PIXELS])
    whole = _tile(store, var, int(pixels.extent), channels)
    if not tests:
        return whole
    simplify = sym.Analyzer().simplify
    is_whole = simplify(substitute(tirx.all(*tests), var, pixels.extent - 1))
    return tirx.IfThenElse(is_whole, whole, _tile(store, var, last, channels) if last else rolled)


def _tile(store: tirx.BufferStore, pixel: ir.Var, count: int, channels: tirx.For) -> tirx.Stmt:
    """The epilogue of that many pixels."""
    channel, width, lanes = channels.loop_var, int(channels.extent), lanes_marked(channels)
    accesses = accesses_of(store)

    def runs_on(access: Access) -> bool:
        """Whether each pixel's channels follow the last pixel's, or all read one element."""
        return (access.stride(pixel), access.stride(channel)) in ((width, 1), (0, 0))

    def can_shuffle(access: Access) -> bool:
        along_last = access.depth(channel) == len(access.indices) and access.stride(channel) == 1
        is_operand = not access.buffer.same_as(store.buffer)
        return is_operand and (along_last or not access.depth(channel))

    regular = all(runs_on(each) or can_shuffle(each) for each in accesses)
    if not width % lanes or not regular or {pixel, channel} & counted_in(store.value):
        each_pixel = tirx.For(channel, 0, width, channels.kind, store, None, channels.annotations)
        return renamed(tirx.For(pixel, 0, count, tirx.ForKind.UNROLLED, renamed(each_pixel)))

    def vector(start: int, length: int) -> tirx.Stmt:
        shuffles: list[tirx.Stmt] = []

        def in_order(load: ir.TensorLoad) -> ir.Expr:
            access = Access(load.source, list(load.indices))
            if runs_on(access) or not any(access.buffer.same_as(a.buffer) for a in accesses):
                return load
            parts = [
                _part(load, pixel, row, channel, first, size)
                for row, first, size in _parts(start, length, width, lanes // 4)
            ]
            buffer = tirx.decl_buffer([length], str(load.source.dtype), "in_order", layout=None)
            whole = tirx.Ramp(0, 1, length) if length > 1 else 0
            value = joined(parts, length) if parts[1:] else parts[0]
            shuffles.extend([tirx.AllocBuffer(buffer), tirx.BufferStore(buffer, value, [whole])])
            return tirx.BufferLoad(buffer, [channel - start])

        # The channel goes past its pixel's end, which is right once buffers are flat.
        body = tvm_ffi.structural_map(store, [(ir.TensorLoad, in_order)])
        body = substitute(body, pixel, tirx.const(0, "int32"))
        return tirx.stmt_seq(*shuffles, as_vector(body, channel, start, length))

    return tirx.stmt_seq(*(vector(*each) for each in vectors_over(count * width, lanes)))


def _parts(start: int, length: int, width: int, register: int) -> Iterator[tuple[int, int, int]]:
    """The pixel, first channel and size of equal pieces that lie in one pixel and one register."""
    size = math.gcd(start, length, width, register)
    for position in range(start, start + length, size):
        yield *divmod(position, width), size


def _part(
    load: ir.TensorLoad, pixel: ir.Var, row: int, channel: ir.Var, first: int, size: int
) -> ir.Expr:
    """What `load` gives for `size` channels of one pixel."""
    start = substitute(load, pixel, tirx.const(row, "int32"))
    start = substitute(start, channel, tirx.const(first, "int32"))
    if size == 1:
        return start
    if channel not in variables_in(load):
        return tirx.Broadcast(start, size)
    *leading, last = start.indices
    return tirx.BufferLoad(load.source, [*leading, tirx.Ramp(last, 1, size)])
