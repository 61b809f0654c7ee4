"""The sliding window's outer loops: tasks, their bands, and their blocks of channels."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvm import ir, s_tir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from qcompile.ops.registry import extents
from qcompile.ops.serial import Position, held, when
from qcompile.schedules.core.operands import Operands
from qcompile.schedules.core.problem import Geometry
from qcompile.schedules.cpu.blockwise.statements import Buffers, as_type, counted, vector
from qcompile.schedules.cpu.depthwise.sliding.control import buffer_at
from qcompile.schedules.cpu.depthwise.sliding.knobs import SlidingKnobs
from qcompile.schedules.cpu.depthwise.sliding.layout import WindowSweep, bands_of, fields_of
from qcompile.schedules.cpu.depthwise.sliding.results import PixelEpilogue, ResultWriter
from qcompile.schedules.cpu.depthwise.sliding.sweeps import Finished, SweepWriter
from qcompile.schedules.tir.loops import unravel
from qcompile.schedules.tir.vectors import element_of, lane_count


@dataclass(frozen=True)
class BlockSet:
    """The blocks of channels that have one width and one instruction."""

    sweep: WindowSweep
    count: int
    starts: te.Tensor  # each block's first channel
    weights: te.Tensor  # [block, shift, column of the window, channel]
    initial: te.Tensor | None  # [block, copy, channel]; None for zeros


@dataclass(frozen=True)
class BandWriter:
    operands: Operands
    knobs: SlidingKnobs
    sets: Sequence[BlockSet]
    x: te.Tensor
    padding: te.Tensor  # a row of the input's zero point
    epilogues: Sequence[PixelEpilogue]  # a second one runs after each sweep
    buffers: Mapping[te.PlaceholderOp, ir.Var]
    results: Buffers

    @property
    def geometry(self) -> Geometry:
        return self.operands.problem.geometry

    def write(self) -> None:
        knobs, window = self.knobs, self.geometry.window
        bands = bands_of(self.geometry, knobs.phases)
        loop = T.parallel if knobs.threaded else T.serial
        shape = self.geometry.images, bands, knobs.spans, knobs.slices
        with loop(0, math.prod(shape)) as task:
            image, band, span, part = unravel(task, shape)
            with IRBuilder() as builder, T.serial(0, 1):  # statements need a frame
                self._task(image, band, span, part)
            # These regions tell depth-first tiling which rows a task touches.
            row, height = self._first_row(band), (knobs.phases - 1) * window.dilation[0] + 1
            top = row * window.strides[0] - window.padding[0]
            reads = [_rows(self.buffers[self.x.op], image, top, window.reach(0, height))]
            images = (x for each in self.epilogues for x in each.images)
            reads += [_rows(self.buffers[x.op], image, row, height) for x in images]
            writes = [_rows(result, image, row, height) for result in self.results]
            block = s_tir.SBlock([], reads, writes, "task", builder.get().body)
            T.add_to_parent(s_tir.SBlockRealize([], True, block))

    def _first_row(self, band: Position) -> Position:
        dilation = self.geometry.window.dilation[0]
        return band // dilation * dilation * self.knobs.phases + band % dilation

    def _task(self, image: ir.Expr, band: ir.Expr, span: ir.Expr, part: ir.Expr) -> None:
        """The last bands may be short, and then have code of their own."""
        geometry, knobs, by_phases = self.geometry, self.knobs, defaultdict(list)
        for each in range(bands_of(geometry, knobs.phases)):
            rows = range(self._first_row(each), geometry.rows, geometry.window.dilation[0])
            by_phases[min(len(rows), knobs.phases)].append(each)
        row = self._first_row(band)
        for phases, run in by_phases.items():
            with when(band >= run[0], band <= run[-1]):
                for blocks in self.sets:
                    first, end = ((part + n) * blocks.count // knobs.slices for n in (0, 1))
                    with T.serial(0, end - first) as index:
                        self._block(blocks, first + index, (image, row, span), phases)

    def _block(self, blocks: BlockSet, index: ir.Expr, at: Sequence[ir.Expr], phases: int) -> None:
        image, row, span = at
        geometry, sweep = self.geometry, replace(blocks.sweep, phases=phases)
        (down, across), start = (
            geometry.window.dilation,
            held(self.buffers[blocks.starts.op][index]),
        )
        top = row * geometry.window.strides[0] - geometry.window.padding[0]
        rows = [self._input_row(image, top + n * down, start) for n in range(sweep.input_rows)]

        def read(field: Position, n: int, position: Position) -> ir.Expr:
            column = field + position * across - geometry.window.padding[1]
            return self._shifted(vector(rows[n], column * geometry.inputs, lanes=sweep.block))

        writer = ResultWriter(
            self.epilogues,
            self.buffers,
            self.results,
            sweep,
            geometry.columns,
            lambda phase, column: (image, row + phase * down, column, start),
        )

        def finish(field: Position, pixels: Sequence[Finished]) -> None:
            writer.finish([(p, field + c * across) for p, c, _ in pixels], [x for *_, x in pixels])

        zero = self._shifted(tirx.Broadcast(self.buffers[self.padding.op][0], sweep.block))
        weights = self.buffers[blocks.weights.op][index, 0, 0, 0]
        initial = None if blocks.initial is None else self.buffers[blocks.initial.op][index, 0, 0]
        for fields in fields_of(geometry):
            with counted(fields.count) as n:
                reader, finisher = (partial(each, fields.first + n) for each in (read, finish))
                operands = blocks.sweep.shifts, reader, zero, weights, initial
                SweepWriter(sweep, *operands, finisher).write(fields, span, self.knobs.spans)
        writer.finish_sweep()

    def _input_row(self, image: ir.Expr, row: Position, channel: ir.Expr) -> ir.Var:
        """That row from that channel on, or the padding if the row is outside the image."""
        elements = self.buffers[self.x.op][image, row, 0, channel], self.buffers[self.padding.op][0]
        inside, outside = (tirx.reinterpret("uint64", tirx.address_of(x)) for x in elements)
        address = tirx.Select(tirx.all(row >= 0, row < self.geometry.height), inside, outside)
        return buffer_at(address, str(self.x.dtype))

    def _shifted(self, values: ir.Expr) -> ir.Expr:
        """`Operands.activation`, for a vector."""
        dtype = self.operands.byte_type
        if element_of(values) in (dtype, "float32"):
            return values
        top_bits = tirx.Broadcast(tirx.const(128, "uint8"), lane_count(values))
        return as_type(dtype, as_type("uint8", values) ^ top_bits)


def _rows(buffer: ir.Var, image: Position, first: Position, count: int) -> ir.TensorRegion:
    own = [ir.Range.from_min_extent(image, 1), ir.Range.from_min_extent(first, count)]
    whole = [ir.Range.from_min_extent(0, extent) for extent in extents(buffer)[2:]]
    return tirx.BufferRegion(buffer, own + whole)
