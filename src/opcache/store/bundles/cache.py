"""A node's part in bundles: it takes them apart into a store of its own, and bundles what its jobs have published."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

from opcache.host.folder import replace_file
from opcache.host.memo import read_bytes
from opcache.host.node_lock import node_lock
from opcache.model.build import Build
from opcache.model.errors import Refused, StoreError
from opcache.store import Store, bundles
from opcache.store.archive import fetch
from opcache.store.folder import FolderStore
from opcache.store.layout import build_at, builds_in, refresh_age

BUNDLE_CACHE = "bundled"  # its folder, beside a node's unpacked builds
_TRIED = 3
_BATCH = 32  # a job may be killed at any time, so it does not wait for its end


class BundleCache:
    def __init__(self, root: str, seconds: float, say: Callable[[str], None]) -> None:
        self._folder, self._seconds, self._say = f"{root}/{BUNDLE_CACHE}", seconds, say
        self._useless: set[Build] = set()
        self.store: Store = FolderStore(self._folder)

    def fill(self, source: Store, candidates: Sequence[Build]) -> bool:
        """Unpack the first of these bundles that can be read. Return True if there may now be more builds here."""
        for bundle in [one for one in candidates if one not in self._useless][:_TRIED]:
            done = f"{self._folder}/{bundle.digest}.done"
            with self._lock(bundle.digest, "fetching a bundle of kernels"), suppress(OSError, Refused, StoreError):
                if not os.path.exists(done):
                    self._unpack(source, bundle)
                    replace_file(done, b"")
                return True
            self._useless.add(bundle)
        return False

    def published(self, build: Build, stores: Sequence[Store]) -> None:
        """Note a build that a job has published. Once the node's ranks have noted enough, bundle those."""
        pending, batch = f"{self._folder}/unbundled", []
        with self._lock("unbundled", "noting a kernel"), suppress(OSError):
            paths = read_bytes(pending).decode(errors="replace").split() if os.path.exists(pending) else []
            paths.append(build.path)
            if len(paths) >= _BATCH:
                batch, paths = list(filter(None, map(build_at, paths))), []
            replace_file(pending, "\n".join(paths).encode())
        for store in stores if batch else ():
            with suppress(StoreError):
                bundles.publish(store, batch, workers=1)  # no thread can start while the job is ending

    def _unpack(self, source: Store, bundle: Build) -> None:
        stored = next((one for one in builds_in(source, bundle.folder) if one.build == bundle), None)
        if stored is None:
            raise StoreError("the bundle has been removed")
        for member, data in bundles.contents(fetch(source, stored, None)):
            replace_file(f"{self._folder}/{member.path}", data)
        refresh_age(source, stored)

    def _lock(self, name: str, doing: str) -> AbstractContextManager[None]:
        def announce(holder: str) -> None:
            self._say(f"waiting up to {self._seconds:g} s for process {holder}, which is {doing}")

        return node_lock(f"{self._folder}/{name}.lock", self._seconds, announce)
