"""Hook Triton once it has been imported."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import lru_cache, wraps
from types import ModuleType
from typing import TYPE_CHECKING

from opcache.adapters.triton import autotuning, folder, kernels, modules
from opcache.adapters.triton.compat import lookup, rebind
from opcache.adapters.triton.installed import installation_fact
from opcache.host.memo import identity

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache


def patch(module: ModuleType, execute: Callable[[], None], cache: Cache) -> None:
    execute()
    if module.__name__ != "triton":  # 2.1 hashes itself before its import has ended
        remember_own_hash("version_key", cache.node_folder)
        return
    if not hasattr(module, "JITFunction"):  # another package of that name, or a folder that hides it
        return
    remember_own_hash("triton_key", cache.node_folder)
    if not modules.patch(cache):
        cache.warn("this Triton's way to build its C modules is not recognised, so it needs a C compiler as always")
    if not kernels.patch(cache):
        cache.warn("this Triton's kernel cache is not recognised, so its kernels are not kept in a store")
    autotuning.patch(cache)
    folder.patch(cache.remake_folders)


def remember_own_hash(name: str, node_folder: str | None) -> None:
    """Keep Triton's hash of itself in the node folder. Otherwise every process hashes a library of 400 MB."""
    original = lookup(name, "triton.runtime.cache", "triton.compiler.compiler", "triton.runtime.jit")
    if original is None:
        return

    @lru_cache
    @wraps(original)
    def remembered() -> str:
        ptxas = os.environ.get("TRITON_PTXAS_PATH", "").partition(" ")[0]  # whose version is in 2.1's hash
        stamp = identity(os.stat(ptxas)) if os.path.exists(ptxas) else ""
        return str(installation_fact(node_folder, f"{name} 1 {stamp}", original))

    rebind(name, original, remembered)
