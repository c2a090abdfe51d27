"""`opcache verify`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from opcache.cli.builds import Visit, described, may_change, removed, report_errors
from opcache.cli.parser import settings_of
from opcache.cli.status import DONE, FAILED
from opcache.cli.text import show, show_json, show_table
from opcache.model.errors import StoreError
from opcache.model.text import count
from opcache.model.verdict import DAMAGED, NEWER
from opcache.store import Store
from opcache.store.remove import Inventory
from opcache.store.verify import verify

_OK = "ok"


def run(arguments: Namespace) -> int:
    settings = settings_of(arguments)
    visit, builds = Visit(settings), list[dict[str, Any]]()

    def check(store: Store) -> None:
        if store.absent():
            raise StoreError(f"there is nothing to verify in {store.location}")
        inventory, own = Inventory(store), {}
        for build, _, cause, reason, _ in verify(store, inventory.builds.values(), settings.trusted_keys):
            own[build] = {**described(store, inventory.builds[build]), "status": cause or _OK}
            own[build].update(reason=reason or None, removed=False)
            builds.append(own[build])
        damaged = {build: entry["reason"] for build, entry in own.items() if entry["status"] == DAMAGED}
        if arguments.remove and damaged and may_change(store):
            results = removed(inventory, damaged, dry_run=False)
            report_errors(results)
            gone = {result["path"] for result in results if not result["error"]}
            for build, entry in own.items():
                entry["removed"] = build.path in gone

    visit.each(check)
    bad = [build for build in builds if build["status"] != _OK]
    if arguments.json:
        show_json({"builds": builds})
    elif builds or not visit.failed:
        rows = [(b["status"], "yes" if b["removed"] else "no", b["reason"], f"{b['store']}/{b['path']}") for b in bad]
        show_table([("STATUS", "REMOVED", "WHY", "ARCHIVE"), *rows] if rows else [])
        show(f"{len(builds) - len(bad)} of {count(len(builds), 'build')} verified")
    return FAILED if visit.failed or any(b["status"] != NEWER and not b["removed"] for b in bad) else DONE
