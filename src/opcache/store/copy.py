"""Copy builds from one store to another. Each is checked on the way, and keeps its bytes and so its signature."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opcache.host.parallel import in_parallel
from opcache.model.build import Build
from opcache.model.errors import Damaged, Gone, NewerFormat, Refused, StoreDown, StoreError, Untrusted
from opcache.store import bundles
from opcache.store.archive import fetch
from opcache.store.layout import Stored, builds_in, is_bundle
from opcache.store.protocol import Store

COPIED, PRESENT, SKIPPED, FAILED = "copied", "present", "skipped", "failed"


class Copy(NamedTuple):
    stored: Stored
    status: str
    error: str | None = None


def copy(
    source: Store,
    destination: Store,
    builds: Sequence[Stored],
    trusted: Sequence[str] | None,
    every: bool,
    dry_run: bool,
) -> Iterator[Copy]:
    """Copy builds and yield each result. A bundle is copied only if all its builds are. Destination errors raise.

    Unless `every` build is wanted, an untrusted one is skipped rather than failed, since another may serve instead.
    """
    there = {stored.build: stored for stored in builds_in(destination)}
    arrived: set[Build] = set()

    def is_whole_there(stored: Stored) -> bool:
        try:
            return stored.build in there and bool(fetch(destination, there[stored.build], None))
        except (Damaged, Gone):
            return False

    def one(stored: Stored) -> Copy:
        try:
            archive = fetch(source, stored, trusted)
        except (NewerFormat, Gone) as error:
            return Copy(stored, SKIPPED, str(error))
        except StoreDown:
            raise
        except (Refused, StoreError) as error:
            return Copy(stored, SKIPPED if isinstance(error, Untrusted) and not every else FAILED, str(error))
        if is_bundle(stored.build) and not arrived.issuperset(bundles.members_of(archive.manifest)):
            return Copy(stored, SKIPPED, "not all of its builds were copied")
        present = is_whole_there(stored)
        if not dry_run:
            if not present and stored.build in there:
                destination.delete(stored.build.path)
            if is_bundle(stored.build):
                bundles.add(destination, archive, destination.workers)
            elif not present:
                destination.create(stored.build.path, archive.data)
        return Copy(stored, PRESENT if present else COPIED)

    workers = max(source.workers, destination.workers)
    for last in (False, True):
        for result in in_parallel(one, (stored for stored in builds if is_bundle(stored.build) == last), workers):
            if result.status in (COPIED, PRESENT):
                arrived.add(result.stored.build)
            yield result
