"""What `warm triton` selects: the driver module, and the wide launcher if this Triton has a use for one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opcache.adapters.protocol import ALL, GpuNeed, Name, Scope, Strictness
from opcache.adapters.triton.catalogue import driver_modules
from opcache.adapters.triton.installed import triton_folder
from opcache.adapters.triton.request import NAME, for_module
from opcache.adapters.triton.tables import Kernels
from opcache.environment.torch import torch_if_any
from opcache.model.goal import OPS, BuildGoal, Entry
from opcache.model.target import Target, is_amd

names: Sequence[str] = [NAME]
_IF_INSTALLED = Name(NAME, "Triton is installed", Strictness.PERHAPS)


def names_in(config: str, say: Callable[[str], None]) -> list[Name]:
    """Any config needs it, since DeepSpeed starts Triton's driver while it is imported on a GPU node."""
    return [_IF_INSTALLED]


def gpu_need(node_folder: str | None) -> GpuNeed:
    return GpuNeed.NONE


def goals(names: Sequence[Name], scope: Scope) -> Iterator[BuildGoal]:
    named = sorted((name for name in names if name.text != ALL), key=lambda name: not name.needs_library)
    first = next(iter(named), _IF_INSTALLED)
    if first.needs_library or scope.real_gpus or not scope.gpus:
        triton_folder()
        for amd in sorted(set(map(is_amd, scope.real_gpus)) or {bool(torch_if_any(scope.node_folder).hip)}):
            for spec in driver_modules(amd, scope.node_folder):
                yield BuildGoal(for_module(spec), [Target()], first.why)


def follow_ups(
    requests: Sequence[Mapping[str, Any]], entries: Sequence[Entry], scope: Scope
) -> Iterator[tuple[Sequence[str], Sequence[Entry]]]:
    """Yield the wide launcher, for signatures that this run did not meet, and its kernels for the other GPUs named."""
    if (OPS, NAME) in entries:
        kernels = [entry for entry in entries if entry[0] == Kernels.name]
        own = [kernel["gpu"] for _, kernel in kernels]
        yield scope.real_gpus or own, [(OPS, NAME)]
        if others := [gpu for gpu in scope.real_gpus if gpu not in own]:
            yield others, kernels
