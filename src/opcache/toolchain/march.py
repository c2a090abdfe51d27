"""Find the flags with which a compiler builds for a CPU level and some features beyond it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection
from functools import cache

from opcache.host import cpu, process
from opcache.host.features import in_level
from opcache.model.errors import BuildError
from opcache.toolchain.parts import Compiler

_SECONDS = 120


def cpu_flags(level: str, features: Collection[str], compiler: Compiler) -> list[str]:
    """Return the flags, with -march first.

    An Arm level that the compiler does not know is spelled as a lower one plus features: gcc 11 has no `armv9-a`.
    """
    on_arm = level.startswith(("arm", "aarch64"))
    for base in reversed(cpu.levels_up_to(level)) if on_arm else [level]:
        if flags := _level_flags(base, compiler):
            implied = [name for name in in_level(level) - in_level(base) if knows(compiler, base, name)]
            names = sorted({*implied, *features})
            if on_arm:
                return ["+".join([flags[0], *names]), *flags[1:]]
            return [*flags, *(f"-m{name}" for name in names)]
    raise BuildError(f"{compiler} cannot build for the CPU level {level}")


@cache
def knows(compiler: Compiler, level: str, feature: str) -> bool:
    """Return whether the compiler can turn the feature on. One that cannot would not with `native` either."""
    command = [compiler.cxx, *cpu_flags(level, [feature], compiler), "-x", "c++", "-fsyntax-only", os.devnull]
    return process.run(command, process.clean_environment(), _SECONDS).ok


def _level_flags(level: str, compiler: Compiler) -> list[str]:
    import archspec.cpu

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Compilers before gcc 11 lack the levels' names; archspec spells a level out for them.
            flags = archspec.cpu.TARGETS[level.replace("-", "_")].optimization_flags(compiler.family, compiler.version)
    except (KeyError, ValueError, archspec.cpu.UnsupportedMicroarchitecture):
        return []
    return [] if "native" in flags else str(flags).split()
