"""Bundle the small builds that one `warm` dealt with, as a job will ask for them together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opcache.model.build import Build, folder_of
from opcache.model.errors import StoreError
from opcache.store import Store, bundles


def bundle(requests: Iterable[Mapping[str, Any]], stores: Sequence[Store], warn: Callable[[str], None]) -> None:
    """Add a bundle for each GPU to each store. `requests` are as in `warm`'s JSON."""
    groups = by_gpu(
        (Build(folder_of(request["kind"], request["name"], request["key"]), "any", target["build"]), target["gpu"])
        for request in requests
        if bundles.takes(request["kind"])
        for target in request["targets"]
        if target["build"]
    )
    for store in stores:
        try:
            for builds in groups:
                if len(builds) >= bundles.FEWEST_BUILDS and store.unwritable() is None:
                    bundles.publish(store, builds, store.workers)
        except StoreError as error:
            warn(f"jobs will fetch their kernels one by one: {error}")


def by_gpu(builds: Iterable[tuple[Build, str | None]]) -> list[list[Build]]:
    """Return each GPU's builds, together with those that every GPU needs."""
    pairs = list(builds)
    gpus = dict.fromkeys(gpu for _, gpu in pairs if gpu)
    return [[build for build, own in pairs if own in (gpu, None)] for gpu in gpus or [""]]
