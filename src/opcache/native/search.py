"""Work out where a compiler looks for a header, and which of those folders are the user's."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opcache.model.request import digest_of
from opcache.model.text import some_of
from opcache.native.flags import Flags
from opcache.native.folders import (
    holds_toolkit,
    is_added_to_toolkit,
    is_system,
    is_toolkit,
    is_toolkits,
    may_hold_users,
)

# What torch's own folders supply. Those are searched after -I, and before the user's -isystem.
_TORCH_NAMES = frozenset("ATen c10 caffe2 torch pybind11 fmt Python.h".split())
# A compiler has these as system folders, and so ignores their place among the -I flags.
_SEARCHED_LATE = ("/usr/local/include", "/usr/include", f"/usr/include/{os.uname().machine}-linux-gnu")


class SearchPath(NamedTuple):
    """The folders of one compiler's search that may supply a file of the user's."""

    quoted: tuple[str, ...]  # only for "name"
    angled: tuple[str, ...]
    with_toolkit: tuple[str, ...]  # those that also hold a GPU toolkit's headers
    toolkits: tuple[str, ...] = ()  # those that are a toolkit's own, but may have had a library added
    assembler: tuple[str, ...] = ()  # for .incbin and .include, after the build directory

    def is_users(self, path: str) -> bool:
        return not any(path.startswith(f"{top}/") and is_toolkits(path[len(top) + 1 :]) for top in self.with_toolkit)

    def own(self, folders: Iterable[str]) -> list[str]:
        """Return these folders, without those of a GPU toolkit."""
        return [folder for folder in folders if folder not in self.toolkits]

    def matches(self, name: str, folders: Sequence[str], every: bool = False) -> Iterator[str]:
        """Yield the file that the name leads to, or with `every` all that have the name."""
        for folder in [""] if name.startswith("/") else folders:
            path = os.path.join(folder, name)
            if (folder not in self.toolkits or is_added_to_toolkit(name)) and os.path.isfile(path):
                yield path
                if not every and folder not in _SEARCHED_LATE:
                    return


class Search:
    """The header search order that results from lists of flags, in command-line order, and environment variables."""

    def __init__(self, lists: Sequence[Flags], variables: Mapping[str, str]) -> None:
        direct = [*(flags.first for flags in lists), *(flags.folders for flags in lists)]
        every = [*direct, *(flags.last for flags in lists)]

        def given(option: str, *names: str, tables: Sequence[Mapping[str, list[str]]] = every) -> list[str]:
            from_environment = [folder for name in names for folder in variables.get(name, "").split(":")]
            folders = [*(folder for table in tables for folder in table[option]), *from_environment]
            return [os.path.realpath(folder) for folder in folders if folder.startswith("/")]

        self._system, self._last = given("-isystem", "CPLUS_INCLUDE_PATH"), given("-idirafter")
        late = [*self._system, *self._last]
        # A compiler ignores -I for a folder that is also a system folder.
        self._order = list(dict.fromkeys([*(folder for folder in given("-I", "CPATH") if folder not in late), *late]))
        quoted = tuple(filter(may_hold_users, dict.fromkeys(given("-iquote"))))
        toolkits = tuple(filter(is_toolkit, self._order))
        angled = tuple(folder for folder in self._order if folder in toolkits or may_hold_users(folder))
        mixed = tuple(folder for folder in quoted + angled if folder not in toolkits and holds_toolkit(folder))
        for_assembler = given("-I", tables=direct) + given("-Wa,-I")
        self.path = SearchPath(quoted, angled, mixed, toolkits, tuple(for_assembler))

    def outranked(self, paths: Mapping[str, str]) -> Iterator[str]:
        """Yield the labels of the user's files that a toolchain header of the same name may shadow.

        With the flags in another order the user's file would be read, and the files alone would not show that change.
        """
        earlier: list[str] = []
        for folder in self._order:
            is_last = folder in self._last and folder not in self._system
            if folder not in self.path.angled:
                earlier += [folder] if is_system(folder) and folder not in _SEARCHED_LATE else []
            elif earlier or is_last or folder in self._system:
                for label, path in paths.items():
                    if path.startswith(f"{folder}/"):
                        name = path[len(folder) + 1 :]
                        is_torchs = folder in self._system and name.partition("/")[0] in _TORCH_NAMES
                        if is_last or is_torchs or any(os.path.isfile(f"{other}/{name}") for other in earlier):
                            yield label


def outranked_field(searches: Iterable[Search], paths: Mapping[str, str]) -> dict[str, str]:
    """Return the key's field for the files that `Search.outranked` yields, or nothing if there are none."""
    outranked = sorted({label for search in searches for label in search.outranked(paths)})
    digest = digest_of(os.fsencode("\0".join(outranked)))[:16]
    return {"headers searched after the toolchain's": f"{some_of(outranked)} ({digest})"} if outranked else {}
