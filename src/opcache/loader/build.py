"""Build inside a job: one of a node's ranks does it, and the others get its result or its error."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from opcache.host.folder import replace_file, scratch_folder
from opcache.host.memo import identity, read_bytes
from opcache.loader.events import warn
from opcache.loader.stores import JobStores
from opcache.model.errors import BuildError, Uncacheable
from opcache.model.events import COMPILED, WANTED, Event
from opcache.model.goal import LOADED, BuildGoal
from opcache.model.request import Request
from opcache.settings import Settings
from opcache.store.folder import FolderStore
from opcache.store.layout import builds_in
from opcache.store.search import Search


@contextmanager
def lock_sharing_errors(request: Request, stores: JobStores, may_compile: bool) -> Iterator[None]:
    """Hold the request's lock. If the block fails to build it, the ranks that were waiting raise the same error."""
    lock = stores.lock_path(request)
    if lock is None:
        yield
        return
    error_file = f"{lock}.error"

    def error_stamp() -> str | None:
        with suppress(OSError):
            return identity(os.stat(error_file))
        return None

    before = error_stamp()
    with stores.lock(request, may_compile):
        if may_compile and error_stamp() not in (before, None):
            uncacheable, message = json.loads(read_bytes(error_file))
            raise Uncacheable(message) if uncacheable else BuildError(message)
        try:
            yield
        except (BuildError, ImportError, Uncacheable) as error:
            with suppress(OSError):
                replace_file(error_file, json.dumps([isinstance(error, Uncacheable), str(error)]).encode())
            raise


@contextmanager
def here(request: Request, settings: Settings, stores: JobStores, tell: Callable[[Event], None]) -> Iterator[Search]:
    """Build for this node, and yield a search that finds the result. It is published unless the block raises."""
    from opcache.builder import in_job  # a job that only fetches never imports the builder

    goal = BuildGoal(request, [stores.own_target(request)], LOADED)
    with scratch_folder(stores.node_folder) as temporary:
        own, keyless = FolderStore(temporary), settings._replace(trusted_keys=None)
        tell(Event.of(WANTED, request, targets=goal.targets))
        report = in_job.warm_one(goal, keyless, [own], stores.node_folder, force=True, dry_run=False)
        tell(Event.of(COMPILED, request, report=report.to_json()))
        in_job.require_built(report)
        yield Search(request, stores.node, [own], None, warn)
        for build, size, _ in builds_in(own):
            if not stores.upload(build, own.read(build.path, size), optional=False):
                warn(f"no store can be written to, so {request.name} is kept for this node alone")


def raise_unloadable(search: Search) -> NoReturn:
    """Raise the ImportError that the job would get without opcache, as for a symbol that is never defined."""
    reasons = dict.fromkeys(verdict.reason for verdict in search.rejected)
    raise ImportError(f"{search.request.name} was built, but cannot be loaded: {'; '.join(reasons)}")
