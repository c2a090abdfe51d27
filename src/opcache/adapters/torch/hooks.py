"""Answer `cpp_extension._jit_compile`, through which both `load` and `load_inline` go."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from traceback import walk_stack
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opcache.host.folder import make_private
from opcache.host.memory import memory_file

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache

_NEEDED = {"name", "sources", "extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths"}
_NEEDED |= {"build_directory", "with_cuda", "is_python_module", "is_standalone"}
# They would run a compiler, or write into torch's own folder, before `_jit_compile` is reached.
_PRECOMPILED_HEADERS = ("_check_and_build_extension_h_precompiler_headers", "remove_extension_h_precompiler_headers")


def patch(module: ModuleType, execute: Callable[[], None], cache: Cache) -> None:
    import inspect

    from opcache.adapters.torch import cuda_home, patches

    imported_earlier = hasattr(module, "load")
    execute()
    original: Any = getattr(module, "_jit_compile", None)
    signature = inspect.signature(original) if callable(original) else None
    if signature is None or not signature.parameters.keys() >= _NEEDED:
        cache.warn("this torch's cpp_extension is not recognised, so it compiles extensions as it always does")
        return

    handed_out: set[str] = set()
    unwritten: dict[str, str] = {}  # load_inline's sources for which no folder had room, by path
    write: Any = getattr(module, "_maybe_write", None)

    @wraps(original)
    def jit_compile(*args: Any, **kwargs: Any) -> Any:
        from opcache.adapters.torch.load import load

        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)  # some callers read Python's own message, and try again
        own_folder = bound.arguments["build_directory"] in handed_out
        callers = (frame for frame, _ in walk_stack(inspect.currentframe()) if frame.f_globals is vars(module))
        inline = any(frame.f_code.co_name == "load_inline" for frame in callers)
        with ExitStack() as held:
            if inline and unwritten:
                bound.arguments["sources"] = [in_memory(path, held) for path in bound.arguments["sources"]]
            return load(bound.arguments, inline, own_folder, lambda: original(*args, **kwargs), cache)

    def write_source(filename: str, new_content: str) -> None:
        try:
            write(filename, new_content)
            unwritten.pop(filename, None)
        except OSError:
            if os.path.dirname(filename) not in handed_out or filename.endswith(".ninja"):
                raise
            unwritten[filename] = new_content

    def in_memory(path: str, held: ExitStack) -> str:
        if path in unwritten:
            path, descriptor = memory_file(os.path.basename(path), unwritten.pop(path).encode())
            held.callback(descriptor.close)
        return path

    def build_directory(name: str, verbose: bool) -> str:
        # load_inline writes its source here before it is hashed, so nobody else may write here.
        try:
            folder = os.path.join(cache.scratch(), str(threading.get_ident()), name)
            make_private(folder)
        except OSError:
            folder = f"/nowhere-to-write/{name}"
        handed_out.add(folder)
        return folder

    replacements: dict[str, Any] = {"_jit_compile": jit_compile, "_get_build_directory": build_directory}
    replacements.update(dict.fromkeys(_PRECOMPILED_HEADERS, lambda *_, **__: None), _maybe_write=write_source)
    vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    cuda_home.follow(module)
    patches.current = patches.Patches(module, imported_earlier)
