"""What `rm`, `gc` and `verify --remove` share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opcache.cli.listing import described
from opcache.cli.text import say, show, show_table, size_text
from opcache.model.build import Build
from opcache.model.errors import StoreError
from opcache.model.text import count
from opcache.store import Store
from opcache.store.remove import Inventory, remove
from opcache.store.tier import MARKED_READ_ONLY, is_marked_read_only


def may_change(store: Store, dry_run: bool = False) -> bool:
    """Return False for a store that is marked read-only. Raise StoreError for any other that cannot be changed."""
    if is_marked_read_only(store):
        say(f"the store {store.location} is left as it is: {MARKED_READ_ONLY}")
        return False
    if not dry_run and not store.absent() and (refusal := store.unwritable()):
        raise StoreError(f"cannot remove anything from the store {store.location}: {refusal}")
    return True


def removed(inventory: Inventory, builds: Mapping[Build, str], dry_run: bool) -> list[dict[str, Any]]:
    return [
        {**described(inventory.store, stored), "reason": reason, "error": error}
        for stored, reason, error in remove(inventory, builds, dry_run)
    ]


def show_removed(builds: Sequence[Mapping[str, Any]], dry_run: bool) -> None:
    gone = [build for build in builds if not build["error"]]
    if gone:
        rows = [(b["build"][:8], b["name"], b["target"], size_text(b["size"]), b["reason"], b["store"]) for b in gone]
        show_table([("BUILD", "NAME", "TARGET", "SIZE", "WHY", "STORE"), *rows])
    size = size_text(sum(build["size"] for build in gone))
    show(f"{'Would remove' if dry_run else 'Removed'} {count(len(gone), 'build')} ({size})")


def report_errors(builds: Sequence[Mapping[str, Any]]) -> bool:
    errors = [build for build in builds if build["error"]]
    for build in errors:
        say(f"{build['build'][:8]} ({build['name']}) was not removed: {build['error']}")
    return bool(errors)
