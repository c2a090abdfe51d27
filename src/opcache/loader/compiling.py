"""Building inside a job: one of a node's ranks does it, and the others get its result or its error."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from opcache.host.folder import replace_file, scratch_folder
from opcache.host.memo import identity, read_bytes
from opcache.host.stderr import say
from opcache.model.build import folder_of
from opcache.model.errors import BuildError, OpcacheError, Uncacheable
from opcache.model.request import TRITON_MODULE, Request
from opcache.model.target import Target
from opcache.settings import Settings
from opcache.store import Store, leases
from opcache.store.folder import FolderStore
from opcache.store.layout import builds_in
from opcache.store.search import Search

if TYPE_CHECKING:
    from opcache.builder.report import Report
    from opcache.loader.cache import Resolver


@contextmanager
def turn(resolver: Resolver, request: Request) -> Iterator[None]:
    """The request's turn on this node. If it fails to build, so it does for the ranks that were waiting."""
    if resolver.recording:  # before the wait, which the job may interrupt too
        _begin(resolver, request, _recorded_targets(resolver, request))
    lock = resolver.sources.lock_of(request)
    if lock is None:
        yield
        return
    error_file = f"{lock}.error"

    def error_stamp() -> str | None:
        with suppress(OSError):
            return identity(os.stat(error_file))
        return None

    before = error_stamp()
    with resolver.sources.turn(request):
        if resolver.may_compile and error_stamp() not in (before, None):
            refused, message = json.loads(read_bytes(error_file))
            raise Uncacheable(message) if refused else BuildError(message)
        try:
            yield
        except (BuildError, ImportError, Uncacheable) as error:
            with suppress(OSError):
                replace_file(error_file, json.dumps([isinstance(error, Uncacheable), str(error)]).encode())
            raise


def claim(resolver: Resolver, request: Request) -> AbstractContextManager[None]:
    """Its turn among nodes. The last store is the likeliest to be shared."""
    stores = resolver.sources.writable()
    seconds = resolver.settings.build_timeout // 2  # which leaves time to build, before the node's other ranks give up

    def announce(holder: str) -> None:
        say(f"waiting up to {seconds} s for {holder}, which is building {request.name}")

    if not stores:
        return nullcontext()
    folder, target = folder_of(request.kind, request.name, request.key), _own_target(resolver, request).label()
    return leases.lease(stores[-1], folder, target, seconds, announce)


@contextmanager
def build(resolver: Resolver, request: Request) -> Iterator[Search]:
    """Build for this node, and yield a search that finds the result. It is published once the job has loaded it."""
    sources = resolver.sources
    with scratch_folder(resolver.node_folder) as temporary:
        own, unguarded = FolderStore(temporary), resolver.settings._replace(trusted_keys=None)
        targets = [_own_target(resolver, request)]
        _begin(resolver, request, targets)
        report = _warm(resolver, unguarded, request, targets, [own], force=True)
        _end(resolver, report)  # a recording checks later that the build has reached a store
        _require_built(report)
        yield Search(request, resolver.node, [own], None, resolver.warn)
        for made, size, _ in builds_in(own):
            if not sources.share(made, own.read(made.path, size), sources.writable()):
                resolver.warn(f"no store can be written to, so {request.name} is kept for this node alone")


def unloadable(search: Search) -> NoReturn:
    """As without opcache: say, a symbol that the source declares and never defines."""
    reasons = dict.fromkeys(verdict.reason for verdict in search.rejected)
    raise ImportError(f"{search.request.name} was built, but cannot be loaded: {'; '.join(reasons)}")


def record(resolver: Resolver, request: Request) -> bool:
    """Make sure that the stores have the request, as `opcache warm -- COMMAND` asked. True if that took compiling."""
    recording, targets = resolver.recording_folder(), _recorded_targets(resolver, request)
    if recording is None or recording.has(request.key, targets):
        return False
    force = recording.options()[2]
    warm = partial(_warm, resolver, resolver.settings, request, targets, resolver.sources.stores, force)
    # A job that `warm` has sent to other nodes may run on many, and one build is enough for all.
    contested = recording.on_another_node and not force and warm(dry_run=True).lacking()
    with claim(resolver, request) if contested else nullcontext():
        report = warm()
    _end(resolver, report)
    _require_built(report)
    return report.status == "built"


def _recorded_targets(resolver: Resolver, request: Request) -> list[Target]:
    """Return the targets that the recording names, with this node's hardware for what it leaves open."""
    recording, own = resolver.recording_folder(), _own_target(resolver, request)
    cpus, gpus, _ = recording.options() if recording else ([], [], False)
    if request.kind == TRITON_MODULE:
        cpus, own = [], Target()
    gpus = [gpu for gpu in gpus if gpu and request.uses_gpu] or [own.gpu]
    return [Target(cpu, gpu) for gpu in gpus for cpu in cpus or [own.cpu]]


def _begin(resolver: Resolver, request: Request, targets: list[Target]) -> None:
    if recording := resolver.recording_folder():
        from opcache.recipes.entries import entry_of

        recording.begin(request, targets, entry_of(request, resolver.node_folder))


def _end(resolver: Resolver, report: Report) -> None:
    if recording := resolver.recording_folder():
        from opcache.recipes.entries import entry_of

        recording.add(report, entry_of(report.goal.request, resolver.node_folder))


def _own_target(resolver: Resolver, request: Request) -> Target:
    target = resolver.node.target(request.uses_gpu)
    if request.uses_gpu and not target.gpu:
        from opcache.environment.targets import listed_gpus
        from opcache.environment.torch import installed_torch

        return target._replace(gpu=next(iter(listed_gpus(installed_torch(resolver.node_folder))), None))
    return target


def _warm(
    resolver: Resolver,
    settings: Settings,
    request: Request,
    targets: list[Target],
    stores: Sequence[Store],
    force: bool,
    dry_run: bool = False,
) -> Report:
    from opcache.builder.lines import Lines
    from opcache.builder.warm import Builder
    from opcache.model.goal import LOADED, BuildGoal

    builder = Builder(settings, stores, resolver.node_folder, Lines(say))
    try:
        return builder.warm([BuildGoal(request, targets, LOADED)], dry_run, force)[0]
    except ModuleNotFoundError as error:
        raise OpcacheError(
            f"to build {request.name}, opcache must be installed in the job's environment: {error}"
        ) from None


def _require_built(report: Report) -> None:
    if report.status == "failed":
        refusal = next((result.error for result in report.results if result.uncacheable), None)
        raise Uncacheable(refusal) if refusal else BuildError(report.failure())
