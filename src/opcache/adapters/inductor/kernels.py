"""Serve the C++ kernels that Inductor would compile, and publish those that a job does compile."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opcache.adapters.inductor import frames, questions
from opcache.adapters.inductor.commands import HEADER_MARK, Commands
from opcache.adapters.inductor.request import KERNEL
from opcache.host.folder import replace_file
from opcache.model.build import Served
from opcache.model.errors import BuildError

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache

_LIBRARY = "kernel.so"
_thread = threading.local()  # `is_preparing` is set while torch puts a kernel's commands together
_libraries: dict[str, str] = {}  # each kernel's path here, by the path that torch would have built it at


def patch(module: ModuleType, cache: Cache) -> bool:
    namespace = vars(module)
    kernels: Any = namespace.get("CppCodeCache")
    methods = [vars(kernels or object).get(name) for name in ("load_async", "_load_library")]
    if not (all(isinstance(one, classmethod) for one in methods) and "_worker_compile_cpp" in namespace):
        return False
    prepare, load = (vars(kernels)[name].__func__ for name in ("load_async", "_load_library"))
    build = namespace["_worker_compile_cpp"]

    @wraps(prepare)
    def load_async(cls: Any, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        _thread.is_preparing = True
        try:
            with frames.keeping_misses():
                result: Callable[[], Any] = prepare(cls, *args, **kwargs)
        finally:
            _thread.is_preparing = False
        return frames.keeping_misses()(result)  # which raises what a thread of torch's pool has met

    @wraps(load)
    def load_library(cls: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        return load(cls, _libraries.get(path, path), *args, **kwargs)

    @wraps(build)
    def serve(lock_path: str, builders: Any, *args: Any, **kwargs: Any) -> Any:
        steps = builders if isinstance(builders, (list, tuple)) else [builders]
        target = steps[-1].get_target_file_path()
        if not target.endswith(".so"):  # a precompiled header of AOTInductor's
            return build(lock_path, builders, *args, **kwargs)
        if not os.path.exists(_libraries.get(target, "")):
            _libraries[target] = _library_for(steps, cache)
        return None

    kernels.load_async, kernels._load_library = classmethod(load_async), classmethod(load_library)
    namespace["_worker_compile_cpp"] = serve
    if precompile := namespace.get("_precompile_header"):
        namespace["_precompile_header"] = _put_off(precompile)
    return True


def _put_off(precompile: Any) -> Callable[..., Any]:
    """torch precompiles a header before it looks for the kernel. Have it only name the header in the command."""

    @wraps(precompile)
    def name_header(header: str, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_preparing", False):
            return HEADER_MARK + header
        return precompile(header, *args, **kwargs)

    vars(name_header).update({name: getattr(precompile, name) for name in dir(precompile) if name[:6] == "cache_"})
    return name_header


def _library_for(builders: Sequence[Any], cache: Cache) -> str:
    """Return the path of the kernel's library, which is fetched or compiled if need be."""
    commands = Commands(builders, cache.node_folder)
    request = commands.request
    if not commands.unfaithful and (served := cache.choose(request, lambda served: served)):
        return _importable(served, cache)
    if commands.unfaithful:
        cache.decline(KERNEL, request.name, commands.unfaithful)
    own = questions.located(commands.compiler)
    if not cache.may_make(KERNEL):
        raise cache.miss(request)
    if not (own or cache.may_compile):
        raise cache.miss(request, f"this node has no {commands.compiler} to compile it with")
    from opcache.adapters.inductor.compiler import compile_kernel  # a hit has no use for a toolchain

    with cache.lock(request):
        if not commands.unfaithful and (served := cache.choose(request, lambda served: served)):
            return _importable(served, cache)
        try:
            toolchain = cache.toolchain(own)
        except BuildError as error:
            raise error if cache.may_compile else cache.miss(request, str(error)) from None
        began = time.perf_counter()
        library, users_header = compile_kernel(commands, toolchain, cache)
        if not (commands.unfaithful or users_header):
            return _importable(
                cache.publish(request, {_LIBRARY: library}, _LIBRARY, time.perf_counter() - began), cache
            )
    if not commands.unfaithful:
        cache.decline(KERNEL, request.name, f"it includes {users_header}, which is not torch's")
    replace_file(path := f"{cache.scratch()}/{os.urandom(8).hex()}.so", library, 0o500)
    return path


def _importable(served: Served, cache: Cache) -> str:
    """Return the library's path. Python imports only from a name that ends in `.so`, which one in memory lacks."""
    if served.path.endswith(".so"):
        return served.path
    os.symlink(served.path, link := f"{cache.scratch()}/{os.urandom(8).hex()}.so")
    return link
