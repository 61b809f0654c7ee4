"""Cuts a lowered kernel into stages: plain C functions that neither allocate nor start threads.

A stage is one parallel loop, or the serial code between two. It is called as

    int stage(void *const *buffers, int32_t begin, int32_t end, int32_t round)

to run iterations `begin` to `end`. `round` counts the iterations of the serial loops around it.
The runtime thus knows every loop's extent, and the memory plan every scratch buffer. TVM's own
entry point and parallel launch offer neither, and assume 64-byte-aligned arguments.
A kernel with run-time sizes finds them in one more buffer, after its parameters.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

import tvm
import tvm_ffi
from tvm import ir, tirx

from qcompile.graph import Extent, dims
from qcompile.graph.dim_expressions import extent_from, indicator_of, is_kernel_size
from qcompile.schedules.tir.prefetch import hint
from qcompile.schedules.tir.sizes import buffers_of, size_variables, sizes_of, with_size_parameters

ALIGNMENT = 64
# Small buffers stay on the stack, where LLVM can turn them into registers.
LARGEST_STACK_BUFFER = 8 * 1024
STACK_PER_STAGE = 64 * 1024
A_FEW_REGISTERS = 512  # bytes; LLVM keeps such a buffer in registers, so it takes no stack


@dataclass(frozen=True)
class Launch:
    """One run of a stage."""

    symbol: str
    extent: Extent
    round: int
    buffers: tuple[int, ...]  # indices into the kernel's parameters, its sizes if any, its scratch
    private_bytes: tuple[Extent, ...]  # further buffers, of which each thread has its own


@dataclass(frozen=True)
class BuiltKernel:
    """What the plan needs to know of a compiled kernel."""

    launches: tuple[Launch, ...]
    scratch_bytes: tuple[Extent, ...]  # the buffers that stages share
    sizes: tuple[Extent, ...] = ()  # that it reads at run time


def split_stages(function: tirx.PrimFunc, name: str) -> tuple[tvm.IRModule, BuiltKernel]:
    """The stages of a function that is lowered to flat buffers, and how to run them."""
    function = with_size_parameters(function)  # lowering may have brought in more
    splitter, sizes = _Splitter(function, name), sizes_of(function)
    launches = tuple(splitter.split(function.body, [], []))
    scratch = map(_bytes_of, splitter.buffers[len(buffers_of(function)) + bool(sizes) :])
    return tvm.IRModule(splitter.stages), BuiltKernel(launches, tuple(scratch), sizes)


class _Splitter:
    def __init__(self, function: tirx.PrimFunc, name: str) -> None:
        self.name = name
        self.target = function.attrs["target"]
        self.buffers: list[ir.Var] = buffers_of(function)
        self.sizes = size_variables(function)
        self.size_table = tirx.decl_buffer([len(self.sizes)], "int64", "sizes", layout=None)
        self.buffers += [self.size_table] * bool(self.sizes)
        self.stages: dict[str, tirx.PrimFunc] = {}

    def split(
        self, body: tirx.Stmt, views: list[tirx.DeclBuffer], loops: list[tirx.For]
    ) -> Iterator[Launch]:
        """The launches of `body` in the first round of the serial `loops` around it."""
        statements = tirx.stmt_list(body)
        if not _divisible(body):
            leading = list(takewhile(lambda s: isinstance(s, tirx.DeclBuffer), statements))
            if work := statements[len(leading) :]:
                yield self._stage(work, [*views, *leading], loops)
            return
        views = [*views, *(s for s in statements if isinstance(s, tirx.DeclBuffer))]
        self.buffers += [s.buffer for s in statements if isinstance(s, tirx.AllocBuffer)]
        work = [s for s in statements if not isinstance(s, tirx.DeclBuffer | tirx.AllocBuffer)]
        for divisible, run in groupby(work, _divisible):
            if not divisible:
                yield self._stage(list(run), views, loops)
                continue
            for statement in run:
                if _is_parallel(statement):
                    yield self._stage([statement], views, loops)
                elif isinstance(statement, tirx.For):
                    yield from self._repeat(statement, views, loops)
                elif isinstance(statement, tirx.IfThenElse):
                    yield from self._branches(statement, views, loops)
                else:
                    yield from self.split(statement.body, views, loops)

    def _branches(
        self, choice: tirx.IfThenElse, views: list[tirx.DeclBuffer], loops: list[tirx.For]
    ) -> Iterator[Launch]:
        """Both branches of a condition on sizes. The one that is not taken has no iterations."""
        holds = indicator_of(choice.condition)
        for body, taken in (choice.then_case, holds), (choice.else_case, 1 - holds):
            for launch in () if body is None else self.split(body, views, loops):
                yield replace(launch, extent=launch.extent * taken)

    def _repeat(
        self, loop: tirx.For, views: list[tirx.DeclBuffer], loops: list[tirx.For]
    ) -> Iterator[Launch]:
        if not isinstance(loop.extent, tirx.IntImm):
            raise ValueError("a serial loop of run-time extent holds a parallel one")
        launches = list(self.split(loop.body, views, [*loops, loop]))
        stride = math.prod(int(outer.extent) for outer in loops)
        for iteration in range(int(loop.extent)):
            for launch in launches:
                yield replace(launch, round=launch.round + iteration * stride)

    def _stage(
        self, statements: list[tirx.Stmt], views: list[tirx.DeclBuffer], loops: list[tirx.For]
    ) -> Launch:
        begin, end, round_ = (tirx.Var(name, "int32") for name in ("begin", "end", "round"))
        extent: Extent = 1
        if len(statements) == 1 and _is_parallel(statements[0]):
            extent = dims.maximum(extent_from(statements[0].extent), 0)
            statements = [_part_of(statements[0], begin, end)]
        body, private = _place_allocations(tirx.stmt_seq(*_indices(loops, round_), *statements))

        used = set(tirx.analysis.undefined_vars(body))
        for view in reversed(views):
            if view.buffer in used:
                used.update(tirx.analysis.undefined_vars(view))
                body = tirx.stmt_seq(view, body)
        used.update([self.size_table] * bool(self.sizes))
        shared = [i for i, buffer in enumerate(self.buffers) if buffer in used]

        symbol = f"{self.name}_stage{len(self.stages)}"
        buffers = [*(self.buffers[i] for i in shared), *private]
        self.stages[symbol] = self._function(symbol, body, buffers, [begin, end, round_])
        return Launch(symbol, extent, 0, tuple(shared), tuple(map(_bytes_of, private)))

    def _function(
        self, symbol: str, body: tirx.Stmt, buffers: list[ir.Var], scalars: list[ir.Var]
    ) -> tirx.PrimFunc:
        word = "uint64" if "64" in self.target.attrs["mtriple"].split("-")[0] else "uint32"
        pointer = tirx.Var("buffers", ir.PointerType(ir.PrimType(word), "global"))
        addresses = tirx.decl_buffer([len(buffers)], word, "addresses", layout=None)
        declared = {
            buffer: tirx.DeclBuffer(buffer, data=_as_data_of(buffer, addresses[i]))
            for i, buffer in enumerate(buffers)
        }
        unpack = [tirx.DeclBuffer(addresses, data=pointer)]
        if self.sizes:  # the other buffers' shapes need them
            unpack.append(declared.pop(self.size_table))
            unpack += [
                tirx.Bind(var, self.size_table[i].astype("int32"))
                for i, var in enumerate(self.sizes)
            ]
        unpack += declared.values()
        if self.target.attrs["mtriple"].startswith("x86_64"):
            body = _with_aligned_spills(body)
        # LLVM makes this scope a function of its own, whose pointers are known not to alias.
        scope = tirx.AttrStmt(0, "compute_scope", ir.StringImm(f"{symbol}_body"), body)
        attrs = {"global_symbol": symbol, "target": self.target, "tirx.noalias": True}
        return tirx.PrimFunc(
            [pointer, *scalars], tirx.stmt_seq(*unpack, scope), ir.PrimType("int32")
        ).with_attrs(attrs)


def _is_parallel(statement: tirx.Stmt) -> bool:
    parallel = isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL
    return parallel and _is_known_before_launch(statement.extent)


def _is_known_before_launch(value: ir.Expr) -> bool:
    return all(map(is_kernel_size, tirx.analysis.undefined_vars(value)))


def _divisible(statement: tirx.Stmt) -> bool:
    """Whether it holds a parallel loop whose launches follow from the sizes alone.

    A parallel loop runs serially under a binding, or if its extent or a condition around it depends
    on anything else.
    """
    if isinstance(statement, tirx.SeqStmt):
        parts = tirx.stmt_list(statement)
        return not any(isinstance(s, tirx.Bind) for s in parts) and any(map(_divisible, parts))
    if isinstance(statement, tirx.For) and _is_known_before_launch(statement.extent):
        return _is_parallel(statement) or _divisible(statement.body)
    if isinstance(statement, tirx.IfThenElse) and _is_known_before_launch(statement.condition):
        return any(map(_divisible, (statement.then_case, statement.else_case)))
    return isinstance(statement, tirx.AttrStmt) and _divisible(statement.body)


def _part_of(loop: tirx.For, begin: ir.Var, end: ir.Var) -> tirx.For:
    """`loop` from `begin` to `end`. The clamps tell LLVM the range of its variable."""
    dtype = loop.loop_var.ty.dtype
    first, last = (
        tirx.max(begin, 0).astype(dtype),
        tirx.min(end, loop.extent.astype("int32")).astype(dtype),
    )
    return tirx.For(loop.loop_var, loop.min + first, last - first, tirx.ForKind.SERIAL, loop.body)


def _indices(loops: list[tirx.For], round_: ir.Expr) -> Iterator[tirx.Bind]:
    """Binds the variables of `loops` to the digits of `round_`, the outermost loop's lowest."""
    for loop in loops:
        digit = tirx.truncmod(round_, int(loop.extent))
        yield tirx.Bind(loop.loop_var, loop.min + digit.astype(loop.loop_var.ty.dtype))
        round_ = tirx.truncdiv(round_, int(loop.extent))


