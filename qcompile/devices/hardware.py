"""What kind of machine a device is, and the target for it. Nothing here identifies the machine."""

import re
from collections import Counter
from dataclasses import dataclass

from qcompile.errors import DeviceError
from qcompile.targets import Gpu, Target, builtin_targets, find_target
from qcompile.targets.features import FEATURES
from qcompile.targets.platforms import triple_of

# Prints lines of "NAME: VALUE", with no program but uname and, where there is one, getconf.
PROBE = """\
show() { [ -r "$2" ] && while read -r x || [ -n "$x" ]; do echo "$1$x"; done <"$2"; }
echo "machine: $(uname -m)"; echo "kernel: $(uname -r)"; echo "bits: $(getconf LONG_BIT)"
for f in /lib/ld-musl-* /lib*/ld-linux* /system/bin/linker*; do
  [ -e "$f" ] && echo "loader: $f"
done
show 'board: ' /proc/device-tree/model; show 'board: ' /sys/class/dmi/id/product_name
for f in /sys/devices/system/cpu/cpu[0-9]*; do
  show "${f##*/} kHz: " "$f/cpufreq/cpuinfo_max_freq"
done
show '' /proc/cpuinfo"""

_ARM_LIMITED = "0x41"  # the implementer whose part numbers these are
_ARM_CORES = {
    **{0xC07: "Cortex-A7", 0xC08: "Cortex-A8", 0xC09: "Cortex-A9", 0xC0F: "Cortex-A15"},
    **{0xD03: "Cortex-A53", 0xD04: "Cortex-A35", 0xD05: "Cortex-A55", 0xD07: "Cortex-A57"},
    **{0xD08: "Cortex-A72", 0xD09: "Cortex-A73", 0xD0A: "Cortex-A75", 0xD0B: "Cortex-A76"},
    **{0xD0D: "Cortex-A77", 0xD41: "Cortex-A78", 0xD42: "Cortex-A78AE", 0xD44: "Cortex-X1"},
    **{0xD46: "Cortex-A510", 0xD47: "Cortex-A710", 0xD4D: "Cortex-A715", 0xD80: "Cortex-A520"},
    **{0xD81: "Cortex-A720", 0xD0C: "Neoverse N1", 0xD40: "Neoverse V1", 0xD49: "Neoverse N2"},
    0xD4F: "Neoverse V2",
}


@dataclass(frozen=True)
class CoreGroup:
    name: str
    count: int
    megahertz: int | None  # the greatest

    def __str__(self) -> str:
        speed = f" at {self.megahertz / 1000:g} GHz" if self.megahertz else ""
        return f"{self.count} x {self.name}{speed}"


@dataclass(frozen=True)
class Hardware:
    board: str  # the product's name; empty if the system does not say
    cores: tuple[CoreGroup, ...]
    architecture: str  # of its programs, which may be 32-bit ones on a 64-bit kernel
    platform: str
    kernel: str
    features: tuple[str, ...]  # those that targets may require, and that every core has

    def best_target(self) -> str:
        """The target made for these very cores, or else the first general one that they run."""
        general = {"x86_64": "x86-64", "aarch64": "aarch64", "armv7": "armv7"}
        names = {core.name.lower() for core in self.cores}
        cpus = (x for x in builtin_targets() if isinstance(x, Target) and not isinstance(x, Gpu))
        candidates = [x for x in cpus if {x.llvm_cpu} == names]
        if self.architecture in general:
            candidates += find_target(general[self.architecture]).levels
        for each in candidates:
            if each.architecture == self.architecture and {*each.requires} <= {*self.features}:
                return each.name
        raise DeviceError(
            f"no target fits this {self.architecture} CPU; name one of `qcompile targets` with "
            "--target"
        )


def read_hardware(printed: str) -> Hardware:
    """From what `PROBE` printed."""
    system, *processors = map(_fields, re.split(r"^(?=processor\s*:)", printed, flags=re.M))
    machine, narrow = system.get("machine", ""), system.get("bits") == "32"
    architecture = machine
    if re.fullmatch(r"armv[78]l", machine) or (machine == "aarch64" and narrow):
        architecture = "armv7"
    elif machine == "x86_64" and narrow:
        architecture = "i686"
    loaders = " ".join(re.findall(r"^loader: (.*)", printed, re.M))
    platform = "android" if "/system/" in loaders else "glibc"
    if "ld-musl" in loaders and "ld-linux" not in loaders:
        platform = "musl"
    kinds = Counter((_core_name(x), system.get(f"cpu{x['processor']} kHz")) for x in processors)
    cores = (CoreGroup(name, n, int(x) // 1000 if x else None) for (name, x), n in kinds.items())
    # The rest of a kernel's release may name whoever built it.
    kernel = re.sub(r"[^\d.].*", "", system.get("kernel", ""))
    features = _features(architecture, processors)
    return Hardware(system.get("board", ""), (*cores,), architecture, platform, kernel, features)


def _fields(text: str) -> dict[str, str]:
    """Of two lines with one name, the first counts."""
    lines = (line.partition(":") for line in reversed(text.splitlines()))
    return {name.strip(): value.strip(" \t\0") for name, _, value in lines}


def _core_name(processor: dict[str, str]) -> str:
    if not (part := processor.get("CPU part")):
        return processor.get("model name", "unknown core")
    implementer = processor.get("CPU implementer")
    known = _ARM_CORES.get(int(part, 16)) if implementer == _ARM_LIMITED else None
    return known or f"part {part} of implementer {implementer}"


def _features(architecture: str, processors: list[dict[str, str]]) -> tuple[str, ...]:
    listed = [{*(x.get("Features") or x.get("flags", "")).split()} for x in processors]
    words = set.intersection(*listed) if listed else set()
    if architecture == "armv7" and "asimd" in words:  # a 64-bit kernel lists only its own names
        words |= {"neon", "vfpv4", "idiva"}
    known = FEATURES.get(triple_of(architecture, "glibc"), ())
    return tuple(feature.name for feature in known if feature.in_cpuinfo in words)
