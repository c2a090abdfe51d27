"""Find what the stores lack, build it, and publish it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opcache.builder import plan
from opcache.builder.lines import Lines
from opcache.builder.report import BUILT, FAILED, Progress, Report
from opcache.environment.torch import torch_if_any
from opcache.host.capacity import compiler_slots
from opcache.host.folder import scratch_folder
from opcache.model.errors import BuildError, OpcacheError, Uncacheable, UsageError
from opcache.model.goal import BuildGoal
from opcache.recipes.selection import Selectors, select
from opcache.settings import Settings
from opcache.store import Store, open_stores
from opcache.store.bundles import groups
from opcache.store.signing import trusting_own_key, unfit_to_publish

if TYPE_CHECKING:
    from opcache.builder.slurm.spread import Slurm


def warm_selected(
    selectors: Selectors,
    settings: Settings,
    node_folder: str | None,
    lines: Lines,
    sbatch_options: Sequence[str] | None,
    dry_run: bool,
    force: bool,
) -> list[Report]:
    """Here, or on Slurm if there are options for it, even none."""
    with ExitStack() as stack:
        slurm = cluster = None
        if sbatch_options is not None:
            from opcache.builder.slurm.spread import on_slurm

            slurm = stack.enter_context(on_slurm(sbatch_options, settings, lines.say))
            cluster = slurm.partition
        # The sources that a recipe generates must lie where the tasks can read them.
        goals = select(selectors, slurm.folder if slurm else node_folder, False, lines.say, cluster)
        goals = list(map(cluster.narrowed, goals)) if cluster else goals
        return Builder(settings, open_stores(settings, lines.say), node_folder, lines, slurm).warm(
            goals, dry_run, force
        )


@dataclass(frozen=True)
class Builder:
    settings: Settings
    stores: Sequence[Store]
    node_folder: str | None
    progress: Progress = field(default_factory=Progress)
    slurm: Slurm | None = None

    def warm(
        self, goals: Sequence[BuildGoal], dry_run: bool = False, force: bool = False, bundle: bool = True
    ) -> list[Report]:
        """One build's failure is in its report and stops no other. Only trouble with the stores is raised."""
        here = torch_if_any(self.node_folder).node()
        trusted = trusting_own_key(self.settings).trusted_keys
        reports = [plan.survey(goal, self.stores, trusted, here, self.progress, force, not dry_run) for goal in goals]
        if not dry_run and any(report.lacking() for report in reports):
            if reason := unfit_to_publish(self.settings):
                raise UsageError(f"jobs would reject what is built: {reason}")
            stores = plan.writable(self.stores, self.progress)[0]
            self.slurm.build(reports, stores, self.progress) if self.slurm else self._build(reports, stores)
        if bundle and not dry_run:
            groups.bundle([report.to_json() for report in reports], self.stores, self.progress.warn)
        return reports

    def _build(self, reports: Sequence[Report], stores: Sequence[Store]) -> None:
        # Imported here so that a `warm` with nothing to do is quick.
        from opcache.builder import failure, pool, prepare, products, publish

        if self.node_folder is None:
            raise BuildError(
                "there is no folder to build in: set OPCACHE_NODE_DIR to a writable one that is not noexec"
            )
        torch, slots = torch_if_any(self.node_folder), self.settings.jobs or compiler_slots()
        native = [report for report in reports if report.goal.request.kind not in products.KINDS]
        with scratch_folder(self.node_folder) as scratch:
            jobs = prepare.compilations_for(native, torch, self.settings, self.node_folder, scratch, self.progress)
            with closing(pool.run(jobs, slots, self.settings.build_timeout, self.progress)) as finished:
                for job in finished:
                    try:
                        if job.failed_output is not None:
                            raise BuildError(failure.summary(job.failed_output, torch))
                        build = publish.publish(job, stores, self.settings.sign_key, torch, self.progress)
                        for result in job.results:
                            result.status, result.build, result.seconds = BUILT, build, job.seconds
                    except OpcacheError as error:
                        log = failure.keep_log(job.label, job.transcript(), self.node_folder)
                        for result in job.results:
                            result.status, result.error, result.log = FAILED, str(error), log
                            result.uncacheable = isinstance(error, Uncacheable)
                    self.progress.finished(job.label, job.results[0])
        products.build(reports, stores, slots, self.settings, self.node_folder, self.progress)
