"""Hit or miss: from a request to a binary that is open in this process."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opcache import loader, settings
from opcache.environment.torch import torch_if_any
from opcache.host.folder import find_node_folder, has_room, make_small_scratch, mark_in_use
from opcache.host.memory import is_lost
from opcache.loader.activation import RECORDING, job_marks
from opcache.loader.events import Events, say
from opcache.loader.origin import seen_from
from opcache.loader.redirect import redirect
from opcache.loader.unpacked import Unpacked
from opcache.model.errors import CacheMiss, UsageError
from opcache.model.request import Request
from opcache.model.verdict import LIBRARY, UNLOADABLE, Verdict

if TYPE_CHECKING:
    from opcache.host.node import ThisNode
    from opcache.loader.products import Products
    from opcache.loader.stores import Sources
    from opcache.recording.reports import Recording
    from opcache.store.search import Search


class Resolver:
    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        self._warned: set[str] = set()
        self._scratch: dict[int, str] = {}
        self._node: ThisNode | None = None
        self.configure(given)

    def configure(self, given: Mapping[str, Any] | None) -> None:
        self.recording = os.environ.get(RECORDING)
        # `opcache warm -- COMMAND` outranks what the job itself passes to `activate`.
        self._read_settings(None if self.recording else given)
        self.node_folder = None if self._bad_setting else find_node_folder(self.settings.node_dir, self.warn)
        self.events = Events(self.settings.log, self.node_folder)
        self.shelf = Unpacked(self.node_folder, self.settings.scope)
        self._products: Products | None = None
        self._sources: Sources | None = None
        os.environ.update(job_marks())
        recording = self.recording_folder()
        self._upstream = redirect(self.node_folder, self.settings.scope, recording.local if recording else None)
        if recording:
            recording.arrive()

    def _read_settings(self, given: Mapping[str, Any] | None) -> None:
        """A bad setting must not end a job that builds nothing, so unless `activate` is asking, its error waits."""
        try:
            self.settings = settings.resolve(given, loader.saved)
            self._bad_setting: str | None = None
        except (UsageError, OSError, ImportError) as error:
            if given is not None:
                raise
            self.settings, self._bad_setting = settings.Settings(store=(), compile="never"), str(error)
            self.warn(f"{error}\nThe job goes on, but fails if it asks for a build.")

    def _require_settings(self) -> None:
        if self._bad_setting:
            raise UsageError(f"opcache: {self._bad_setting}")

    @property
    def may_compile(self) -> bool:
        return self.settings.compile == "missing"

    @property
    def node(self) -> ThisNode:
        self._node = self._node or torch_if_any(self.node_folder).node()
        return self._node

    @property
    def sources(self) -> Sources:
        from opcache.loader.stores import Sources

        self._sources = self._sources or Sources(self)
        return self._sources

    @property
    def products(self) -> Products:
        from opcache.loader.products import Products

        if self._products is None and (recording := self.recording_folder()):
            from opcache.loader.recorded_products import RecordedProducts

            self._products = RecordedProducts(self, recording)
        self._require_settings()
        self._products = self._products or Products(self)
        return self._products

    def resolve(self, request: Request, remark: str | None = None) -> str:
        self._require_settings()
        began = time.perf_counter()
        event, found = "hit", None if self.recording else self._from_shelf(request)
        if found is None:
            event, found = self._fetch_or_build(request, remark)
        return self._noted(event, request, found, began)

    def find(self, request: Request) -> str | None:
        self._require_settings()
        began = time.perf_counter()
        found = self._from_shelf(request)
        if found is None and self.sources.may_hold(request):
            search = self.sources.search(request, optional=True)
            with self.sources.turn(request):
                found = self._from_shelf(request) or self._from_stores(search)
        return None if found is None else self._noted("hit", request, found, began)

    def miss(self, request: Request, search: Search, remark: str | None = None) -> CacheMiss:
        from opcache.loader import miss

        verdicts = search.explanation()
        search.remarks += filter(None, [remark])
        message = miss.message(search, verdicts, self.node, self.settings, self.node_folder)
        self.events.miss(request.kind, request.name, request.key, message, verdicts)
        return CacheMiss(message)

    def _noted(self, event: str, request: Request, found: tuple[Verdict, str], began: float) -> str:
        verdict, path = found
        self.events.note(
            event, request.kind, request.name, request.key, verdict.build.digest, time.perf_counter() - began
        )
        return path

    def _fetch_or_build(self, request: Request, remark: str | None) -> tuple[str, tuple[Verdict, str]]:
        from opcache.loader import compiling

        search = self.sources.search(request)
        with compiling.turn(self, request):
            built = self.recording is not None and compiling.record(self, request)
            found = (None if self.recording else self._from_shelf(request, search)) or self._from_stores(search)
            if found:
                return "build" if built else "hit", found
            if not self.may_compile:
                raise self.miss(request, search, remark)
            if built and any(verdict.cause in (LIBRARY, UNLOADABLE) for verdict in search.rejected):
                compiling.unloadable(search)
            settings.require_tools_to_answer(self.settings)
            with compiling.claim(self, request):
                if found := self._from_stores(search):  # another node has built it meanwhile
                    return "hit", found
                with compiling.build(self, request) as search:  # which publishes it unless this block raises
                    return "build", self._from_stores(search) or compiling.unloadable(search)

    def _from_shelf(self, request: Request, search: Search | None = None) -> tuple[Verdict, str] | None:
        for verdict, path in self.shelf.accepted(request, self.node, will_open=search is None):
            if self._opens(request, verdict, path, search):
                return verdict, path
        return None

    def _from_stores(self, search: Search) -> tuple[Verdict, str] | None:
        for found in search.accepted():
            path = self.shelf.put(found.archive)
            opened = self._opens(search.request, found.verdict, path, None)
            if not opened and is_lost(path):  # the node folder has just been cleaned
                path = self.shelf.put(found.archive, in_memory=True)
            if opened or self._opens(search.request, found.verdict, path, search):
                found.refresh_age()
                return found.verdict, path
        return None

    def _opens(self, request: Request, verdict: Verdict, path: str, search: Search | None) -> bool:
        """The dynamic loader has the last word: it also sees a missing symbol, which no manifest lists."""
        assert verdict.manifest is not None
        needs, name = verdict.manifest.needs, path
        try:
            if verdict.manifest.is_library:
                self.node.libraries.preload(needs.libraries, request.expanded(needs.runpath))
                with seen_from(request.origin, path) as name:
                    ctypes.CDLL(name, sys.getdlopenflags())
        except OSError as error:
            if search:
                search.reject(verdict.rejected(UNLOADABLE, f"does not load: {str(error).removeprefix(name + ': ')}"))
            return False
        return True

    def holds(self, request: Request) -> bool:
        def on_shelf() -> bool:
            return any(self.shelf.accepted(request, self.node, will_open=False))

        if on_shelf():
            return True
        if self._bad_setting or not self.sources.may_know(request):
            return False
        with self.sources.turn(request):
            if on_shelf():
                return True
            for found in self.sources.search(request, optional=True).accepted():
                self.shelf.put(found.archive)  # or the load that follows would fetch it again
                found.refresh_age()
                return True
        return False

    def decline(self, kind: str, name: str, reason: str) -> None:
        self._require_settings()
        if not self.may_compile:
            message = f"opcache: {name} cannot be cached: {reason}.\nWith --compile missing, each job builds it."
            self.events.miss(kind, name, None, message, [])
            raise CacheMiss(message)
        self.warn(f"{name} cannot be cached, so it is built as usual: {reason}")
        if recording := self.recording_folder():
            recording.decline(kind, name, reason)

    def recording_folder(self) -> Recording | None:
        if not self.recording:
            return None
        from opcache.recording.reports import recording_in

        return recording_in(self.recording, self.node_folder, self.settings.store_timeout)

    def remake_folders(self) -> None:
        """Make the folders that were cleaned away again, before a library does so with the job's umask."""
        self.shelf.is_usable()
        if self._upstream and not os.path.isdir(self._upstream):
            mark_in_use(self._upstream)

    def scratch(self) -> str:
        process = os.getpid()
        if process not in self._scratch or not has_room(self._scratch[process]):
            import shutil

            folder = self._scratch[process] = make_small_scratch(self.node_folder)

            @atexit.register
            def remove() -> None:
                if os.getpid() == process:  # not in a forked child
                    shutil.rmtree(folder, ignore_errors=True)

        return self._scratch[process]

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            say(f"warning: {message}")


_current: Resolver | None = None


def resolver(given: Mapping[str, Any] | None = None) -> Resolver:
    """This process's resolver. Hooks keep it, so new settings change it rather than replace it."""
    global _current
    if _current is None:
        _current = Resolver(given)
    elif given is not None:
        _current.configure(given)
    return _current
