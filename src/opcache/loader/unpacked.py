"""Builds unpacked in the node folder. Code is never loaded from a store, where it could vanish while mapped."""

from __future__ import annotations

import atexit
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from opcache.host.folder import folder_fault, keep_private, mark_in_use, replace_file
from opcache.host.memo import FileMemo, file_digest, read_bytes
from opcache.host.memory import is_lost, memory_code
from opcache.model.build import MANIFEST, Build, Manifest, folder_of
from opcache.model.errors import OpcacheError, Refused
from opcache.model.request import Request, digest_of
from opcache.model.verdict import Verdict, best_first, judge

if TYPE_CHECKING:
    from opcache.model.node import Node
    from opcache.store.archive import Archive


BUNDLE_CACHE = "bundled"  # beside the unpacked builds


class Unpacked:
    def __init__(self, node_folder: str | None, scope: Sequence[str]) -> None:
        self._node_folder = node_folder
        # A job that names other stores or keys gets their builds, and not what another job has left here.
        self.root = node_folder and f"{node_folder}/builds/{digest_of(json.dumps(scope).encode())[:16]}"
        self._in_memory: dict[Build, str] = {}
        self._mark = mark_in_use(self.root) if self.root else None
        self._keep_private: Callable[[], None] = lambda: None
        if node_folder:
            with suppress(OSError):
                self._keep_private = partial(keep_private, node_folder, os.stat(node_folder))
                atexit.register(self._keep_private)

    def accepted(self, request: Request, node: Node, will_open: bool) -> Iterator[tuple[Verdict, str]]:
        """Each build that fits and is whole, best first, with the file to load."""
        for verdict in best_first(self._verdicts(request, node, will_open)):
            if verdict.accepted and verdict.manifest and self._is_whole(verdict.build, verdict.manifest):
                yield verdict, f"{self.root}/{verdict.build.stem}/{verdict.manifest.main}"

    def put(self, archive: Archive, in_memory: bool = False) -> str:
        """The file to load. With nowhere to write, it is one in memory."""
        build, manifest = archive.build, archive.manifest
        if not in_memory and self.is_usable():
            folder = f"{self.root}/{build.stem}"
            with suppress(OSError):
                if not self._is_whole(build, manifest):
                    for name, content in archive.files.items():
                        replace_file(f"{folder}/{name}", content, 0o500)
                replace_file(f"{folder}/{MANIFEST}", json.dumps(manifest.to_json()).encode())
                return f"{folder}/{manifest.main}"
        if build not in self._in_memory or is_lost(self._in_memory[build]):
            try:
                self._in_memory[build] = memory_code(manifest.main, archive.files[manifest.main])
            except OSError as error:
                message = f"there is nowhere to unpack {manifest.inputs.name}, not even in memory ({error})"
                raise OpcacheError(f"{message}. Set OPCACHE_NODE_DIR to a writable folder.") from None
        return self._in_memory[build]

    def is_usable(self) -> bool:
        """Return whether there is a node folder that is still private. One that was cleaned away is made again."""
        self._keep_private()
        if not (self._node_folder and self.root) or folder_fault(self._node_folder, make=True):
            return False
        if not (self._mark and self._mark.is_open and os.path.isdir(self.root)):
            self._mark = mark_in_use(self.root)
        return True

    def _verdicts(self, request: Request, node: Node, will_open: bool) -> Iterator[Verdict]:
        folder = folder_of(request.kind, request.name, request.key)
        try:
            stems = os.listdir(f"{self.root}/{folder}") if self.is_usable() else []
        except OSError:
            return
        for build in filter(None, (Build.named(folder, stem) for stem in stems)):
            try:
                manifest = Manifest.parse(read_bytes(f"{self.root}/{build.stem}/{MANIFEST}"), build)
            except (OSError, Refused):
                continue
            yield judge(build, manifest, request, node, will_open)

    def _is_whole(self, build: Build, manifest: Manifest) -> bool:
        """A crash can leave a file short, and a cleaner of /tmp can take one away."""
        try:
            with FileMemo(self._node_folder, f"build 1 {self.root}/{build.stem}") as memo:
                paths = {f"{self.root}/{build.stem}/{name}": digest for name, digest in manifest.files.items()}
                return all(memo.fact(path, file_digest) == digest for path, digest in paths.items())
        except OSError:
            return False
