"""The stores, as a job uses them. A hit on what the node already holds does not import this module."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from opcache.host.node_lock import node_lock
from opcache.host.stderr import say
from opcache.loader.activation import JOB
from opcache.model.build import Build, folder_of
from opcache.model.errors import StoreError
from opcache.model.request import Request
from opcache.store import Store, bundles, open_stores
from opcache.store.bundles.cache import BundleCache
from opcache.store.layout import builds_in
from opcache.store.search import Search
from opcache.store.signing import unfit_to_publish
from opcache.store.tier import Outages

if TYPE_CHECKING:
    from opcache.loader.cache import Resolver

_SECONDS_IF_OPTIONAL = 10
_NAMES_IN_ONE_LISTING = 1000


class Sources:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        settings, node_folder, root = resolver.settings, resolver.node_folder, resolver.shelf.root
        outages = Outages(node_folder, os.environ.get(JOB, "")) if node_folder else None
        self.stores = self._optional = open_stores(settings, say, outages)
        if settings.compile != "never" and not resolver.recording:
            # For what the job can do without. It gains nothing by waiting long for those.
            brief = settings._replace(store_timeout=min(settings.store_timeout, _SECONDS_IF_OPTIONAL))
            self._optional = open_stores(brief, say, outages)
        # Longer than the holder's own waits, so that the other ranks learn of a store that is down from it.
        self._seconds_to_fetch = 2 * settings.store_timeout * len(self.stores)
        self._bundle_cache = BundleCache(root, self._seconds_to_fetch, say) if root and not resolver.recording else None
        self._listings: dict[str, set[str] | None] = {}

    def search(self, request: Request, optional: bool = False) -> Search:
        resolver, stores = self._resolver, self._optional if optional else self.stores
        bundle_cache = self._bundle_cache if request.kind in bundles.KINDS else None
        return Search(request, resolver.node, stores, resolver.settings.trusted_keys, resolver.warn, bundle_cache)

    def lock_of(self, request: Request) -> str | None:
        return self._resolver.node_folder and f"{self._resolver.node_folder}/locks/{request.key}"

    def turn(self, request: Request) -> AbstractContextManager[None]:
        """Wait, for a bounded time, until no other process of this node is fetching or building the request."""
        lock, seconds = self.lock_of(request), self._seconds_to_fetch
        if self._resolver.may_compile:
            seconds = max(seconds, self._resolver.settings.build_timeout)

        def announce(holder: str) -> None:
            say(f"waiting up to {seconds} s for process {holder}, which is fetching or building {request.name}")

        return node_lock(lock, seconds, announce) if lock else nullcontext()

    def may_hold(self, request: Request) -> bool:
        """From one listing for each name, where a job would else ask in vain for hundreds of launchers."""
        name = folder_of(request.kind, request.name)
        if self._bundle_cache and any(builds_in(self._bundle_cache.store, f"{name}/{request.key}")):
            return True
        return self._may_have(name, request.key)

    def may_know(self, request: Request) -> bool:
        """From one listing for each kind, where `import deepspeed` would else ask in vain for dozens of ops."""
        kind, _, name = folder_of(request.kind, request.name).rpartition("/")
        return self._may_have(kind, name)

    def _may_have(self, folder: str, name: str) -> bool:
        if folder not in self._listings:
            names: set[str] = set()
            for store in self._optional:
                try:
                    names.update(store.names(folder, _NAMES_IN_ONE_LISTING))
                except StoreError as error:
                    self._resolver.warn(str(error))
            self._listings[folder] = names if len(names) < _NAMES_IN_ONE_LISTING else None
        known = self._listings[folder]
        return known is None or name in known

    def writable(self, optional: bool = False) -> list[Store]:
        """Trouble with a store does not end a job."""
        if reason := unfit_to_publish(self._resolver.settings):
            self._resolver.warn(f"what this job compiles is not published: {reason}")
            return []
        stores = []
        for store in self._optional if optional else self.stores:
            try:
                stores += [store] if store.unwritable() is None else []
            except StoreError as error:
                self._resolver.warn(str(error))
        return stores

    def share(self, made: Build, archive: bytes, stores: Sequence[Store]) -> bool:
        """Whether any of these stores took it."""
        took = []
        for store in stores:
            try:
                store.create(made.path, archive)
                took.append(store)
            except StoreError as error:
                self._resolver.warn(str(error))
        if took and self._bundle_cache and made.parts[0] in bundles.KINDS:
            self._bundle_cache.published(made, took)
        return bool(took)
