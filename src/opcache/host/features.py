"""Find which features beyond its level a CPU has, and which of them a request's sources name."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress

from opcache.host import cpu
from opcache.host.memo import read_bytes
from opcache.model.features import ARM_LEVELS, Mention, features_beside, mentions_in, with_companions
from opcache.model.request import Request
from opcache.model.target import level_of


def in_level(level: str) -> set[str]:
    """Return the features that every CPU of this level has."""
    return {name for lower in cpu.levels_up_to(level) for name in ARM_LEVELS.get(lower, "").split()}


def optional(level: str) -> list[str]:
    """Return the features that a CPU of this level may have or lack."""
    levels, certain = cpu.levels_up_to(level), in_level(level)
    return [name for name, one in features_beside(level).items() if one.level in levels and name not in certain]


def here(name: str) -> bool:
    """Return whether this machine's CPU has the feature."""
    feature = features_beside(cpu.levels()[-1]).get(name)
    return feature is not None and feature.level in cpu.levels() and cpu.features().issuperset(feature.kernel.split())


def of(described: str, name: str) -> bool | None:
    """Return whether a CPU such as `x86-64-v3+aes+nosha` has the feature, or None if that is left open.

    A feature that is not named is taken to be there if this machine has it, and is otherwise left open.
    """
    level, *named = described.split("+")
    if name not in optional(level):
        return name in in_level(level)
    if any(f"no{one}" in named for one in with_companions([name])):
        return False
    return name in with_companions(named) or here(name) or None


def can_run(described: str) -> bool:
    """Return True if this machine has the level of such a CPU, and each feature that it is said to have."""
    level, *named = described.split("+")
    return level in cpu.levels() and all(here(name) for name in named if not name.startswith("no"))


def kernel_flags(described: str) -> list[str]:
    """Return the flags that /proc/cpuinfo would show for such a CPU."""
    level = level_of(described)
    present = (one for name, one in features_beside(level).items() if of(described, name))
    return [*cpu.features_of(level), *(flag for one in present for flag in one.kernel.split())]


def description(level: str, names: Iterable[str], has: Callable[[str], bool | None]) -> str:
    """Return the level with each of these features named as present or absent, as `--cpu` takes it."""
    known = {name: has(name) for name in sorted(set(names).intersection(optional(level)))}
    return "+".join([level, *(name if there else f"no{name}" for name, there in known.items() if there is not None)])


def this_cpu() -> str:
    """Return this machine's CPU, with nothing left open."""
    return description(cpu.levels()[-1], optional(cpu.levels()[-1]), here)


def mentioned(request: Request, paths: Iterable[str], level: str) -> set[Mention]:
    """Return the optional features that the request's flags or these files name."""
    found = mentions_in(" ".join(request.inputs.fields.values()).replace("-D", " ").encode(errors="replace"), level)
    for path in paths:
        with suppress(OSError):
            found |= mentions_in(read_bytes(path), level)
    names = optional(level)
    return {mention for mention in found if mention.feature in names}
