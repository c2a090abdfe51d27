"""Stand between Triton's `compile` and its cache, so that a kernel comes from a store, or goes to one."""

from __future__ import annotations

import copy
import inspect
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache, wraps
from typing import TYPE_CHECKING, Any

from opcache.adapters.triton.compat import backend_namespaces, lookup, rebind
from opcache.adapters.triton.request import KERNEL
from opcache.host.memo import file_digest, read_bytes
from opcache.model.errors import Uncacheable
from opcache.model.request import Request

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache
    from opcache.adapters.triton.calls import Call

_RECEIPT = "opcache.receipt"
# With one of these, the user wants the compiler to run, and what it makes may not be what its hash says.
_DEBUGGING = {"TRITON_KERNEL_OVERRIDE": "override", "TRITON_ALWAYS_COMPILE": "always_compile"}
_thread = threading.local()  # `wrap` is set from the start of `compile` until it asks for its cache manager


def patch(cache: Cache) -> bool:
    compiler = vars(sys.modules.get("triton.compiler.compiler", sys))
    if not {"compile", "get_cache_manager"} <= compiler.keys():
        return False
    original, get_manager = compiler["compile"], compiler["get_cache_manager"]
    signature = inspect.signature(original)

    @wraps(original)
    def compile_(*args: Any, **kwargs: Any) -> Any:
        from opcache.adapters.triton.calls import Call  # many jobs import Triton, and never compile

        arguments = signature.bind(*args, **kwargs).arguments
        with ExitStack() as held:
            _thread.wrap = lambda key: _Manager(get_manager, key, Call(arguments), cache, held)
            held.callback(vars(_thread).clear)
            return original(*args, **kwargs)

    def get_cache_manager(key: str) -> Any:
        wrap = vars(_thread).pop("wrap", None)
        return wrap(key) if wrap else get_manager(key)

    rebind("compile", original, compile_)
    compiler["get_cache_manager"] = get_cache_manager
    _hash_amd_libraries_by_content()
    return True


class _Manager:
    """One kernel's cache manager. It uses the folder of opcache's key, since two kernels can share Triton's hash."""

    def __init__(
        self, manager_for: Callable[[str], Any], triton_hash: str, call: Call, cache: Cache, held: ExitStack
    ) -> None:
        self._manager_for, self._hash, self._call = manager_for, triton_hash, call
        self._cache, self._held = cache, held
        self._inner: Any = None
        self._compiling: tuple[Request, float] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner or self._manager_for(self._hash), name)

    def get_group(self, main: str) -> Any:
        name = main.removesuffix(".json")
        try:
            debugging = _debugging() or (self._call.overridden and "ir_override")
            if debugging:
                raise Uncacheable(f"{debugging} is set")
            request = self._call.request(name, self._hash)
        except Uncacheable as error:
            self._cache.decline(KERNEL, name, str(error))
            return None  # what lies under Triton's hash may be another kernel
        self._inner = self._manager_for(request.key)
        group = self._already_here(main)
        if group is None:
            self._held.enter_context(self._cache.lock(request))  # until the kernel is compiled
            group = self._already_here(main)
        if group is not None and self._cache.reuse(request):
            return group
        if served := self._cache.look_up(request):
            return self._install(main, served.files)
        self._compiling = request, time.perf_counter()
        return None

    def put_group(self, main: str, group: Mapping[str, str]) -> None:
        if self._compiling is None:
            self._manager_for(self._hash).put_group(main, group)
            return
        request, began = self._compiling
        files = {name: read_bytes(path) for name, path in group.items()}
        self._cache.publish(request, files, main, time.perf_counter() - began)
        self._install(main, files)

    def _install(self, main: str, files: Mapping[str, bytes]) -> dict[str, str]:
        group = {name: _put(self._inner, name, data) for name, data in files.items()}
        shared = self._manager_for(self._hash)  # Inductor looks under Triton's hash
        shared.put_group(main, {name: _put(shared, name, data, group[name]) for name, data in files.items()})
        self._inner.put_group(main, group)
        _put(self._inner, _RECEIPT, _receipt(group))
        return group

    def _already_here(self, main: str) -> Any:
        """Return the kernel's files if its folder has them whole. Triton would not notice one that is lost or short."""
        with suppress(Exception):  # 2.1 raises just that for a lost file
            receipt = self._inner.get_file(_RECEIPT)
            group = self._inner.get_group(main) if receipt else None
            if group and read_bytes(receipt) == _receipt(group):
                return group
        return None


def _put(manager: Any, name: str, data: bytes, same_as: str | None = None) -> str:
    """Write one of a kernel's files, faster than Triton's own `put`, which makes and removes a folder for each.

    A new file need not appear whole, since nothing is read before its group and the receipt are there.
    """
    if type(manager).__name__ == "FileCacheManager":
        with suppress(OSError):
            path = os.path.join(manager.cache_dir, name)
            if same_as:
                os.link(same_as, path)
            else:
                with open(path, "xb") as file:
                    file.write(data)
            return path
    return str(manager.put(data, name))


def _receipt(group: Mapping[str, str]) -> bytes:
    return json.dumps(sorted((name, os.path.getsize(path)) for name, path in group.items())).encode()


def _debugging() -> str | None:
    knobs = lookup("compilation", "triton.knobs")
    for variable, knob in _DEBUGGING.items():
        if getattr(knobs, knob, False) if knobs else os.environ.get(variable) == "1":
            return variable
    hooked = getattr(lookup("runtime", "triton.knobs"), "add_stages_inspection_hook", None)
    return "add_stages_inspection_hook" if hooked else None


def _hash_amd_libraries_by_content() -> None:
    """Hash AMD's libraries by content, as Triton 3.9 does. Earlier ones hash paths, so no kernel survives a move."""
    amd = backend_namespaces("compiler").get("amd", {})
    if "HIPOptions" not in amd or "file_hash" in amd:
        return
    original, digest = amd["HIPOptions"].hash, lru_cache(file_digest)

    def path_free(options: Any) -> Any:
        options = copy.copy(options)
        vars(options)["extern_libs"] = tuple((name, digest(path)) for name, path in options.extern_libs)
        return original(options)

    amd["HIPOptions"].hash = path_free
