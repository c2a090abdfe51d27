"""Answer `_build`, through which every release compiles its C modules."""

from __future__ import annotations

import inspect
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import lru_cache, wraps
from importlib.machinery import EXTENSION_SUFFIXES
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from opcache.adapters.triton.compat import Namespace, backend_namespaces, build_function, lookup, rebind
from opcache.adapters.triton.request import LAUNCHER, MODULE, for_module, spec_of
from opcache.model.errors import Uncacheable
from opcache.model.request import Request

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache

_thread = threading.local()  # `has_fallback` is set while the wide launcher could stand in for the module asked for


class _Absent(Exception):
    """No store has this exact launcher."""


def patch(cache: Cache) -> bool:
    original = build_function()
    signature = inspect.signature(original) if original else None
    if signature is None or not signature.parameters.keys() >= {"name", "src", "srcdir"}:
        return False

    @wraps(original)
    def build(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if getattr(getattr(sys.modules.get("triton.knobs"), "build", None), "impl", None):
            return original(*args, **kwargs)  # the job has its own way to build
        try:
            request = for_module(spec_of(arguments))
        except Uncacheable as error:
            cache.decline(MODULE, arguments["name"], str(error))
            return original(*args, **kwargs)
        has_fallback = request.name == LAUNCHER and getattr(_thread, "has_fallback", False)
        served = cache.look_up(request, unlikely=True) if has_fallback else cache.require(request)
        if served is None:
            raise _Absent(request)
        return shutil.copyfile(
            served.path, os.path.join(arguments["srcdir"], arguments["name"] + EXTENSION_SUFFIXES[0])
        )

    rebind("_build", original, build)
    if cache.is_recording:
        _ignore_cached_modules()
    nvidia = backend_namespaces("driver").get("nvidia", {})
    if "library_dirs" in nvidia:
        nvidia["library_dirs"] = _or_none(nvidia["library_dirs"])
    if {"make_launcher", "compile_module_from_src"} <= nvidia.keys():
        _fall_back_on_the_wide_launcher(nvidia, cache)
    return True


def _ignore_cached_modules() -> None:
    """Hide the modules that the job's own cache folder or cache manager holds, since a recording must see them all."""
    original = lookup("get_cache_manager", "triton.runtime.cache")

    @wraps(original)
    def get_cache_manager(key: str) -> Any:
        manager = original(key)
        get_file = manager.get_file
        manager.get_file = lambda name: None if name.endswith(".so") else get_file(name)
        return manager

    rebind("get_cache_manager", original, get_cache_manager)


def _or_none(library_dirs: Callable[[], list[str]]) -> Callable[[], list[str]]:
    """Let `library_dirs` fail quietly. It runs ldconfig, which a slim image lacks, for folders only a linker needs."""

    @lru_cache
    def tolerant() -> list[str]:
        try:
            return library_dirs()
        except (OSError, AssertionError, subprocess.SubprocessError):
            return []

    return tolerant


def _fall_back_on_the_wide_launcher(driver: Namespace, cache: Cache) -> None:
    original = driver["compile_module_from_src"]
    loaded: list[Any] = []

    @wraps(original)
    def compile_module_from_src(src: str, name: str, *args: Any, **kwargs: Any) -> Any:
        _thread.has_fallback = not cache.may_compile
        try:
            return original(src, name, *args, **kwargs)
        except _Absent as absent:
            request: Request = absent.args[0]
        finally:
            _thread.has_fallback = False

        from opcache.adapters.triton import wide

        try:
            signature = wide.Signature(src)
        except Uncacheable as error:
            cache.require(request, f"the wide launcher cannot stand in: {error}")
            return original(src, name, *args, **kwargs)  # it has been published meanwhile
        if not loaded:
            loaded.append(original(wide.source(driver["make_launcher"]), name, *args, **kwargs))
        return SimpleNamespace(launch=signature.shim(loaded[0].launch))

    driver["compile_module_from_src"] = compile_module_from_src
