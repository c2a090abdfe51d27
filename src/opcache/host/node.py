"""Describe this node, or one with a named target's hardware, for a verdict."""

from __future__ import annotations

import os
from collections.abc import Sequence

from opcache.host import cpu
from opcache.host.libraries import Libraries
from opcache.model.target import Target, capability, join_gpus, level_of, split_gpus
from opcache.model.verdict import DRIVER_LIBRARIES

_OLDEST_FOR_CUDA_13 = (7, 5)


class ThisNode:
    def __init__(self, libraries: Libraries, amd: bool, cuda_major: int = 0) -> None:
        self.libraries = libraries
        self._amd = amd
        self._gpus: tuple[str, ...] | None = None
        self._cuda_major = cuda_major
        self._asked_under: object = None

    def cpu_levels(self) -> Sequence[str]:
        return cpu.levels()

    def has_cpu_feature(self, name: str) -> bool | None:
        from opcache.host import features

        return features.here(name)

    def gpus(self) -> Sequence[str] | None:
        from opcache.host import gpu

        # Ask again once CUDA is up: torch then knows for certain what NVML or the kernel could only narrow down.
        state = (gpu.cuda_is_up(), os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
        if self._gpus is None or state != self._asked_under:
            self._asked_under, self._gpus = state, gpu.visible(self._amd)
        if self._gpus and self._cuda_major >= 13:  # CUDA 13 can neither build for an older GPU nor run on one
            return [one for one in self._gpus if capability(one) >= _OLDEST_FOR_CUDA_13] or self._gpus
        return self._gpus

    def missing_versions(self, library: str, versions: Sequence[str], runpath: Sequence[str]) -> Sequence[str] | None:
        return self.libraries.missing_versions(library, versions, runpath)

    def target(self, with_gpu: bool) -> Target:
        return Target(cpu.levels()[-1], join_gpus(self.gpus() or ()) if with_gpu else None)


class NamedNode:
    """A node with the hardware of a target, and the libraries of this machine."""

    def __init__(self, target: Target, here: ThisNode) -> None:
        self._target = target
        self._here = here

    def cpu_levels(self) -> Sequence[str]:
        return cpu.levels_up_to(level_of(self._target.cpu)) if self._target.cpu else cpu.levels()

    def has_cpu_feature(self, name: str) -> bool | None:
        from opcache.host import features

        return features.of(self._target.cpu, name) if self._target.cpu else features.here(name)

    def gpus(self) -> Sequence[str] | None:
        return split_gpus(self._target.gpu)

    def missing_versions(self, library: str, versions: Sequence[str], runpath: Sequence[str]) -> Sequence[str] | None:
        if library in DRIVER_LIBRARIES:  # a node with a GPU has them, even if this machine does not
            return []
        return self._here.missing_versions(library, versions, runpath)