def _place_allocations(body: tirx.Stmt) -> tuple[tirx.Stmt, list[ir.Var]]:
    """Makes `body` serial and takes out the buffers that are too large for the stack."""
    private: list[ir.Var] = []
    stack_left = STACK_PER_STAGE

    def place(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        nonlocal stack_left
        buffer, size = allocation.buffer, _bytes_of(allocation.buffer)
        fixed = size if isinstance(size, int) else 0  # a run-time size never goes on the stack
        cost = fixed if fixed > A_FEW_REGISTERS else 0
        if not 0 < fixed <= LARGEST_STACK_BUFFER or cost > stack_left:
            private.append(buffer)
            return tirx.Evaluate(0)
        stack_left -= cost
        return allocation if fixed < ALIGNMENT else _aligned_on_stack(buffer, fixed)

    def serialize(loop: tirx.For) -> tirx.For:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    body = tvm_ffi.structural_map(body, [(tirx.AllocBuffer, place), (tirx.For, serialize)])
    return body, private


def _aligned_on_stack(buffer: ir.Var, size: int) -> tirx.Stmt:
    """TVM aligns the stack to 16 bytes at most, unless the elements are wider vectors."""
    count = -(-size // ALIGNMENT)
    lines = tirx.decl_buffer([count], f"int32x{ALIGNMENT // 4}", "lines", layout=None)
    view = tirx.DeclBuffer(buffer, data=_as_data_of(buffer, lines.data))
    return tirx.stmt_seq(tirx.AllocBuffer(lines), view)


def _with_aligned_spills(body: tirx.Stmt) -> tirx.Stmt:
    """LLVM aligns spilled registers only if some variable has made it align the stack anyway.

    Otherwise every load of one may straddle two cache lines. A prefetch keeps this variable alive.
    """
    line = tirx.decl_buffer([1], f"int32x{ALIGNMENT // 4}", "line", layout=None)
    return tirx.stmt_seq(tirx.AllocBuffer(line), hint(line, 0), body)


def _as_data_of(buffer: ir.Var, address: ir.Expr) -> ir.Expr:
    return ir.Call(ir.Op.get("tirx.reinterpret"), [address], ret_ty=buffer.data.ty)


def _bytes_of(buffer: ir.Var) -> Extent:
    element = -(-buffer.dtype.bits // 8) * buffer.dtype.lanes
    return element * math.prod(map(extent_from, buffer.shape))
