"""After a recorded job: make sure that the stores have each build that the job began, or says that it made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from opcache.adapters import request_half
from opcache.builder.report import FAILED, PLANNED, Result, merged
from opcache.builder.warm import Builder
from opcache.host.parallel import in_parallel
from opcache.model.build import folder_of
from opcache.model.errors import OpcacheError, StoreError, Uncacheable
from opcache.model.goal import LOADED, BuildGoal
from opcache.model.target import Target
from opcache.recipes.entries import goals_of
from opcache.recipes.recipe import Recipe
from opcache.store import Store
from opcache.store.layout import builds_in

_INTERRUPTED = "the job stopped before it was built"
_ELSEWHERE = "the job's build of it is in no store here, so the job's node may not share the store's folder"


def finish(
    requests: Sequence[dict[str, Any]],
    entries: Mapping[str, tuple[str, Any]],
    specs: Mapping[str, Any],
    builder: Builder,
    force: bool,
) -> list[dict[str, Any]]:
    """Return the requests with each missing build made here, or else failed. `entries` and `specs` are by key."""
    stores, goals = builder.stores, []
    stored = in_parallel(lambda request: _stored(request, stores), requests, max(one.workers for one in stores))
    finished = {request["key"]: request for request in requests}
    causes: dict[str, str] = {}

    def replace_targets(key: str, new: Mapping[Target, Result]) -> None:
        request = finished[key]
        for result in new.values():
            if result.status == FAILED:
                result.error = f"{causes[key]}, and this machine cannot finish it: {result.error}"
        targets = [new[_target(one)].to_json() if _target(one) in new else one for one in request["targets"]]
        finished[key] = merged([{**request, "targets": targets}])

    for request, digests in zip(requests, stored):
        key, targets = request["key"], request["targets"]
        missing = [_target(one) for one in targets if one["status"] == PLANNED or one["build"] not in {*digests, None}]
        if missing:
            causes[key] = _INTERRUPTED if any(one["status"] == PLANNED for one in targets) else _ELSEWHERE
            builder.progress.warn(f"finishing {request['name']}: {causes[key]}")
            try:
                goals.append(_goal(request, missing, entries.get(key), specs.get(key), builder.node_folder))
            except (OpcacheError, OSError) as error:
                replace_targets(key, {target: Result(target, FAILED, error=str(error)) for target in missing})
    try:
        outcomes = [report.results for report in builder.warm(goals, force=force, bundle=False)] if goals else []
    except OpcacheError as error:
        outcomes = [[Result(target, FAILED, error=str(error)) for target in goal.targets] for goal in goals]
    for goal, results in zip(goals, outcomes):
        replace_targets(goal.request.key, dict(zip(goal.targets, results)))
    return list(finished.values())


def _target(reported: Mapping[str, Any]) -> Target:
    return Target(reported["cpu"], reported["gpu"])


def _stored(request: Mapping[str, Any], stores: Sequence[Store]) -> set[str]:
    """Return the digests of the request's builds that the stores have, as this machine sees them."""
    folder = folder_of(request["kind"], request["name"], request["key"])
    wanted, found = {target["build"] for target in request["targets"]} - {None}, set[str]()
    parts = folder.split("/")
    # An NFS client remembers that a folder was absent, until it lists the folders above it.
    for above in ([], ["/".join(parts[:depth]) for depth in range(len(parts))]):
        for store in stores:
            with suppress(StoreError):  # the build that follows reports it
                if not wanted <= found:
                    for parent in above:
                        store.names(parent, 1)
                    found.update(one.build.digest for one in builds_in(store, folder))
    return found


def _goal(
    request: Mapping[str, Any], targets: list[Target], entry: tuple[str, Any] | None, spec: Any, node_folder: str | None
) -> BuildGoal:
    """Make the job's request again on this machine. Raise Uncacheable unless it gets the same key here."""
    if spec:
        here = request_half(request["kind"]).request_for(spec, node_folder)
    elif entry and entry[0] != "ops":
        # Only a kernel's key holds its GPU. An extension with device code just needs one to be named.
        gpus = [target.gpu for target in targets if target.gpu][:1] or ["any"]
        made = next(goals_of(Recipe.of([entry]), [], gpus, node_folder))
        if made.skipped:
            raise Uncacheable(made.skipped)
        here = made.request
    else:
        raise Uncacheable("the job did not say how to build it")
    if here.key != request["key"]:
        raise Uncacheable("its sources, packages or variables here are not the job's")
    return BuildGoal(here, targets, LOADED)
