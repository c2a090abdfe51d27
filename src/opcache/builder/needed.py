"""Find the builds in a store that some goals could use."""

from __future__ import annotations

from collections.abc import Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from opcache.builder.report import label_of
from opcache.environment.torch import torch_if_any
from opcache.host.node import NamedNode
from opcache.host.parallel import in_parallel
from opcache.model.build import Build, folder_of
from opcache.model.errors import Gone, Refused
from opcache.model.goal import BuildGoal
from opcache.model.request import Request
from opcache.model.target import Target, split_gpus
from opcache.model.verdict import judge_name, judge_target
from opcache.store import Store, bundles
from opcache.store.archive import peek
from opcache.store.bundles.groups import by_gpu
from opcache.store.layout import Stored, builds_in


class Needed(NamedTuple):
    builds: list[Stored]
    bundles: list[list[Build]]
    choices: list[tuple[str, list[Build]]]  # what is asked for, and the builds of which one will do

    def lacking(self, arrived: Set[Build]) -> list[str]:
        return [label for label, builds in self.choices if arrived.isdisjoint(builds)]


def needed(goals: Sequence[BuildGoal], store: Store, node_folder: str | None, each_cpu: bool) -> Needed:
    """Return every build that fits, as a node's libraries decide among them. Unless `each_cpu`, one level will do."""

    def under_key(goal: BuildGoal) -> list[Stored]:
        # Of a kernel that a recipe cannot rebuild, only the name is known.
        key = [] if goal.skipped else [goal.request.key]
        return list(builds_in(store, folder_of(goal.request.kind, goal.request.name, *key)))

    here, builds, small, choices = torch_if_any(node_folder).node(), {}, [], []
    goals = [goal for goal in goals if not goal.prebuilt]
    for goal, there in zip(goals, in_parallel(under_key, goals, store.workers)):
        served: dict[Target, list[Build]] = {}
        for target in goal.targets:
            fitting = [one for one in there if _fits(store, one.build, goal.request, NamedNode(target, here), target)]
            builds.update(dict.fromkeys(fitting))
            small += [(one.build, target.gpu) for one in fitting if bundles.takes(goal.request.kind)]
            asked = target if each_cpu else target._replace(cpu=None)
            served.setdefault(asked, []).extend(one.build for one in fitting)
        choices += [(label_of(goal.request, target), some) for target, some in served.items() if not goal.optional]
    return Needed(list(builds), by_gpu(small), choices)


def _fits(store: Store, build: Build, request: Request, node: NamedNode, target: Target) -> bool:
    if not judge_name(build, node, bool(request.gpu_list)).accepted:
        return False
    same_gpu = set(split_gpus(target.gpu)) <= set(split_gpus(Target.of_label(build.target).gpu or target.gpu))
    if same_gpu and not request.gpu_list and "+" not in (target.cpu or ""):
        return True
    with suppress(Refused, Gone):  # only its manifest tells whether a later GPU, or a CPU with more, may use it
        return judge_target(build, peek(store, build), node, request.gpu_list).accepted
    return False
