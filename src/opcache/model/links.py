"""Check that a build was linked against the library that each `-l` resolves to here.

This is matched like a node's hardware, and is not in the key. A node may have only the file that is needed at run
time, with nothing for `-l` to resolve to, and it must still compute the builder's key.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

STATIC, SYSTEM = "a static library", "the system's"


class Link(NamedTuple):
    choice: str  # the name that a binary would load the library by, or STATIC or SYSTEM
    detail: str = ""  # whatever else decides what the linker takes from it; for SYSTEM, the file's real name
    # Its versions that hold an outdated form of some symbol. A binary that was linked earlier may get that form.
    outdated: Sequence[str] = ()


def relinked(built: Mapping[str, Link], loads: Mapping[str, Sequence[str]], here: Mapping[str, Link]) -> str | None:
    """Return why linking here would give another binary, or None.

    `built` and `here` are by the file that `-l` looks for. `loads` has the build's libraries and their symbol versions.
    """
    reasons = (_difference(name, built.get(name, Link(SYSTEM)), link, loads) for name, link in here.items())
    return next(filter(None, reasons), None)


def _difference(name: str, built: Link, here: Link, loads: Mapping[str, Sequence[str]]) -> str | None:
    if built.choice != SYSTEM:
        if here.choice == SYSTEM and f"{here.detail}.".startswith(f"{built.choice}."):
            return None
        if built.choice != here.choice:
            return f"linked against {built.choice}; here {name} is {here.choice}"
        return (
            None if built.detail == here.detail else f"linked against a {name} with other symbols, or on another path"
        )
    # Judge by the libraries that the build loads, because it does not say which file it was linked against.
    if here.choice == STATIC:
        shared = next((library for library in loads if library.startswith(name)), None)
        return shared and f"linked against {shared}; here {name} is {STATIC}"
    if here.choice != SYSTEM and here.choice not in loads:
        return f"not linked against {here.choice}, which is what {name} is here"
    if here.outdated and not set(loads[here.choice] or here.outdated).isdisjoint(here.outdated):
        return f"may use an outdated version of a symbol in {here.choice}"
    return None
