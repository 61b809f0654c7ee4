"""The template for attention, in the op's order of operations, with the cache read in place.

`prompts.py` has the kernel for several queries, and `decoding.py` those for a single one. Where
the queries are counted at run time, the kernels that do not suit have no blocks.
"""

from dataclasses import dataclass, replace

from qcompile.graph import Extent, dims, shape_of
from qcompile.ops.attention import ATTENTION, AttentionProblem
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.core.knobs import Space
from qcompile.schedules.cuda.attention.decoding import write_decoding
from qcompile.schedules.cuda.attention.operands import AttentionOperands
from qcompile.schedules.cuda.attention.prompts import write_prompt
from qcompile.schedules.cuda.matrices import tiles
from qcompile.schedules.cuda.ordered_sums import LOADERS, TURNS, loaders_and_turns
from qcompile.schedules.cuda.statements import Buffers, call_written
from qcompile.targets import Gpu

# The rows of a block and of a thread, from the most reuse of keys to the most blocks.
_TILES = (64, 4), (32, 4), (32, 2), (16, 2), (16, 1), (8, 1)


@dataclass(frozen=True)
class CudaAttentionKnobs:
    rows: int  # of a block: the queries, times the heads that share their keys
    thread_rows: int
    loaders: int  # of the ordered sums for a single query
    turns: int


def _space(problem: AttentionProblem, several: Extent, target: Gpu) -> Space[CudaAttentionKnobs]:
    """The default is the largest tile that leaves no multiprocessor idle."""
    heads = dims.typical(problem.batch) * problem.kv_heads
    rows, sums = dims.typical(problem.queries) * problem.group, loaders_and_turns(problem.keys)

    def is_wasteful(knobs: CudaAttentionKnobs) -> bool:
        return heads * tiles(rows, knobs.rows) < target.multiprocessors or knobs.rows >= 2 * rows

    every = [CudaAttentionKnobs(*tile, *sums) for tile in _TILES]
    ranked = [k for k in every if not is_wasteful(k)] + [k for k in every[::-1] if is_wasteful(k)]
    free = {} if dims.least(problem.queries) > 1 else {"loaders": LOADERS, "turns": TURNS}
    return Space(ranked[:1] if several == 0 else ranked, free)


def lower(group: Group, program: Program) -> Lowered | Declined:
    if group.op != ATTENTION:
        return Declined()
    problem = AttentionProblem.of([*map(shape_of, group.operands)], **group.attributes)
    several = dims.at_least(problem.queries, 2)
    single = dims.at_least(problem.queries, 1) - several
    assert isinstance(program.target, Gpu)
    knobs = program.choose(_space(problem, several, program.target))
    kernel = group.kernel(program, "attention")

    def write(results: Buffers) -> None:
        operands = AttentionOperands(problem, [*map(kernel.read, group.operands)], results[0])
        if several != 0:
            write_prompt(operands, knobs.rows, knobs.thread_rows, several)
        if single != 0:
            alone = replace(operands, problem=replace(problem, queries=1))
            write_decoding(alone, knobs.loaders, knobs.turns, single)

    return Lowered(call_written(kernel, [(problem.shape, "float32")], write), "attention")
