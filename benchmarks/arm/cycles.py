"""From the counts of blocks to cycles, by the throughput that llvm-mca gives each block alone."""

import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from benchmarks.arm.emulation import CodeBlock

HOT_BLOCKS = 2000  # llvm-mca sees those that ran the most instructions
_COLD_CYCLES = 0.5  # for each instruction of the others
_HOT_SHARE = 0.01  # of a call's cycles, from which a loop is hot


def by_code(steps: Iterable[Mapping[CodeBlock, int]]) -> Counter[bytes]:
    total: Counter[bytes] = Counter()
    for blocks in steps:
        for block, count in blocks.items():
            total[block.code] += count
    return total


class BlockCosts:
    """What one run of each block in `counts` costs on LLVM's model of `cpu`."""

    def __init__(self, counts: Mapping[bytes, int], cpu: str) -> None:
        hot = sorted(counts, key=lambda code: -counts[code] * len(code))[:HOT_BLOCKS]
        self._assembly = dict(zip(hot, _disassemble(hot), strict=True))
        self._cycles = dict(zip(hot, _throughputs(self._assembly.values(), cpu), strict=True))

    def of_block(self, code: bytes) -> float:
        return self._cycles.get(code, _COLD_CYCLES * len(code) / 4)

    def total(self, counts: Mapping[bytes, int]) -> float:
        return sum(count * self.of_block(code) for code, count in counts.items())

    def costliest(self, counts: Mapping[bytes, int]) -> list[bytes]:
        return sorted(counts, key=lambda code: -counts[code] * self.of_block(code))

    def assembly(self, code: bytes) -> list[str]:
        return self._assembly.get(code, ["other"] * (len(code) // 4))

    def mnemonics(self, counts: Mapping[bytes, int]) -> Counter[str]:
        total: Counter[str] = Counter()
        for code, count in counts.items():
            for line in self.assembly(code):
                total[line.split()[0]] += count
        return total

    def largest_hot_loop(self, steps: Iterable[Mapping[CodeBlock, int]]) -> int:
        """The bytes of code that run between a backward branch and its target."""
        cycles: Counter[range] = Counter()
        sizes: Counter[range] = Counter()
        steps = list(steps)
        for blocks in steps:
            for loop in {*filter(None, map(loop_of, blocks))}:
                inside = {block: n for block, n in blocks.items() if block.address in loop}
                cycles[loop] += self.total(by_code([inside]))
                # Blocks overlap where a branch enters the middle of one.
                spans = (range(x.address, x.address + len(x.code), 4) for x in inside)
                sizes[loop] = max(sizes[loop], 4 * len(set().union(*spans)))
        least = _HOT_SHARE * self.total(by_code(steps))
        return max((sizes[loop] for loop in cycles if cycles[loop] >= least), default=0)


def loop_of(block: CodeBlock) -> range | None:
    """The addresses from the target of the block's last instruction to its end, if it goes back."""
    word, end = int.from_bytes(block.code[-4:], "little"), block.address + len(block.code)
    if word >> 26 == 0b000101:  # b
        field, bits = word, 26
    elif word >> 24 == 0b01010100 or word >> 25 & 0x3F == 0b011010:  # b.cond, cbz, cbnz
        field, bits = word >> 5, 19
    elif word >> 25 & 0x3F == 0b011011:  # tbz, tbnz
        field, bits = word >> 5, 14
    else:
        return None
    offset = field % 2**bits - 2**bits
    return range(end - 4 + 4 * offset, end) if field >> bits - 1 & 1 else None


def _disassemble(codes: list[bytes]) -> Iterator[list[str]]:
    command = ["llvm-mc-22", "--disassemble", "-triple=aarch64"]
    listing = _run(command, " ".join(map(hex, b"".join(codes))))
    lines = (line.strip() for line in listing.splitlines() if not line.strip().startswith("."))
    for code in codes:
        yield [next(lines) for _ in range(len(code) // 4)]


def _throughputs(blocks: Iterable[list[str]], cpu: str) -> list[float]:
    regions = (line for block in blocks for line in ("# LLVM-MCA-BEGIN", *block, "# LLVM-MCA-END"))
    command = ["llvm-mca-22", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=1"]
    command += ["-all-views=false", "-summary-view", "-skip-unsupported-instructions=any"]
    report = _run(command, "\n".join(regions) + "\n")
    return [float(each) for each in re.findall(r"Block RThroughput: (\S+)", report)]


def _run(command: list[str], text: str) -> str:
    done = subprocess.run(
        [*command, "-mattr=+all"], input=text, text=True, capture_output=True, check=True
    )
    return done.stdout
