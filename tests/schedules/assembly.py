"""A layer's assembly, and its hot loop: the basic block with the most multiply-adds."""

import re
from dataclasses import dataclass

import tvm

from qcompile.codegen.cpu.kernels import build_kernel
from qcompile.lowering.pipeline import lower
from qcompile.schedules.core.knobs import Choices
from qcompile.targets import Target

_MULTIPLY = re.compile(r"(u?smmla|sdot|smlal2?|smull2?|sadalp|vmlal|vmull)\S*\s+[vq]\d")
_MULTIPLY_ADDS = {"smmla": 32, "usmmla": 32, "sdot": 16, "sadalp": 0}
_BOUNDARY = re.compile(
    r"^\.LBB.*|^\t(?:b|b\.?(?:eq|ne|lo|hs|lt|le|gt|ge|hi|ls)|[ct]bn?z)\t.*", re.M
)


@dataclass(frozen=True)
class Loop:
    lines: tuple[str, ...]

    @property
    def multiplies(self) -> list[str]:
        return [line for line in self.lines if _MULTIPLY.match(line)]

    @property
    def mnemonics(self) -> set[str]:
        return {line.split()[0].removesuffix("2") for line in self.multiplies}

    @property
    def multiply_adds(self) -> int:
        return sum(
            _MULTIPLY_ADDS.get(line.split()[0], 8 if line.split()[1].endswith(".8h,") else 4)
            for line in self.multiplies
        )

    @property
    def spills(self) -> list[str]:
        """The loads and stores of vector registers on the stack."""
        # Without a frame, LLVM uses x29 for any address. A frame pointer is never set in a loop.
        is_free = any(re.match(r"(add|mov)\tx29,", line) for line in self.lines)
        frame = "sp" if is_free else "sp|x29"
        return [
            line
            for line in self.lines
            if re.search(rf"\b[qd]\d.*\[({frame})|^v(ld|st)(m|1\.64)", line)
        ]


def kernel_assembly(module: tvm.IRModule, target: Target, choices: Choices | None = None) -> str:
    """The assembly of the kernels of a graph that is one layer."""
    functions = lower(module, target, 1, [], choices).functions_items()
    (kernel,) = (f for name, f in functions if not name.name_hint.startswith(("pack", "main")))
    return str(build_kernel(kernel, target).inspect_source("asm"))


def hot_loop(assembly: str) -> Loop:
    blocks = _BOUNDARY.sub(lambda line: f"{line[0]}\f", assembly).split("\f")
    loops = (Loop(tuple(re.findall(r"^\t([a-z].*)", block, re.M))) for block in blocks)
    return max(loops, key=lambda loop: loop.multiply_adds)
