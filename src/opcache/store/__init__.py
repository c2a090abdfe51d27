"""Where builds are kept. `protocol.py` says what a store is, and `layout.py` what lies in one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opcache.model.errors import StoreError
from opcache.model.location import READ_ONLY, S3, Bucket
from opcache.settings import Settings
from opcache.store.folder import FolderStore
from opcache.store.protocol import Store
from opcache.store.tier import Outages, Tier

__all__ = ["Store", "add_to_each", "open_store", "open_stores"]
SINGLE_FILE = ".zip"


def open_stores(
    settings: Settings, announce: Callable[[str], None] | None = None, outages: Outages | None = None
) -> list[Store]:
    """`announce` is told of a wait that grows long. Nothing is asked of a store until it is used."""
    return [open_store(location, settings.store_timeout, announce, outages) for location in settings.store]


def open_store(
    location: str, timeout: float, announce: Callable[[str], None] | None = None, outages: Outages | None = None
) -> Store:
    place = location.removeprefix(READ_ONLY)
    options = (place, place != location, timeout, announce, outages)
    if place.startswith(S3):
        from opcache.store.s3 import import_boto3
        from opcache.store.s3_sockets import GuardedS3Store

        return Tier(GuardedS3Store(Bucket.parse(place), timeout), *options, prepare=import_boto3)
    if place.endswith(SINGLE_FILE):
        from opcache.store.single_file import SingleFile

        return Tier(SingleFile(place), *options)
    return Tier(FolderStore(place, announce), *options)


def add_to_each(stores: Sequence[Store], path: str, data: bytes) -> None:
    """One store's failure is raised only when the others have been tried."""
    errors, took = [], []
    for store in stores:
        try:
            store.create(path, data)
            took.append(store.location)
        except StoreError as error:
            errors.append(str(error))
    if errors:
        raise StoreError("; ".join(errors) + (f"\nIt was added to {', '.join(took)}" if took else ""))
