"""How attention's kernels read and write their tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import ir, te, tirx

from qcompile.ops.attention import PAGE, PAGED, AttentionProblem, index_in, weight
from qcompile.ops.registry import read_broadcast
from qcompile.ops.rounding import product
from qcompile.ops.serial import Position, held, store
from qcompile.schedules.cuda.intrinsics import WORDS
from qcompile.schedules.cuda.statements import Guarded, Words, expression, load_piece

_QUERIES, _KEYS, _VALUES, _STARTS, _ENDS, _BIAS = range(6)


class QueryIndex(NamedTuple):
    batch: ir.Expr
    head: ir.Expr
    token: Position


def weight_of(score: ir.Expr, peak: ir.Expr) -> ir.Expr:
    return weight(score, peak, lambda a, b, c: product(a, b) + c)


@dataclass(frozen=True)
class AttentionOperands:
    """Pieces hold zeros past the last channel."""

    problem: AttentionProblem
    tensors: Sequence[te.Tensor]
    result: ir.Var

    @property
    def is_paged(self) -> bool:
        return self.problem.layouts[_KEYS] == PAGED

    def span(self, query: QueryIndex) -> tuple[ir.Expr, ir.Expr]:
        """The first key that a query sees, and the end of them; both are from 0 to the length."""
        at, keys = (query.batch, query.token), expression(self.problem.keys)
        first, end = (read_broadcast(self.tensors[n], at) for n in (_STARTS, _ENDS))
        return held(tirx.max(tirx.min(first, keys), 0)), held(tirx.max(tirx.min(end, keys), 0))

    def score(self, query: QueryIndex, key: ir.Expr, dot: ir.Expr) -> ir.Expr:
        biases = [read_broadcast(bias, (*query, key)) for bias in self.tensors[_BIAS:]]
        return self.problem.score(dot, biases[0] if biases else None)

    def _element(self, operand: int, *index: Position) -> ir.Expr:
        return self.tensors[operand](*index_in(self.problem.layouts[operand], *index))

    def _channels(self, operand: int, line: Sequence[Position], first: ir.Expr) -> Words:
        problem = self.problem
        channels = problem.value_channels if operand == _VALUES else problem.key_channels

        def element(n: int) -> Guarded:
            return first + n < channels, self._element(operand, *line, first + n)

        adjacent = problem.layouts[operand] != PAGED
        return load_piece(element, whole=adjacent and channels % WORDS == 0)

    def query_piece(self, query: QueryIndex, first: ir.Expr) -> Words:
        return self._channels(_QUERIES, query, first)

    def key_piece(self, batch: ir.Expr, head: ir.Expr, key: ir.Expr, first: ir.Expr) -> Words:
        return self._channels(_KEYS, (batch, head, key), first)

    def value_piece(self, batch: ir.Expr, head: ir.Expr, key: ir.Expr, first: ir.Expr) -> Words:
        return self._channels(_VALUES, (batch, head, key), first)

    def page_piece(
        self, batch: ir.Expr, head: ir.Expr, page: ir.Expr, channel: ir.Expr, first: ir.Expr
    ) -> Words:
        """One channel of four adjacent keys in a page."""
        load = self._element(_KEYS, batch, head, page * PAGE + first, channel)
        return load_piece(lambda _: (channel < self.problem.key_channels, load), whole=True)

    def store(self, query: QueryIndex, channel: ir.Expr, weighted: ir.Expr, total: ir.Expr) -> None:
        index = index_in(self.problem.layouts[3], *query, channel)
        store(self.result, *index, self.problem.result(weighted, total))
