import os
from pathlib import Path

import pytest

from qcompile.targets import find_target
from qcompile.tuning.clock import Clock
from qcompile.tuning.cores import caches_to_try, core_kinds
from qcompile.tuning.fleet import Fleet


def listing(cores, capacity, *caches):
    """A cache is its level, type, size and sharers. None is a file that sysfs lacks."""
    files = [("cpu_capacity", capacity)] + [
        (f"cache/index{index}/{name}", content)
        for index, cache in enumerate(caches)
        for name, content in zip(("level", "type", "size", "shared_cpu_list"), cache, strict=True)
    ]
    return "".join(
        f"{core} {name} {str(content).replace('own', str(core))}\n\n"
        for core in cores
        for name, content in files
        if content is not None
    )


def private(l1, l2):
    return (1, "Data", l1, "own"), (1, "Instruction", "48K", "own"), (2, "Unified", l2, "own")


L3 = 3, "Unified", "3072K", "0-7"
TWO_KINDS = (
    listing(range(4), 414, *private("32K", "128K"), L3)
    + listing((4, 5), 1002, *private("64K", "512K"), L3)
    + listing((6, 7), 1024, *private("64K", "512K"), L3)
)
SHARED = (1, "Data", "32K", "own"), (2, "Unified", "1024K", "0-3")


def test_two_kinds_are_told_apart_and_the_fast_one_comes_first():
    assert [*map(str, core_kinds(TWO_KINDS))] == [
        "4 cores with L1 64 KB, L2 512 KB, L3 3 MB shared by 8",
        "4 cores with L1 32 KB, L2 128 KB, L3 3 MB shared by 8",
    ]


@pytest.mark.parametrize(
    ("text", "threads", "kilobytes"),
    [
        (TWO_KINDS, 4, [(64, 512)]),
        (TWO_KINDS, 8, [(64, 512), (32, 128)]),
        (listing(range(4), 1024, *SHARED), 4, [(32, 1024), (32, 256)]),
        (listing(range(4), 1024, *SHARED), 1, [(32, 1024)]),
        (listing((0, 2), None, *SHARED), 2, [(32, 1024), (32, 512)]),
        (listing((0, 8), None, (1, "Data", "48K", "0,8"), L3), 2, [(48, 3072), (24, 3072)]),
        (listing(range(4), 1024, *private(None, None)), 4, [(32, 1024), (32, 256)]),
        (listing(range(4), 1024, *private("64K", "0K")), 4, [(64, 1024), (64, 256)]),
        ("", 4, [(32, 1024), (32, 256)]),
    ],
    ids=range(9),
)
def test_the_caches_that_are_tried(text, threads, kilobytes):
    assert caches_to_try(core_kinds(text), threads) == [(a << 10, b << 10) for a, b in kilobytes]


def test_the_runner_reads_this_machines_caches(tmp_path):
    usable = os.sched_getaffinity(0)
    folders = [Path(f"/sys/devices/system/cpu/cpu{core}/cache") for core in usable]
    expected = {
        (int((size.parent / "level").read_text()), int(size.read_text().strip("K\n")) * 1024)
        for folder in folders
        for size in folder.glob("index*/size")
        if "Instruction" not in (size.parent / "type").read_text()
    }
    if not expected:
        pytest.skip("sysfs gives no cache sizes here")
    with Fleet("local", tmp_path, Clock(600)) as fleet:
        fleet.probe(find_target("host"), 1)
        kinds = fleet.core_kinds()
    assert sum(kind.count for kind in kinds) == len(usable)
    assert {(cache.level, cache.bytes) for kind in kinds for cache in kind.caches} == expected
