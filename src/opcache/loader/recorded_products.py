"""Report each kernel of a recorded job before Triton compiles it, so that an interrupted one does not vanish."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from traceback import walk_tb
from typing import TYPE_CHECKING

from opcache.loader.products import Products
from opcache.model.request import TRITON_KERNEL, Request
from opcache.model.target import Target

if TYPE_CHECKING:
    from opcache.adapters.protocol import Entry
    from opcache.loader.cache import Resolver
    from opcache.recording.reports import Recording


class RecordedProducts(Products):
    def __init__(self, resolver: Resolver, recording: Recording) -> None:
        super().__init__(resolver)
        self._recording = recording

    @contextmanager
    def turn(self, request: Request) -> Iterator[None]:
        """Hold the request's turn, which lasts until the kernel has compiled or failed."""
        with super().turn(request):
            try:
                yield
            except Exception:
                if _raised_by("triton"):
                    self._recording.withdraw(request)
                raise

    def fetch(self, request: Request, entry: Entry | None) -> Mapping[str, bytes] | None:
        files = super().fetch(request, entry)
        if files is None and entry and request.kind == TRITON_KERNEL:
            self._recording.begin(request, [Target(gpu=request.spec.get("gpu"))], ("kernel", entry()))
        return files


def _raised_by(package: str) -> bool:
    """Return True if the package raised the current exception, and not, say, a signal handler of the job's."""
    innermost = list(walk_tb(sys.exc_info()[2]))[-1][0]
    return str(innermost.f_globals.get("__name__")).partition(".")[0] == package
