"""What the commands that look at a store's builds share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from opcache.cli.text import say
from opcache.host.parallel import in_parallel
from opcache.model.build import Build
from opcache.model.errors import Gone, Refused, StoreDown, StoreError, UsageError
from opcache.model.text import suggestion
from opcache.settings import Settings
from opcache.store import Store, open_stores
from opcache.store.archive import peek
from opcache.store.layout import Stored, builds_in, remarks_on

SHORTEST_PREFIX = 4


class Visit:
    """Goes through the stores. One that fails is reported, and does not keep a command from the rest."""

    def __init__(self, settings: Settings) -> None:
        self.stores = open_stores(settings, say)
        self.failed = False

    def each(self, action: Callable[[Store], None]) -> None:
        for store in self.stores:
            try:
                remark_on(store)
                action(store)
            except StoreError as error:
                say(str(error))
                self.failed = True


def remark_on(store: Store) -> None:
    for remark in remarks_on(store):
        say(f"warning: {remark}")


def described(store: Store, stored: Stored) -> dict[str, Any]:
    """Return what a build's name tells, as JSON."""
    build = stored.build
    return {
        **dict(zip(("kind", "name", "key"), build.parts)),
        "target": build.target,
        "build": build.digest,
        "store": store.location,
        "path": build.path,
        "size": stored.size,
    }


def is_meant(what: str, build: Build) -> bool:
    """Return True if `what` is the build's name, or the start of its digest or key."""
    _, name, key = build.parts
    return what == name or (len(what) >= SHORTEST_PREFIX and (build.digest.startswith(what) or key.startswith(what)))


def nothing_named(what: str, settings: Settings, names: Collection[str]) -> UsageError:
    hint = suggestion(what, sorted(names)) if names else ""
    where = ", ".join(settings.store)
    return UsageError(f"nothing in {where} is named {what!r}, or has a digest that starts so.{hint}")


def with_manifests(store: Store, wanted: Callable[[Build], bool]) -> Iterator[dict[str, Any]]:
    chosen = (stored for stored in builds_in(store) if wanted(stored.build))
    return filter(None, in_parallel(partial(_with_manifest, store), chosen, store.workers))


def _with_manifest(store: Store, stored: Stored) -> dict[str, Any] | None:
    try:
        return {**described(store, stored), "manifest": peek(store, stored.build).to_json(), "error": None}
    except Gone:
        return None
    except StoreDown:
        raise
    except (Refused, StoreError) as error:
        cause = error.cause if isinstance(error, Refused) else "unreadable"
        return {**described(store, stored), "manifest": None, "error": f"{cause}: {error}"}
