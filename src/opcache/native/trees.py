"""List the code files under a folder, which are all that a computed #include may reach there."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from opcache.host.memo import read_bytes, tree_fact
from opcache.model.errors import Uncacheable
from opcache.model.request import Digest, digest_of
from opcache.native import directives

MAX_FILES = 50_000
# A key lists every pair of a computed #include and a file that it may reach, up to this many. Stored keys rely on that
# form. Beyond it, as in Boost, each folder is listed once.
MAX_PAIRS = 2_000_000
_CODE = frozenset("h hh hp hpp hxx h++ cuh inc inl def ipp tpp tcc txx c cc cpp cxx cu hip".split())


class LargeTree(NamedTuple):
    """A folder whose own files make over MAX_PAIRS pairs. All its code files are in the key, and none is followed."""

    digests: dict[str, Digest]  # by the name under the folder
    outside: list[tuple[str, str, str]]  # the subfolder, style and name of each include that is none of those files


def large_tree(node_folder: str | None, folder: str) -> LargeTree | None:
    """Return the folder as a LargeTree, or None if it is smaller. The result is cached until the folder changes."""

    def survey(path_of: Callable[[str], str]) -> LargeTree | None:
        names = list(code_under(folder, path_of))
        if len(names) ** 2 <= MAX_PAIRS:
            return None
        tree, known, computing = LargeTree({}, []), set(names), 0
        outside = set()
        for name in names:
            data, parent = read_bytes(path_of(name)), name.rpartition("/")[0]
            tree.digests[name] = digest_of(data)
            for style, included in set(directives.skim(data)):
                if style == directives.COMPUTED:
                    computing += 1
                elif included not in known or style == directives.ASSEMBLED:
                    beside = style == directives.QUOTED
                    if not (beside and os.path.normpath(os.path.join(parent, included)) in known):
                        outside.add((parent if beside else "", style, included))
        return tree._replace(outside=sorted(outside)) if computing * len(names) > MAX_PAIRS else None

    found = tree_fact(node_folder, "large tree 1", folder, survey)
    return found and LargeTree(*found)


def code_under(root: str, before_listing: Callable[[str], object] = str, bare_names: bool = False) -> Iterator[str]:
    """Yield the names of code files only, because a project's logs and checkpoints change all the time.

    A bare name has no ending, as in `cuda/std/tuple`.
    """
    pending, visited, files = [""], set(), 0
    while pending:
        prefix = pending.pop()
        try:
            before_listing(prefix or ".")
            status = os.stat(f"{root}/{prefix}")
            entries = sorted(os.scandir(f"{root}/{prefix}"), key=lambda entry: entry.name)
        except OSError:
            continue
        # Use os.path for a link: only a link needs a system call to tell its type, and that call can fail.
        names = [one.name for one in entries if (os.path.isfile(one) if one.is_symlink() else one.is_file())]
        folders = [one.name for one in entries if (os.path.isdir(one) if one.is_symlink() else one.is_dir())]
        if (status.st_dev, status.st_ino) in visited or "pyvenv.cfg" in names or "conda-meta" in folders:
            continue
        visited.add((status.st_dev, status.st_ino))
        code = [
            prefix + name
            for name in names
            if name.rpartition(".")[2].lower() in _CODE or (bare_names and "." not in name)
        ]
        files += len(code)
        if max(len(visited), files) > MAX_FILES:
            raise Uncacheable(f"a computed #include may reach more than {MAX_FILES:,} files or folders under {root}")
        yield from code
        pending += [f"{prefix}{name}/" for name in reversed(folders) if not name.startswith(".")]
