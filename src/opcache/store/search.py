"""Looking for builds in stores, which are read in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from opcache.adapters import kind_named
from opcache.host.parallel import in_parallel
from opcache.model.build import Build, folder_of
from opcache.model.errors import Gone, Refused, StoreError
from opcache.model.node import Node
from opcache.model.request import Request
from opcache.model.target import Target
from opcache.model.verdict import DAMAGED, NEWER, UNTRUSTED, Verdict, best_first, judge, judge_name
from opcache.store.archive import Archive, fetch, peek
from opcache.store.bundles.cache import BundleCache
from opcache.store.layout import Stored, builds_among, builds_in, pointer_at, refresh_age, remarks_on
from opcache.store.protocol import Store, files_in

_NEIGHBOURS_LISTED, _NEIGHBOURS_READ, _NEIGHBOURS_SHOWN = 500, 30, 3  # to explain a miss
_NAMES_LISTED = 10_000


class Found(NamedTuple):
    store: Store
    stored: Stored
    verdict: Verdict
    archive: Archive

    def refresh_age(self) -> None:
        refresh_age(self.store, self.stored)


class Search:
    """One request's way through the stores. What it meets on the way is the explanation of a miss."""

    def __init__(
        self,
        request: Request,
        node: Node,
        stores: Sequence[Store],
        trusted: Sequence[str] | None,
        warn: Callable[[str], None],
        bundle_cache: BundleCache | None = None,
    ) -> None:
        self.request = request
        self.rejected: list[Verdict] = []
        self.failures: list[str] = []  # of stores; with any, it is not known that there is no build
        self.remarks: list[str] = []
        self._node, self._stores, self._trusted = node, stores, trusted
        self._warn, self._bundle_cache = warn, bundle_cache
        self._folder = folder_of(request.kind, request.name, request.key)

    def accepted(self, only: Callable[[Target], bool] = lambda _: True) -> Iterator[Found]:
        """Yield the builds that fit the node and are whole, best first within each store. Each costs one read."""
        yield from self._from_bundles(only)
        for store in self._stores:
            with suppress(Gone):  # `warm` may have replaced a build since it was listed, so list once more
                yield from self._accepted_in(store, only, again=True)
                continue
            yield from self._accepted_in(store, only, again=False)

    def reject(self, verdict: Verdict, store: Store | None = None) -> None:
        if all(known.build != verdict.build for known in self.rejected):
            self.rejected.append(verdict)
        if verdict.cause in (DAMAGED, NEWER, UNTRUSTED) and store:
            self._warn(f"skipped {store.location}/{verdict.build.path}: {verdict.reason}")

    def explanation(self) -> list[Verdict]:
        """Return the verdicts on this key's builds, then on the nearest builds of other keys under the same name."""
        others: list[Verdict] = []
        for store in self._stores:
            try:
                self.remarks += remarks_on(store)
                others += self._neighbours(store)
            except StoreError as error:
                self._failed(error)
        distinct = {verdict.reason: verdict for verdict in best_first(others)}
        return self.rejected + list(distinct.values())[:_NEIGHBOURS_SHOWN]

    def _from_bundles(self, only: Callable[[Target], bool]) -> Iterator[Found]:
        if self._bundle_cache:  # whatever is wrong with a copy there, the store has the last word
            yield from Search(
                self.request, self._node, [self._bundle_cache.store], self._trusted, lambda _: None
            ).accepted(only)

    def _accepted_in(self, store: Store, only: Callable[[Target], bool], again: bool) -> Iterator[Found]:
        try:
            files = list(files_in(store, self._folder))
        except StoreError as error:
            self._failed(error)
            return
        builds = {stored.build: stored for stored in builds_among(files)}
        if self._bundle_cache and builds:
            largest_first = sorted(filter(None, (pointer_at(file.path) for file in files)), reverse=True)
            if self._bundle_cache.fill(store, [bundle for _, bundle in largest_first]):
                yield from self._from_bundles(only)
        for verdict in best_first(judge_name(build, self._node, bool(self.request.gpu_list)) for build in builds):
            if not verdict.accepted:
                self.reject(verdict)
            elif only(Target.of_label(verdict.build.target)):
                try:
                    archive = fetch(store, builds[verdict.build], self._trusted)
                except Refused as error:
                    self.reject(verdict.rejected(error.cause, str(error)), store)
                except Gone:
                    if again:
                        raise
                except StoreError as error:
                    self._failed(error)
                else:
                    verdict = judge(archive.build, archive.manifest, self.request, self._node)
                    if verdict.accepted:
                        yield Found(store, builds[verdict.build], verdict, archive)
                    else:
                        self.reject(verdict)

    def _neighbours(self, store: Store) -> list[Verdict]:
        wording = kind_named(self.request.kind).wording

        def verdict(build: Build) -> Verdict | None:
            with suppress(Refused, StoreError):
                return judge(build, peek(store, build), self.request, self._node, wording=wording)
            return None

        listed = islice(chain.from_iterable(builds_in(store, name) for name in self._family(store)), _NEIGHBOURS_LISTED)
        by_key = {one.build.folder: one.build for one in sorted(listed, key=lambda one: -one.used)}
        by_key.pop(self._folder, None)
        return list(filter(None, in_parallel(verdict, islice(by_key.values(), _NEIGHBOURS_READ), store.workers)))

    def _family(self, store: Store) -> list[str]:
        """Return the folder of the request's name, and then those of the names that count as the same."""
        kind, name = self.request.kind, self.request.name
        own, mark = folder_of(kind, name), kind_named(kind).wording.family_mark
        if not mark:
            return [own]
        plain, marked = folder_of(kind, name.partition(mark)[0]), folder_of(kind, name.partition(mark)[0] + mark)
        listed = (f"{folder_of(kind)}/{one}" for one in store.names(folder_of(kind), _NAMES_LISTED))
        return list(dict.fromkeys([own, plain, *(one for one in listed if one.startswith(marked))]))[:_NEIGHBOURS_READ]

    def _failed(self, error: StoreError) -> None:
        if str(error) not in self.failures:
            self.failures.append(str(error))
            self._warn(str(error))
