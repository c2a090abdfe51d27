"""List CPU levels, and find which ones this node can run."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from itertools import takewhile

CPUINFO = "/proc/cpuinfo"

# What each level of the x86-64 psABI adds, in the kernel's spelling. archspec knows them too, but importing it takes
# several times as long as a whole hit.
X86_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


def machine() -> str:
    return os.uname().machine


@cache
def features() -> frozenset[str]:
    with suppress(OSError), open(CPUINFO, "rb") as lines:
        for line in lines:
            if line.startswith((b"flags", b"Features")):
                return frozenset(line.partition(b":")[2].decode().split())
    return frozenset()


@cache
def levels() -> tuple[str, ...]:
    """Return the levels that this CPU runs, lowest first."""
    if machine() != "x86_64":
        import archspec.cpu

        return levels_up_to(archspec.cpu.host().generic.name)
    return tuple(takewhile(lambda level: features().issuperset(X86_LEVELS[level].split()), X86_LEVELS))


def known_levels() -> tuple[str, ...]:
    """Return every level of this machine's architecture, lowest first."""
    if machine() == "x86_64":
        return tuple(X86_LEVELS)
    import archspec.cpu

    generic = [t for t in archspec.cpu.TARGETS.values() if t.vendor == "generic" and t.family.name == machine()]
    return tuple(t.name for t in sorted(generic, key=lambda t: len(t.ancestors))) or levels()


def levels_up_to(level: str) -> tuple[str, ...]:
    """Return the levels that a CPU of this level runs, lowest first."""
    if level in X86_LEVELS:
        names = tuple(X86_LEVELS)
        return names[: names.index(level) + 1]
    import archspec.cpu

    target = archspec.cpu.TARGETS.get(level)
    lower = [t for t in target.ancestors if t.vendor == "generic"] if target else []
    return (*(t.name for t in sorted(lower, key=lambda t: len(t.ancestors))), level)


def features_of(level: str) -> list[str]:
    """Return the features that every CPU of this level has."""
    if level in X86_LEVELS:
        return [name for lower in levels_up_to(level) for name in X86_LEVELS[lower].split()]
    import archspec.cpu

    target = archspec.cpu.TARGETS.get(level)
    return sorted(target.features) if target else []
