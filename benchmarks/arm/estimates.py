"""Both runtimes' cycles for each call of a task. The peer's are kept in the user's cache."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.arm.cores import EstimatedCore
from benchmarks.arm.cycles import BlockCosts, by_code
from benchmarks.arm.emulation import HOME, Counts, emulate, peer_version
from benchmarks.arm.tasks import PlannedCall, RaceTask
from qcompile.layers import Layer, read_layers
from qcompile.runtime import Signature, describe
from qcompile.support.files import replacing

_KEPT_BLOCKS = 100


class CallCost(NamedTuple):
    cycles: float
    instructions: int
    blocks: list[tuple[float, str]]  # the costliest ones' cycles and instructions


@dataclass(frozen=True)
class CallEstimate:
    title: str
    ours: CallCost
    peer: CallCost
    floor: float  # the cycles of the multiply-adds alone, at the core's peak
    hot_loop: int  # bytes
    costs: BlockCosts
    costliest: list[bytes]  # our blocks
    layers: list[tuple[Layer, Counter[bytes]]]  # with how often each block ran in them

    @property
    def speedup(self) -> float:
        return self.peer.cycles / self.ours.cycles


def estimate(task: RaceTask, core: EstimatedCore) -> Iterator[CallEstimate]:
    kept = HOME / "peers" / f"{_peer_key(task, core)}.json"
    calls, is_kept = [call for call in task.calls if call.title], kept.exists()
    counted = emulate(task, core, with_peer=not is_kept)
    ours = [list(islice(counted, 1 + call.repeated)) for call in calls]
    peers = [_priced(counts, core)[0] for counts in counted]
    if is_kept:
        peers = [CallCost(*each) for each in json.loads(kept.read_text())]
    else:
        kept.parent.mkdir(exist_ok=True)
        with replacing(kept) as (file,):
            file.write(json.dumps(peers).encode())
    for call, counts, peer in zip(calls, ours, peers, strict=True):
        own, costs = _priced(counts[-1], core)
        layers = list(_by_layer(task.library, call, counts[0]))
        floor = sum(floor_of(layer, core) for layer, _ in layers)
        hot_loop = costs.largest_hot_loop(x for step, x in counts[0].items() if step >= 0)
        costliest = costs.costliest(by_code(counts[-1].values()))
        yield CallEstimate(call.title, own, peer, floor, hot_loop, costs, costliest, layers)


def floor_of(layer: Layer, core: EstimatedCore) -> float:
    peak = core.float_peak if "float" in layer.precision else core.integer_peak
    return layer.repetitions * layer.multiply_adds / peak


def _priced(counts: Counts, core: EstimatedCore) -> tuple[CallCost, BlockCosts]:
    blocks = by_code(counts.values())
    costs = BlockCosts(blocks, core.llvm_cpu)
    costliest = [
        (blocks[code] * costs.of_block(code), _block_text(costs, code))
        for code in costs.costliest(blocks)[:_KEPT_BLOCKS]
    ]
    instructions = sum(count * len(code) // 4 for code, count in blocks.items())
    return CallCost(costs.total(blocks), instructions, costliest), costs


def _block_text(costs: BlockCosts, code: bytes) -> str:
    mix = ", ".join(f"{n} {name}" for name, n in costs.mnemonics({code: 1}).most_common(9))
    return f"{costs.of_block(code):g} cycles for {len(code) // 4} instructions: {mix}"


def _by_layer(
    library: Path, call: PlannedCall, counts: Counts
) -> Iterable[tuple[Layer, Counter[bytes]]]:
    signature, first = Signature(describe(library)), 0
    (variants,) = read_layers(library).values()
    for layer in variants[signature.variant_for(signature.in_order(call.feeds)).index]:
        steps = range(first, first := first + layer.steps)
        yield layer.at(call.sizes), by_code(counts.get(step, {}) for step in steps)


def _peer_key(task: RaceTask, core: EstimatedCore) -> str:
    digest = hashlib.sha256(repr((core, peer_version(task.model), task.kind)).encode())
    for file in task.model, task.model.with_name(f"{task.model.name}.data"):
        if file.exists():
            digest.update(file.read_bytes())
    for call in task.calls:
        shapes = sorted((name, array.shape) for name, array in call.feeds.items())
        digest.update(repr((shapes, bool(call.title), call.repeated, call.resets)).encode())
    return digest.hexdigest()
