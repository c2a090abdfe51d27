"""Bundles: many small builds in one archive, so that a node does not ask a store for each of a job's kernels.

A bundle is only a shortcut. Its builds are in the store as well, and each is checked on its own when it is used.
This module writes and reads them, `groups.py` decides what `warm` bundles, and `cache.py` is a node's side.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from opcache.adapters import known_kind
from opcache.adapters.protocol import Bundling
from opcache.host.parallel import in_parallel
from opcache.model.build import Build, Manifest, Needs, folder_of
from opcache.model.errors import Gone, Refused
from opcache.model.request import Inputs, digest_of
from opcache.model.target import Target
from opcache.store.archive import MAX_BYTES, Archive, fetch, pack
from opcache.store.layout import BUNDLE, BUNDLE_NAME, build_at, builds_in, pointer_path, refresh_age
from opcache.store.protocol import Store

FEWEST_BUILDS = 16
_MOST_BUILDS, _MOST_BYTES = 2000, 64 * 2**20
_BUILDS_TO_A_POINTER = 8  # a job that asks in another order fetches about this many singly


def takes(kind: str) -> bool:
    """Return True if builds of this kind go into bundles."""
    return _bundling_of(kind) != Bundling.NEVER


def publish(store: Store, builds: Sequence[Build], workers: int, source: Store | None = None) -> None:
    """Bundle those of these builds that the store, or `source`, holds. They are in the order in which a job asks."""

    def read(build: Build) -> tuple[Build, bytes] | None:
        with suppress(Gone, Refused):
            data = (source or store).read(build.path, MAX_BYTES)
            if digest_of(data) == build.digest and len(data) <= _MOST_BYTES:
                return build, data
        return None

    builds = list(dict.fromkeys(builds))
    if len(_leading(builds)) < FEWEST_BUILDS or _mend(store, builds, workers):
        return
    for part in _parts(filter(None, in_parallel(read, builds, workers))):
        if not _mend(store, list(part), workers):
            add(store, _pack(part), workers)


def add(store: Store, bundle: Archive, workers: int) -> None:
    store.create(bundle.build.path, bundle.data)
    members = members_of(bundle.manifest)
    pointers = [pointer_path(one, bundle.build, len(members)) for one in _leading(members)[::_BUILDS_TO_A_POINTER]]
    list(in_parallel(lambda path: store.create(path, b""), pointers, workers))


def members_of(bundle: Manifest) -> list[Build]:
    return list(filter(None, map(build_at, bundle.inputs.sources)))


def contents(bundle: Archive) -> Iterator[tuple[Build, bytes]]:
    """Yield each build in a bundle. A file is given once however often it is listed, so the size limits hold."""
    files = dict(bundle.files)
    for member in members_of(bundle.manifest):
        if (data := files.pop(f"{member.digest}.zip", None)) and takes(member.parts[0]):
            yield member, data


def _mend(store: Store, builds: Sequence[Build], workers: int) -> bool:
    """Return True if the store has a whole bundle of these builds, and put back any pointers that it has lost."""
    for stored in builds_in(store, folder_of(BUNDLE, BUNDLE_NAME, _inputs(builds).key())):
        try:
            add(store, fetch(store, stored, None), workers)
        except (Refused, Gone):
            store.delete(stored.build.path)
        else:
            refresh_age(store, stored)
            return True
    return False


def _leading(builds: Iterable[Build]) -> list[Build]:
    """Return the builds that may get a pointer to their bundle."""
    return [build for build in builds if _bundling_of(build.parts[0]) == Bundling.LEADS]


def _bundling_of(name: str) -> Bundling:
    return kind.bundling if (kind := known_kind(name)) else Bundling.NEVER


def _parts(builds: Iterable[tuple[Build, bytes]]) -> Iterator[dict[Build, bytes]]:
    part: dict[Build, bytes] = {}
    size = 0
    for build, data in builds:
        if len(part) == _MOST_BUILDS or size + len(data) > _MOST_BYTES:
            yield part
            part, size = {}, 0
        part[build] = data
        size += len(data)
    if part:
        yield part


def _inputs(builds: Iterable[Build]) -> Inputs:
    return Inputs(BUNDLE, BUNDLE_NAME, {}, {build.path: build.digest for build in builds})


def _pack(builds: dict[Build, bytes]) -> Archive:
    """Pack a bundle with no provenance, so that the same builds give the same bytes whoever bundles them."""
    inputs, digests = _inputs(builds), {f"{build.digest}.zip": build.digest for build in builds}
    manifest = Manifest(inputs, inputs.key(), Needs(Target(), False, {}, ()), digests, next(iter(digests)), {})
    return pack(manifest, {f"{build.digest}.zip": data for build, data in builds.items()}, None)
