"""Sort sources that a package has listed with `glob`, whose order differs from one file system to the next."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

# Fewer could be in a folder's order by chance, and an order that someone chose may decide which symbol is linked.
_LEAST = 5


def sorted_if_listed(sources: Sequence[str]) -> list[str]:
    """Sort each run of sources with one folder and ending that is in the folder's own order, if one of them is long."""
    runs = [list(run) for _, run in groupby(sources, lambda path: (os.path.dirname(path), os.path.splitext(path)[1]))]
    with suppress(OSError):
        if any(len(run) >= _LEAST and run != sorted(run) and _is_listing(run) for run in runs):
            return [path for run in runs for path in (sorted(run) if _is_listing(run) else run)]
    return list(sources)


def _is_listing(paths: Sequence[str]) -> bool:
    names = list(map(os.path.basename, paths))
    return names == [*filter(set(names).__contains__, os.listdir(os.path.dirname(paths[0])))]
