"""The DeepSpeed ops that names and configs ask for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opcache.adapters.deepspeed.catalogue import ops_of
from opcache.adapters.deepspeed.request import request_for, spec_of
from opcache.model.errors import UsageError
from opcache.model.goal import BuildGoal
from opcache.model.target import Target
from opcache.model.text import suggestion
from opcache.recipes.library import shipped

# Where an op must exist: on one of the targets' accelerators, on any accelerator, or nowhere.
NAMED, OF_A_JOB, PERHAPS = range(3)
# Only a job on GPUs loads these, so the CPU accelerator's lack of them is not worth a warning.
_UNUSED_ON_THE_CPU = ("custom_collective",)


class Asked(NamedTuple):
    op: str
    why: str
    strictness: int
    certain: bool = False  # that the job uses DeepSpeed, even if this release lacks the op


def goals_of(
    asked: Sequence[Asked],
    every: bool,
    cpus: Sequence[str],
    gpus: Sequence[str | None],
    node_folder: str | None,
    say: Callable[[str], None],
) -> list[BuildGoal]:
    by_accelerator: dict[str, Sequence[str | None]] = {
        "cpu": [gpu for gpu in gpus if gpu is None],
        "cuda": [gpu for gpu in gpus if gpu],
    }
    accelerators = [accelerator for accelerator, some in by_accelerator.items() if some]
    for name, why, strictness, certain in asked:
        expected = certain or strictness == OF_A_JOB
        if strictness == NAMED:
            _require_known(name, accelerators)
        elif strictness == OF_A_JOB and not _exists(name, accelerators):
            try:
                _require_known(name, accelerators)
            except UsageError as error:
                raise UsageError(f"{why}: {error}") from None
        elif expected and accelerators == ["cpu"] and name not in (*ops_of("cpu"), *_UNUSED_ON_THE_CPU):
            say(f"warning: {name} is left out, since DeepSpeed's CPU accelerator has none ({why})")

    goals: dict[tuple[str, str], BuildGoal] = {}
    for accelerator in accelerators:
        ops = ops_of(accelerator)
        hardware = [Target(cpu, gpu) for gpu in by_accelerator[accelerator] for cpu in cpus]
        names = [(one.op, one.why, False) for one in asked] + [(name, "all", True) for name in ops if every]
        for name, why, optional in names:
            needed = [(other, f"{name} loads it") for other in ops[name].loads_first] if name in ops else []
            for op, reason in (*needed, (name, why)):
                if op in ops and (accelerator, op) not in goals:
                    request = request_for(spec_of(op, accelerator), node_folder)
                    goals[accelerator, op] = BuildGoal(request, hardware, reason, optional, ops[op].prebuilt)
    return list(goals.values())


def _exists(name: str, likeliest: Sequence[str]) -> bool:
    return any(name in ops_of(accelerator) for accelerator in (*likeliest, "cpu", "cuda"))


def _require_known(name: str, accelerators: list[str]) -> None:
    known = sorted({op for accelerator in accelerators for op in ops_of(accelerator)})
    if name in known:
        return
    if "cuda" not in accelerators and name in ops_of("cuda"):
        raise UsageError(f"{name} exists only for GPUs: it needs a GPU build of torch, and --gpu.")
    if "cpu" not in accelerators and name in ops_of("cpu"):
        raise UsageError(f"{name} exists only for DeepSpeed's CPU accelerator, which `--gpu none` names.")
    for endings, noun in (((".json", ".hjson", ".yaml", ".yml"), "config"), ((".toml",), "recipe")):
        if name.endswith(endings):
            raise UsageError(f"{name} is no op's name. For a {noun}, write `--{noun} {name}`.")
    if name.replace("_", "-") in shipped():
        raise UsageError(f"{name} is no op's name. For the recipe, write `--recipe {name}`.")
    raise UsageError(f"this DeepSpeed has no op named {name!r}.{suggestion(name, [*known, 'triton'])}")
