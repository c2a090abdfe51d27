"""What a job makes with no host compiler, Triton's kernels and timings: taken from a store, or else given to one."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from opcache.host.memo import read_bytes
from opcache.host.stderr import say
from opcache.model.build import Build
from opcache.model.errors import CacheMiss
from opcache.model.request import TRITON_AUTOTUNE, TRITON_KERNEL, Request

if TYPE_CHECKING:
    from opcache.adapters.protocol import Entry
    from opcache.loader.cache import Resolver
    from opcache.store.archive import Archive


class Products:
    """Timings are also kept on the node's shelf. Kernels are not, since Triton's own folder holds them."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._announced: set[str] = set()
        self._served_timings: set[str] = set()
        self._outbox = _Outbox()

    def turn(self, request: Request) -> AbstractContextManager[None]:
        return self._resolver.sources.turn(request)

    def reuse(self, request: Request) -> bool:
        recording = self._resolver.recording_folder()
        if recording and not recording.has(request.key):  # the job has chosen a cache folder of its own
            return False
        self._resolver.events.note("hit", request.kind, request.name, request.key, None)
        return True

    def fetch(self, request: Request, entry: Entry | None) -> Mapping[str, bytes] | None:
        resolver, began = self._resolver, time.perf_counter()
        recording = resolver.recording_folder()
        if recording and recording.options()[2] and not recording.has(request.key):
            return None  # --force
        found: tuple[Build, Mapping[str, bytes]] | None = None
        if request.kind == TRITON_AUTOTUNE and not recording:
            for verdict, path in resolver.shelf.accepted(request, resolver.node, will_open=False):
                found = found or (verdict.build, {os.path.basename(path): read_bytes(path)})
        if found is None:
            stored = next(resolver.sources.search(request, optional=True).accepted(), None)
            if stored is None:
                return None
            stored.refresh_age()
            archive = stored.archive
            found = archive.build, archive.files
            if request.kind == TRITON_AUTOTUNE:
                resolver.shelf.put(archive)
                self._served_timings.add(request.key)
            if recording:
                self._share(archive)
                recording.product(request, archive, entry, None)
        resolver.events.note(
            "hit", request.kind, request.name, request.key, found[0].digest, time.perf_counter() - began
        )
        return found[1]

    def decline(self, kind: str, name: str, reason: str) -> None:
        if self._resolver.settings.compile == "never":
            message = f"opcache: {name} cannot be cached, and compiling is off: {reason}"
            self._resolver.events.miss(kind, name, None, message, [])
            raise CacheMiss(message)
        self._resolver.warn(f"the Triton kernel {name} is not cached: {reason}")

    def keep(
        self, request: Request, files: Mapping[str, bytes], main: str, seconds: float, entry: Entry | None
    ) -> None:
        from opcache.store.archive import pack_product

        if request.kind == TRITON_KERNEL and self._resolver.settings.compile == "never":
            raise self._missed(request)
        resolver = self._resolver
        archive = pack_product(request, files, main, seconds, resolver.settings.sign_key)
        resolver.events.note("build", request.kind, request.name, request.key, archive.build.digest, seconds)
        if request.kind == TRITON_AUTOTUNE:
            resolver.shelf.put(archive)
        elif request.name not in self._announced:
            self._announced.add(request.name)
            say(f"compiled the Triton kernel {request.name} in {seconds:.1f} s")
        recording = resolver.recording_folder()
        if recording is None:
            self._outbox.send(request.name, lambda: self._share_unless_there(request, archive))
        elif request.kind == TRITON_KERNEL or request.key in self._served_timings:
            recording.product(request, archive, entry, seconds, published=self._share(archive))
        else:
            # Every rank has measured. Publish only the recipe's timings, so that the next recording is served those.
            with self.turn(request):
                if not recording.has(request.key):
                    recording.product(request, archive, entry, seconds, published=self._share(archive))

    def _missed(self, request: Request) -> CacheMiss:
        search = self._resolver.sources.search(request)
        next(search.accepted(), None)  # for its verdicts
        return self._resolver.miss(request, search)

    def _share(self, archive: Archive) -> bool:
        sources = self._resolver.sources
        return sources.share(archive.build, archive.data, sources.writable(optional=True))

    def _share_unless_there(self, request: Request, archive: Archive) -> None:
        """All of a job's nodes meet a new kernel at the same step, and one copy is enough."""
        sources = self._resolver.sources
        stores = sources.writable(optional=True)
        # Timings are measured again only if the stored ones would not do.
        is_kernel = request.kind == TRITON_KERNEL
        if stores and not (is_kernel and any(sources.search(request, optional=True).accepted())):
            sources.share(archive.build, archive.data, stores)


class _Outbox:
    """Publishes on another thread, which lives only while there is work.

    It is no daemon: a worker of multiprocessing ends without running `atexit`, but does wait for such a thread.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def send(self, name: str, publish: Callable[[], None]) -> None:
        with self._lock:
            self._waiting.append((name, publish))
            if len(self._waiting) > 1:
                return
        try:
            threading.Thread(target=self._drain, name="opcache-publish", daemon=False).start()
        except RuntimeError:  # the interpreter is shutting down, or the job is out of threads
            self._drain()

    def _drain(self) -> None:
        while True:
            name, publish = self._waiting[0]
            try:
                publish()
            except Exception as error:
                say(f"warning: {name} was not published: {error}")
            with self._lock:
                self._waiting.popleft()
                if not self._waiting:
                    return

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[tuple[str, Callable[[], None]]] = deque()
