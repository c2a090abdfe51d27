"""`opcache check`: judge the stores' builds for a node, as the loader would, but load nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opcache.adapters import adapter_named, kind_named
from opcache.adapters.registry import KINDS
from opcache.builder.report import FAILED, HIT, MISS, PREBUILT, SKIPPED, Report, Result
from opcache.environment.torch import torch_if_any
from opcache.host.node import NamedNode
from opcache.loader import miss
from opcache.model.goal import BuildGoal
from opcache.model.target import Target
from opcache.settings import Settings
from opcache.store import Store
from opcache.store.search import Search


def check(
    goals: Sequence[BuildGoal],
    settings: Settings,
    stores: Sequence[Store],
    node_folder: str | None,
    warn: Callable[[str], None],
    recipe_flags: Callable[[BuildGoal, Callable[[], Target]], list[str]] = lambda *_: [],
) -> list[Report]:
    """Return a report for each goal. `recipe_flags` gives the arguments with which `warm` fills a recipe's miss."""
    here = torch_if_any(node_folder).node()

    def result(goal: BuildGoal, target: Target) -> Result:
        if goal.prebuilt:
            return Result(target, PREBUILT)
        if goal.skipped:
            error = f"{goal.request.name}: {goal.skipped}" if goal.failed else goal.skipped
            return Result(target, MISS if goal.failed else SKIPPED, error=error)
        node = NamedNode(target, here) if goal.named_targets or (target.gpu and not here.gpus()) else here
        if node_folder is None and kind_named(goal.request.kind).needs_folder:
            title = adapter_named(KINDS[goal.request.kind]).title
            return Result(target, MISS, error=f"{title} needs a folder to write in: set OPCACHE_NODE_DIR to one")
        search = Search(goal.request, node, stores, settings.trusted_keys, warn)
        for found in search.accepted():
            return Result(target, HIT, found.verdict.build)
        verdicts = search.explanation()
        which = "this node" if node is here or not any(target) else f"a node with {target.label()}"

        def own_target() -> Target:
            return here.target(with_gpu=True)._replace(cpu=miss.cpu_of(goal.request, here, verdicts))

        selectors = recipe_flags(goal, own_target)
        message = miss.message(search, verdicts, node, settings, "no build of {} fits " + which, selectors)
        return Result(target, FAILED if search.failures else MISS, error=message, verdicts=verdicts)

    return [Report(goal, [result(goal, target) for target in goal.targets]) for goal in goals]
