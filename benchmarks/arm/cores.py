"""The cores that have an estimate."""

from typing import NamedTuple


class EstimatedCore(NamedTuple):
    name: str
    target: str
    qemu_cpu: str
    llvm_cpu: str  # LLVM models the Cortex-A76 only in its server form, the Neoverse N1
    # The peers choose their kernels by these two fields of /proc/cpuinfo.
    part: int
    features: str
    # The most multiply-adds in a cycle, by LLVM's model.
    integer_peak: int
    float_peak: int


_ARMV8_2 = "aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"

CORES = {
    "pi5": EstimatedCore(
        "Raspberry Pi 5", "raspberry-pi-5", "cortex-a76", "neoverse-n1", 0xD0B, _ARMV8_2, 32, 8
    ),
    "pi4": EstimatedCore(
        "Raspberry Pi 4", "raspberry-pi-4", "cortex-a72", "cortex-a72", 0xD08, "crc32 cpuid", 8, 4
    ),
    "n2": EstimatedCore(
        "Neoverse N2", "aarch64-i8mm", "max,sve=off,sme=off", "neoverse-n2", 0xD49,
        f"{_ARMV8_2} i8mm", 64, 8,
    ),
}  # fmt: skip
