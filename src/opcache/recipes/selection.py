"""What the selectors of `warm` and `check` ask for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from opcache.adapters import request_half
from opcache.adapters.deepspeed import selection
from opcache.adapters.deepspeed.configs import Config, read_config
from opcache.adapters.deepspeed.request import deepspeed_folder
from opcache.adapters.deepspeed.selection import NAMED, OF_A_JOB, PERHAPS, Asked
from opcache.adapters.triton.installed import triton_folder
from opcache.environment import targets
from opcache.environment.torch import installed_torch, torch_if_any
from opcache.model.errors import UsageError
from opcache.model.goal import BuildGoal
from opcache.model.request import TRITON_MODULE
from opcache.model.target import Target, is_amd
from opcache.model.text import count
from opcache.recipes import entries, library
from opcache.recipes.recipe import Recipe

TRITON, ALL = "triton", "all"
_CPU_COLLECTIVES = Asked("deepspeed_shm_comm", "every job on the CPU accelerator loads it", PERHAPS)
# DeepSpeed starts Triton's driver while it is imported on a GPU node, whatever its config says.
_TRITON_IF_INSTALLED = Asked(TRITON, "Triton is installed", PERHAPS)


@dataclass(frozen=True)
class Selectors:
    ops: Sequence[str] = ()
    configs: Sequence[str] = ()
    gpus: Sequence[str] = ()
    cpus: Sequence[str] = ()
    recipes: Sequence[str | Recipe] = ()

    @property
    def name_something(self) -> bool:
        return bool(self.ops or self.configs or self.recipes)


def select(
    selectors: Selectors,
    node_folder: str | None,
    this_node: bool,
    say: Callable[[str], None],
    cluster: targets.Cluster | None = None,
) -> list[BuildGoal]:
    """A target that neither a flag nor a recipe names is the cluster's, or this node's, or else a likely one."""
    configs = list(map(read_config, selectors.configs))
    given = selectors.recipes if selectors.name_something else [library.DEFAULT]
    recipes = [each for one in given for each in (library.with_included(one) if isinstance(one, str) else [one])]
    for config in configs:
        if not config.ops:
            say(f"{config.label} " + ("does not use DeepSpeed" if config.ops is None else "asks for no op of its own"))

    # On a GPU node the question is whether that node would hit, whatever a recipe was written for.
    overruled = this_node and any(r.gpu or r.cpu for r in recipes) and torch_if_any(node_folder).node().gpus()
    flags = (tuple(selectors.gpus), tuple(selectors.cpus))
    groups: dict[tuple[Sequence[str], Sequence[str]], list[Recipe]] = {flags: []}
    for recipe in recipes:
        own = flags if overruled else (flags[0] or tuple(recipe.gpu), flags[1] or tuple(recipe.cpu))
        groups.setdefault(own, []).append(recipe)

    goals: dict[object, BuildGoal] = {}
    for named, some in groups.items():
        asked = [*(_of_flags(selectors.ops, configs) if named == flags else ()), *_of_recipes(some)]
        if asked or some:
            source = "--gpu" if flags[0] or not some else f"the gpu of {some[0].label}"
            for goal in _goals(asked, some, targets.Choice(*named, this_node, cluster, source), node_folder, say):
                first = goals.setdefault(variant := goal.request.variant, goal)
                goals[variant] = replace(first, targets=list(dict.fromkeys([*first.targets, *goal.targets])))
    return list(goals.values())


def _of_flags(ops: Sequence[str], configs: Sequence[Config]) -> Iterator[Asked]:
    yield from (Asked(op, "named", NAMED) for op in ops)
    for config in configs:
        yield from (Asked(op, f"{config.label}: {why}", PERHAPS, certain=True) for op, why in config.ops or ())
        yield from [] if config.ops is None else [_CPU_COLLECTIVES._replace(certain=True)]
    yield from [_TRITON_IF_INSTALLED] if configs else []


def _of_recipes(recipes: Sequence[Recipe]) -> Iterator[Asked]:
    for recipe in recipes:
        yield from (Asked(op, recipe.label, OF_A_JOB) for op in recipe.ops)
        yield from (Asked(op, recipe.label, PERHAPS) for op in recipe.if_present)


def _goals(
    asked: Sequence[Asked],
    recipes: Sequence[Recipe],
    choice: targets.Choice,
    node_folder: str | None,
    say: Callable[[str], None],
) -> list[BuildGoal]:
    ops = [one for one in asked if one.op not in (TRITON, ALL)]
    every, has_triton = any(one.op == ALL for one in asked), _is_installed(triton_folder)
    tritons = sorted((one for one in asked if one.op == TRITON), key=lambda one: one.strictness == PERHAPS)
    tritons += [_TRITON_IF_INSTALLED] if every else []
    needs_triton = bool(tritons) and tritons[0].strictness != PERHAPS
    extensions = [entry for recipe in recipes for entry in recipe.tables["extension"]]
    # With neither library, and nothing else to do, it is DeepSpeed that is said to be missing.
    nothing_else = not (has_triton or needs_triton or extensions)
    with_deepspeed = any(one.certain or one.strictness != PERHAPS for one in ops)
    with_deepspeed |= bool(ops or every) and (_is_installed(deepspeed_folder) or nothing_else)

    torch = installed_torch(node_folder) if with_deepspeed or extensions else torch_if_any(node_folder)
    if with_deepspeed:
        deepspeed_folder()
    through_torch = with_deepspeed or any(entry["with_cuda"] for entry in extensions)
    with_gpus = through_torch or choice.gpus or any(recipe.tables["kernel"] for recipe in recipes)
    gpus = choice.gpus_for(torch, through_torch) if with_gpus else []
    cpus, real_gpus = choice.cpu_levels(), [gpu for gpu in gpus if gpu]

    goals = selection.goals_of(ops, every, cpus, gpus, node_folder, say) if with_deepspeed else []
    if needs_triton or (tritons and has_triton and (real_gpus or not gpus)):
        goals += _driver_modules({is_amd(gpu) for gpu in real_gpus} or {bool(torch.hip)}, tritons[0].why, node_folder)
    kernels = sum(not entry["skipped"] for recipe in recipes for entry in recipe.tables["kernel"])
    if kernels:
        say(f"importing the modules of {count(kernels, 'kernel')}")
    goals += [goal for recipe in recipes for goal in entries.goals_of(recipe, cpus, real_gpus, node_folder)]
    return [replace(goal, named_targets=bool(choice.gpus or choice.cpus)) for goal in goals]


def _driver_modules(vendors: set[bool], why: str, node_folder: str | None) -> Iterator[BuildGoal]:
    from opcache.adapters.triton.catalogue import driver_modules

    triton_folder()
    for amd in sorted(vendors):
        for spec in driver_modules(amd, node_folder):
            yield BuildGoal(request_half(TRITON_MODULE).request_for(spec, node_folder), [Target()], why)


def _is_installed(folder_of_library: Callable[[], str]) -> bool:
    try:
        return bool(folder_of_library())
    except UsageError:
        return False
