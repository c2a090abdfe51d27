"""Hold the stores' builds against a node, as the loader would, and load nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opcache.adapters.torch.installed import torch_if_any
from opcache.builder.report import FAILED, HIT, MISS, PREBUILT, SKIPPED, Report, Result
from opcache.host.node import NamedNode
from opcache.loader import miss
from opcache.model.target import Target
from opcache.recipes.want import Want
from opcache.settings import Settings
from opcache.store import Store
from opcache.store.search import Search


def check(
    wants: Sequence[Want],
    settings: Settings,
    stores: Sequence[Store],
    node_folder: str | None,
    warn: Callable[[str], None],
    recipe_flags: Callable[[Want, Callable[[], Target]], list[str]] = lambda *_: [],
) -> list[Report]:
    """`recipe_flags` gives the selectors with which `warm` fills a miss of a recipe's. It may ask for this node."""
    here = torch_if_any(node_folder).node()

    def result(want: Want, target: Target) -> Result:
        if want.prebuilt:
            return Result(target, PREBUILT)
        if want.skipped:
            return Result(
                target, MISS if want.failed else SKIPPED, error=f"{want.request.name}: " * want.failed + want.skipped
            )
        node = NamedNode(target, here) if want.named_targets or (target.gpu and not here.gpus()) else here
        if node_folder is None and want.request.kind.startswith("triton"):
            return Result(target, MISS, error="Triton needs a folder to write in: set OPCACHE_NODE_DIR to one")
        search = Search(want.request, node, stores, settings.trusted_keys, warn)
        for found in search.accepted():
            return Result(target, HIT, found.verdict.build)
        verdicts = search.explanation()
        headline = "no build of {} fits " + (
            "this node" if node is here or not any(target) else f"a node with {target.label()}"
        )

        def own_target() -> Target:
            return here.target(with_gpu=True)._replace(cpu=miss.cpu_of(want.request, here, verdicts))

        selectors = recipe_flags(want, own_target)
        message = miss.message(search, verdicts, node, settings, node_folder, headline, selectors)
        return Result(target, FAILED if search.failures else MISS, error=message, verdicts=verdicts)

    return [Report(want, [result(want, target) for target in want.targets]) for want in wants]
