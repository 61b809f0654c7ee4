"""Where the estimated cycles go: by kind of layer, by layer and by block."""

from collections import Counter, defaultdict

from benchmarks.arm.cores import EstimatedCore
from benchmarks.arm.estimates import CallEstimate, floor_of
from benchmarks.tables import print_row, print_titles
from qcompile.layers import Layer

_LEAST_SHARE = 0.0005  # of a row that is shown


def print_layers(estimate: CallEstimate, core: EstimatedCore, most: int) -> None:
    """The layers of each op and method together, and then the costliest single ones."""
    costs, total = estimate.costs, estimate.ours.cycles

    def row(layers: list[tuple[Layer, Counter[bytes]]], *names: object) -> tuple[float, tuple]:
        blocks: Counter[bytes] = Counter()
        for _, each in layers:
            blocks.update(each)
        cycles, mix = costs.total(blocks), costs.mnemonics(blocks)
        floor = sum(floor_of(layer, core) for layer, _ in layers)
        shares = (f"{name} {n / mix.total():.0%}" for name, n in mix.most_common(7))
        of_peak = f"{floor / cycles:.0%}" if floor and cycles else ""
        figures = f"{cycles / 1e3:,.1f}", f"{cycles / total:.1%}", of_peak
        return cycles, (*figures, layers[0][0].op, layers[0][0].method, *names, ", ".join(shares))

    kinds = defaultdict(list)
    for pair in estimate.layers:
        kinds[pair[0].op, pair[0].method].append(pair)
    single = (row([pair], _shape(pair[0]), pair[0].tensor[-60:]) for pair in estimate.layers)
    for titles, rows in (
        (["Layers"], [row(layers, len(layers)) for layers in kinds.values()]),
        (["Result", "Tensor"], sorted(single, reverse=True)[:most]),
    ):
        print(f"\n{estimate.title}:\n")
        print_titles("Thousand cycles", "Share", "Of peak", "Op", "Method", *titles, "Instructions")
        for cycles, cells in sorted(rows, reverse=True):
            if cycles >= _LEAST_SHARE * total:
                print_row(*cells)
    inside = sum(costs.total(blocks) for _, blocks in estimate.layers)
    print(f"\nOutside the layers: {max(total - inside, 0) / 1e3:,.1f} thousand cycles.")


def print_blocks(estimate: CallEstimate, most: int, assembly: bool) -> None:
    """Each of our blocks is shown with the layer that runs it most."""
    costs = estimate.costs
    print(f"\n{estimate.title}:\n")
    print_titles("Runtime", "Share", "Layer", "Block")
    listings = []
    for (cycles, text), code in zip(estimate.ours.blocks[:most], estimate.costliest, strict=False):
        users = [(blocks[code], layer) for layer, blocks in estimate.layers if code in blocks]
        where = ""
        if users:
            layer = max(users, key=lambda pair: pair[0])[1]
            where = f"{layer.method}, {_shape(layer)}"
            where += f", and {len(users) - 1} more" * (len(users) > 1)
        print_row("qcompile", f"{cycles / estimate.ours.cycles:.1%}", where, text)
        listings.append("\n".join([f"\n```\n// {where}: {text}", *costs.assembly(code), "```"]))
    for cycles, text in estimate.peer.blocks[:most]:
        print_row("peer", f"{cycles / estimate.peer.cycles:.1%}", "", text)
    if assembly:
        print(*listings, sep="\n")


def _shape(layer: Layer) -> str:
    return "x".join(map(str, layer.shape))
