"""Open a library whose runpath names `$ORIGIN` as if it lay in the folder in which the job would have built it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def seen_from(folder: str, path: str) -> Iterator[str]:
    """Yield a short-lived link to `path` in `folder`, or `path` itself if there is no folder or it is read-only.

    The dynamic loader takes `$ORIGIN` from the name that a library was first opened by, and does not follow links to
    do so. The code is still mapped from the node folder, so other nodes may share the job's folder.
    """
    link = f"{folder}/.{os.urandom(6).hex()}.{os.path.basename(path)}"
    linked = False
    with suppress(OSError):
        if folder:
            os.symlink(path, link)
            linked = True
    try:
        yield link if linked else path
    finally:
        if linked:
            with suppress(OSError):
                os.unlink(link)
