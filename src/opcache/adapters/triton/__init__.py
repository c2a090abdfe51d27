"""Triton: its C modules (driver modules and launchers), its kernels, and its autotuning results."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from opcache.environment.packages import folders_of
from opcache.host.memo import identity

if TYPE_CHECKING:
    from opcache.adapters.protocol import Adapter, Cache, Kind, Selector


class _Triton:
    title = "Triton"
    is_imported_by_doctor = False

    def version(self) -> str | None:
        from opcache.adapters.triton.installed import installed_folder, triton_version

        return installed_folder() and triton_version()

    def cache_folders(self, is_recording: bool) -> Mapping[str, str]:
        # A graph that Inductor has cached asks for no kernels, and a recording must see them all. This is for a torch
        # that is too old for Inductor's own adapter.
        graphs = {"TORCHINDUCTOR_CACHE_DIR": "inductor"} if is_recording and folders_of("triton") else {}
        return {"TRITON_CACHE_DIR": "triton", **graphs}

    def cache_stamp(self) -> str:
        libraries = (f"{folder}/_C/libtriton.so" for folder in folders_of("triton"))
        return " ".join(identity(os.stat(library)) for library in libraries if os.path.exists(library))

    def patch(self, module: ModuleType, execute: Callable[[], None], cache: Cache) -> None:
        from opcache.adapters.triton.hooks import patch

        patch(module, execute, cache)

    def kinds(self) -> Sequence[Kind]:
        from opcache.adapters.triton.kinds import Kernel, Module, Timings

        return [Module(), Kernel(), Timings()]

    def selector(self) -> Selector:
        from opcache.adapters.triton import selection

        return selection


ADAPTER: Adapter = _Triton()
