"""Open a build's library with `dlopen`. That can reject a build whose manifest fits, as for a missing symbol."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from opcache.host.node import ThisNode
from opcache.model.build import Served
from opcache.model.request import Request
from opcache.model.verdict import UNLOADABLE, Verdict

if TYPE_CHECKING:
    from opcache.store.search import Search


def opens(request: Request, verdict: Verdict, served: Served, node: ThisNode, search: Search | None) -> bool:
    """Return True if the build is now open, or is no library. If not, `search` is told why."""
    if not (verdict.manifest and verdict.manifest.is_library and served.paths):
        return True
    needs, name = verdict.manifest.needs, served.path
    try:
        node.libraries.preload(needs.libraries, request.expanded(needs.runpath))
        with _seen_from(request.origin, served.path) as name:
            ctypes.CDLL(name, sys.getdlopenflags())
    except OSError as error:
        if search:
            search.reject(verdict.rejected(UNLOADABLE, f"does not load: {str(error).removeprefix(name + ': ')}"))
        return False
    return True


@contextmanager
def _seen_from(folder: str, path: str) -> Iterator[str]:
    """Yield a short-lived link to `path` in `folder`, or `path` itself if there is no folder or it is read-only.

    That makes `$ORIGIN` the folder in which the job would have built: the dynamic loader takes it from the name that a
    library was first opened by. The code is still mapped from the node folder, so other nodes may share the job's.
    """
    link, linked = f"{folder}/.{os.urandom(6).hex()}.{os.path.basename(path)}", False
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
