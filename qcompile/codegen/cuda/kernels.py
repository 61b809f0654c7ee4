"""Cuts a lowered function into CUDA kernels, one for each loop nest at its top.

a loop over blockIdx.x     is a grid
one over threadIdx.y or x  is a block's warps, or a warp's threads
a parallel loop in a grid  is shared out among a block's threads, which then wait for each other
any other parallel loop    has a thread for each iteration
anything else              runs on one thread

Parallel loops that are directly inside each other count as one.

A vectorized loop moves four words at once. Its schedule sees to it that they are adjacent and
aligned, and that any condition is the same for all four.

A kernel takes the function's run-time sizes as parameters after its tensors. The extent of a grid
may depend on them, and no kernel is launched for an empty one. A block's threads are fixed, and an
array of a thread or of a block has room for the greatest sizes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tvm_ffi
from tvm import ir, s_tir, tirx

from qcompile.codegen.cuda.expressions import TYPES, Expressions, call_name, elements
from qcompile.codegen.plan.stages import BuiltKernel, Launch
from qcompile.graph import Extent, dims
from qcompile.graph.dim_expressions import extent_from
from qcompile.schedules.cuda.lowering import lower_function
from qcompile.schedules.cuda.threads import BARRIER, BLOCK_THREADS, WARP
from qcompile.schedules.tir.sizes import buffers_of, size_variables, sizes_of, with_size_parameters


@dataclass(frozen=True)
class Source:
    """One `__global__` function."""

    symbol: str
    threads: int
    sizes: int  # how many run-time sizes it takes
    text: str


def split_kernels(function: tirx.PrimFunc, name: str) -> tuple[list[Source], BuiltKernel]:
    function = with_size_parameters(function)  # the schedule may have brought in more
    scratch, nests = lower_function(function)
    sizes, table = size_variables(function), len(buffers_of(function))
    buffers = [*buffers_of(function), *[None] * bool(sizes), *scratch]
    sources: list[Source] = []
    launches = []
    for nest in nests:
        printer, symbol = _Printer(), f"{name}_stage{len(sources)}"
        read, written = _accesses(nest)
        used = {i: x for i, x in enumerate(buffers) if x is not None and x in read | written}
        parameters = [
            f"{'const ' * (x not in written)}{TYPES[str(x.dtype)]} "
            f"*__restrict__ {printer.text.name(x, 'tensor')}"
            for x in used.values()
        ]
        for size in map(printer.text.name_size, sizes):
            parameters.append(f"long long wide_{size}")  # as the runtime's table holds it
            printer.text.declarations.append(f"const int {size} = wide_{size};")
        body = list(printer.statement(nest))
        if printer.blocks == 0 or not used:
            continue
        # Without a minimum of one block per multiprocessor, ptxas spills to raise the occupancy.
        head = f'extern "C" __global__ void __launch_bounds__({printer.threads}, 1) {symbol}'
        lines = [f"{head}({', '.join(parameters)}) {{", *printer.text.declarations, *body, "}\n"]
        sources.append(Source(symbol, printer.threads, len(sizes), "\n".join(lines)))
        launches.append(Launch(symbol, printer.blocks, 0, (*used, *[table] * bool(sizes)), ()))
    scratch_bytes = tuple(elements(b) * np.dtype(str(b.dtype)).itemsize for b in scratch)
    return sources, BuiltKernel(tuple(launches), scratch_bytes, sizes_of(function))


def _accesses(nest: tirx.Stmt) -> tuple[set[ir.Var], set[ir.Var]]:
    read: set[ir.Var] = set()
    written: set[ir.Var] = set()
    notes = [
        (ir.TensorLoad, lambda load: read.add(load.source)),
        (tirx.BufferStore, lambda store: written.add(store.buffer)),
    ]
    tvm_ffi.structural_walk(nest, notes)
    return read, written


class _Printer:
    def __init__(self) -> None:
        self.text = Expressions()
        self.blocks: Extent = 1
        self.threads = 1
        self._outermost = True
        self._in_block = False

    def statement(self, node: tirx.Stmt) -> Iterator[str]:
        text, outermost, self._outermost = self.text, self._outermost, False
        if isinstance(node, tirx.SeqStmt):
            for part in node.seq:
                yield from self.statement(part)
        elif isinstance(node, s_tir.SBlockRealize):
            self._outermost = outermost and not node.block.alloc_buffers
            yield f"if ({text(node.predicate)}) {{"
            yield from map(self._declaration, node.block.alloc_buffers)
            yield from self.statement(node.block.body)
            yield "}"
        elif isinstance(node, tirx.AttrStmt):
            self._outermost = outermost
            yield from self.statement(node.body)
        elif isinstance(node, tirx.For):
            if BARRIER in node.annotations:
                yield "__syncthreads();"
            yield from self._loop(node, outermost)
        elif isinstance(node, tirx.While):
            yield from self._scope(f"while ({text(node.condition)})", node.body)
        elif isinstance(node, tirx.IfThenElse):
            yield from self._scope(f"if ({text(node.condition)})", node.then_case)
            if node.else_case is not None:
                yield from self._scope("else", node.else_case)
        elif isinstance(node, tirx.BufferStore):
            yield f"{text.element(node.buffer, node.indices)} = {text(node.value)};"
        elif isinstance(node, tirx.AllocBuffer):
            yield self._declaration(node.buffer)
        elif isinstance(node, tirx.Evaluate):
            yield f"(void){text(node.value)};"
        else:
            raise ValueError(f"a CUDA kernel cannot hold {type(node).__name__}")

    def _declaration(self, buffer: ir.Var) -> str:
        shared = buffer.scope() == "shared"
        kind = "__shared__ __align__(32)" if shared else "__align__(16)"
        name = self.text.name(buffer, "shared" if shared else "own")
        return (
            f"{kind} {TYPES[str(buffer.dtype)]} {name}[{max(1, dims.greatest(elements(buffer)))}];"
        )

    def _scope(self, head: str, body: tirx.Stmt) -> Iterator[str]:
        yield f"{head} {{"
        yield from self.statement(body)
        yield "}"

    def _loop(self, loop: tirx.For, outermost: bool) -> Iterator[str]:
        if loop.kind == tirx.ForKind.PARALLEL and (outermost or self._in_block):
            yield from self._parallel(loop, outermost)
            return
        start, end = self.text(loop.min), self.text(loop.min + loop.extent)
        i = self.text.name_index(loop)
        declared = f"{TYPES[str(loop.loop_var.ty)]} {i}"
        if loop.kind == tirx.ForKind.THREAD_BINDING:
            axis = loop.thread_binding.thread_tag
            if axis == "blockIdx.x":
                self.blocks = extent_from(loop.extent)
                self.threads, self._in_block = BLOCK_THREADS, True
            elif axis == "threadIdx.y":
                self.threads, axis = int(loop.extent) * WARP, f"threadIdx.x / {WARP}"
            else:
                axis = f"threadIdx.x % {WARP}"
            yield f"const {declared} = {axis};"
            yield from self.statement(loop.body)
        elif loop.kind == tirx.ForKind.VECTORIZED:
            yield from self._vector(loop)
        else:
            if loop.kind == tirx.ForKind.UNROLLED:
                yield "#pragma unroll"
            yield from self._scope(f"for ({declared} = {start}; {i} < {end}; {i}++)", loop.body)

    def _parallel(self, first: tirx.For, outermost: bool) -> Iterator[str]:
        loops = [first]
        while isinstance(inner := loops[-1].body, tirx.For) and inner.kind == first.kind:
            loops.append(inner)
        extents = [self.text(loop.extent) for loop in loops]
        i, end = self.text.name(tirx.Var("i", "int32"), "i"), " * ".join(extents)
        if outermost:
            iterations = math.prod(extent_from(loop.extent) for loop in loops)
            self.blocks, self.threads = dims.ceil_div(iterations, BLOCK_THREADS), BLOCK_THREADS
            yield f"const int {i} = blockIdx.x * {BLOCK_THREADS} + threadIdx.x;"
            yield f"if ({i} < {end}) {{"
        else:
            yield f"for (int {i} = threadIdx.x; {i} < {end}; {i} += {self.threads}) {{"
        for n, loop in enumerate(loops):
            divided = " / ".join([f"(unsigned){i}", *reversed(extents[n + 1 :])])
            index = f"{self.text(loop.min)} + (int)({divided}{f' % {extents[n]}' * (n > 0)})"
            yield f"const {TYPES[str(loop.loop_var.ty)]} {self.text.name_index(loop)} = {index};"
        self._in_block = False
        yield from self.statement(loops[-1].body)
        self._in_block = not outermost
        yield "}" if outermost else "}\n__syncthreads();"

    def _vector(self, loop: tirx.For) -> Iterator[str]:
        def at(lane: int, node: ir.Expr) -> str:
            self.text.names[loop.loop_var] = str(lane)
            return self.text(node)

        def move(value: ir.Expr) -> str:
            if call_name(value) == "if_then_else":
                condition, chosen, other = value.args
                return f"if ({at(0, condition)}) {move(chosen)} else {move(other)}"
            if call_name(value) == "load_word":
                value = value.args[1]
            if isinstance(value, ir.TensorLoad):
                return f"copy_16_bytes({first}, {at(0, value)});"
            return f"store_words({first}, {', '.join(at(lane, value) for lane in range(4))});"

        predicate, store = loop.body.predicate, loop.body.block.body
        first = at(0, store.buffer[tuple(store.indices)])
        yield f"if ({at(0, predicate)}) {{ {move(store.value)} }}"
