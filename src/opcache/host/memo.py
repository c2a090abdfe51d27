"""Cache facts about files in the node folder, by file identity, so that a hit only has to `stat`."""

from __future__ import annotations

import json
import marshal
import os
import time
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any, TypeVar

from opcache.host.folder import replace_file
from opcache.model.request import Digest, digest_of

T = TypeVar("T")

# A file changed this recently could change again within the same tick of a coarse clock.
_SETTLING_NS = 2_000_000_000
# Reproducible images give every file the same early time, which then tells no two images apart.
_YEAR_2000_NS = 946_684_800_000_000_000
_IDENTITY = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


def identity(status: os.stat_result) -> str:
    """Return a stamp that changes with every write. It has the ctime, which unlike the mtime cannot be set back."""
    return " ".join(map(str, _IDENTITY(status)))


class FileMemo:
    """A cache of one subject's facts. Without a node folder, or after damage, they are worked out again."""

    def __init__(self, node_folder: str | None, subject: str) -> None:
        """`subject` must change whenever the meaning of a fact does."""
        self._path = _memo_file(node_folder, subject)
        self._known: dict[str, list[Any]] = {}
        self._used: dict[str, list[Any]] = {}
        if self._path:
            with suppress(OSError, ValueError, TypeError), open(self._path, "rb") as file:
                self._known = dict(json.loads(file.read()))

    def fact(self, path: str, work_out: Callable[[str], T]) -> T:
        """Return `work_out(path)`, cached. It must survive JSON, and depend on nothing but that file or listing."""
        status = os.stat(path)
        stamp = identity(status)
        entry = self._known.get(path)
        if not isinstance(entry, list) or len(entry) != 2 or entry[0] != stamp:
            settled = _is_settled(status)
            entry = [stamp, work_out(path)]
            if not settled:
                return entry[1]  # type: ignore[no-any-return]
        self._used[path] = entry
        return entry[1]  # type: ignore[no-any-return]

    def __enter__(self) -> FileMemo:
        return self

    def __exit__(self, *_: object) -> None:
        if self._path and self._used != self._known:
            with suppress(OSError):
                replace_file(self._path, json.dumps(self._used).encode())


def tree_fact(node_folder: str | None, subject: str, root: str, work_out: Callable[[Callable[[str], str]], T]) -> T:
    """Return one cached fact about many files, which is quicker to check than a fact about each.

    `work_out` gets a function that turns a name under `root` into its path, and must read or list no other path.
    """
    path = _memo_file(node_folder, f"{subject} {root}")
    if path:
        with suppress(OSError, ValueError, TypeError):
            names, stamp, fact = json.loads(read_bytes(path))
            folder = os.open(root, os.O_PATH)
            try:
                if stamp == _stamp([os.stat(name, dir_fd=folder) for name in names]):
                    return fact  # type: ignore[no-any-return]
            finally:
                os.close(folder)

    seen: dict[str, os.stat_result] = {}
    young = []

    def watched(name: str) -> str:
        if not _is_settled(seen.setdefault(name, os.stat(f"{root}/{name}"))):
            young.append(name)
        return f"{root}/{name}"

    found = work_out(watched)
    if path and not young:
        with suppress(OSError):
            replace_file(path, json.dumps([list(seen), _stamp(list(seen.values())), found]).encode())
    return found


def _memo_file(node_folder: str | None, subject: str) -> str | None:
    return node_folder and f"{node_folder}/memo/{digest_of(subject.encode(errors='surrogateescape'))[:32]}.json"


def _is_settled(status: os.stat_result) -> bool:
    return _YEAR_2000_NS < status.st_ctime_ns < time.time_ns() - _SETTLING_NS


def _stamp(statuses: list[os.stat_result]) -> Digest:
    # Use marshal's version 2, the last whose bytes depend on the values alone.
    return digest_of(marshal.dumps(list(map(_IDENTITY, statuses)), 2))


def read_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def file_digest(path: str) -> Digest:
    return digest_of(read_bytes(path))
