"""From what a user has selected to its goals, and to warming those here or on Slurm."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opcache.adapters.protocol import Scope
from opcache.builder import pool
from opcache.builder.lines import Lines
from opcache.builder.report import Report
from opcache.builder.slurm.spread import on_slurm
from opcache.builder.warm import Builder
from opcache.environment.targets import Cluster
from opcache.host.capacity import compiler_slots
from opcache.model.goal import BuildGoal
from opcache.recipes.selection import Selectors, select
from opcache.settings import Settings
from opcache.store import open_stores

_SECONDS_TO_IMPORT = 600


def scope_in(node_folder: str | None, say: Callable[[str], None]) -> Scope:
    """Return a scope with no targets yet. Its pool runs the processes that some kinds need to find their keys."""
    return Scope([], [], node_folder, say, lambda tasks: pool.run(tasks, compiler_slots(), _SECONDS_TO_IMPORT))


def goals_of(
    selectors: Selectors,
    node_folder: str | None,
    this_node: bool,
    say: Callable[[str], None],
    on: Cluster | None = None,
) -> list[BuildGoal]:
    return select(selectors, scope_in(node_folder, say), this_node, on)


def warm_selected(
    selectors: Selectors,
    settings: Settings,
    node_folder: str | None,
    lines: Lines,
    sbatch_options: Sequence[str] | None,
    dry_run: bool,
    force: bool,
) -> list[Report]:
    """Warm on this machine, or on Slurm if there is a list of options for it, even an empty one."""
    stores = open_stores(settings, lines.say)
    if sbatch_options is None:
        goals = goals_of(selectors, node_folder, False, lines.say)
        return Builder(settings, stores, node_folder, lines).warm(goals, dry_run, force)
    with on_slurm(sbatch_options, settings, lines.say) as slurm:
        # The sources that a recipe generates must lie where the tasks can read them.
        goals = goals_of(selectors, slurm.folder, False, lines.say, slurm.partition)
        goals = [slurm.partition.narrowed(goal) for goal in goals]
        return Builder(settings, stores, node_folder, lines, slurm.build).warm(goals, dry_run, force)
