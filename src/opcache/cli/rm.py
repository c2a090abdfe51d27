"""`opcache rm`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Collection
from typing import Any

from opcache.cli.builds import Visit, is_meant, may_change, nothing_named, removed, report_errors, show_removed
from opcache.cli.parser import settings_of
from opcache.cli.status import DONE, FAILED
from opcache.cli.text import say, show_json
from opcache.host.folder import find_node_folder
from opcache.loader.sweep import forget
from opcache.model.build import Build
from opcache.model.errors import UsageError
from opcache.model.text import some_of
from opcache.settings import Settings
from opcache.store.remove import Inventory


def run(arguments: Namespace) -> int:
    settings = settings_of(arguments)
    visit, inventories = Visit(settings), list[Inventory]()
    visit.each(lambda store: inventories.append(Inventory(store)))
    if visit.failed:  # what a word means depends on all that there is
        say("nothing was removed")
        return FAILED
    everything = {build for inventory in inventories for build in inventory.builds}
    going = {build for what in arguments.what for build in _meant(what, everything, settings)}

    holding = [inventory for inventory in inventories if going & inventory.builds.keys()]
    changing = [inventory for inventory in holding if may_change(inventory.store, arguments.dry_run)]
    builds: list[dict[str, Any]] = []
    for inventory in changing:
        builds += removed(
            inventory, dict.fromkeys(filter(going.__contains__, inventory.builds), "named"), arguments.dry_run
        )
    if not arguments.dry_run and (node_folder := find_node_folder(settings.node_dir, say)):
        forget(node_folder, going)
    show_json({"builds": builds}) if arguments.json else show_removed(builds, arguments.dry_run)
    return FAILED if report_errors(builds) or not changing else DONE


def _meant(what: str, builds: Collection[Build], settings: Settings) -> list[Build]:
    meant = [build for build in builds if is_meant(what, build)]
    if not meant:
        raise nothing_named(what, settings, {build.parts[1] for build in builds})
    named = [build for build in meant if build.parts[1] == what]
    wholes = sorted({build.digest if build.digest.startswith(what) else build.parts[2] for build in meant})
    if not named and len(wholes) > 1:
        raise UsageError(f"{what!r} is the start of {some_of([whole[: len(what) + 8] for whole in wholes])}: name one")
    return named or meant
