"""Answer `cpp_extension._jit_compile`, through which both `load` and `load_inline` go."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import wraps
from traceback import walk_stack
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opcache.host.folder import make_private

if TYPE_CHECKING:
    from opcache.adapters.protocol import Resolver

_NEEDED = {"name", "sources", "extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths"}
_NEEDED |= {"build_directory", "with_cuda", "is_python_module", "is_standalone"}
# They would run a compiler, or write into torch's own folder, before `_jit_compile` is reached.
_PRECOMPILED_HEADERS = ("_check_and_build_extension_h_precompiler_headers", "remove_extension_h_precompiler_headers")


def patch(module: ModuleType, execute: Callable[[], None], resolver: Resolver) -> None:
    import inspect

    from opcache.adapters.torch import patches

    imported_earlier = hasattr(module, "load")
    execute()
    original: Any = getattr(module, "_jit_compile", None)
    signature = inspect.signature(original) if callable(original) else None
    if signature is None or not signature.parameters.keys() >= _NEEDED:
        resolver.warn("this torch's cpp_extension is not recognised, so it compiles extensions as it always does")
        return

    handed_out: set[str] = set()

    @wraps(original)
    def jit_compile(*args: Any, **kwargs: Any) -> Any:
        from opcache.adapters.torch.loading import load

        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)  # some callers read Python's own message, and try again
        own_folder = bound.arguments["build_directory"] in handed_out
        callers = (frame for frame, _ in walk_stack(inspect.currentframe()) if frame.f_globals is vars(module))
        inline = any(frame.f_code.co_name == "load_inline" for frame in callers)
        return load(bound.arguments, inline, own_folder, lambda: original(*args, **kwargs), resolver)

    def build_directory(name: str, verbose: bool) -> str:
        # load_inline writes its source here before it is hashed, so nobody else may write here.
        try:
            folder = os.path.join(resolver.scratch(), str(threading.get_ident()), name)
            make_private(folder)
        except OSError:
            folder = f"/nowhere-to-write/{name}"  # `load` does not mind
        handed_out.add(folder)
        return folder

    replacements: dict[str, Any] = {"_jit_compile": jit_compile, "_get_build_directory": build_directory}
    replacements.update(dict.fromkeys(_PRECOMPILED_HEADERS, lambda *_, **__: None))
    vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    patches.current = patches.Patches(module, imported_earlier)
