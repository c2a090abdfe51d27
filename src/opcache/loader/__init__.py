"""The loader: it waits for torch, Triton or DeepSpeed to be imported, and then answers their builds.

Every Python under `opcache run` or `opcache enable` imports this module, so it imports nothing that is not loaded
already, and does nothing until one of those libraries is. `resolver.py` tells the story from there.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Each module, and the adapter that hooks it. Any of them starts the resolver, which redirects the cache folders.
WATCHED = {
    "torch": None,
    "triton": "triton",
    "triton.runtime.jit": "triton",
    "torch.utils.cpp_extension": "torch",
    "deepspeed.ops.op_builder.builder": "deepspeed",
    "op_builder.builder": "deepspeed",  # DeepSpeed prefers this copy when it is run from its checkout
    "deepspeed.ops.transformer.inference.triton.matmul_ext": "deepspeed",
    "deepspeed.launcher.multinode_runner": "deepspeed",
}
saved: "dict[str, Any]" = {}  # the settings that `opcache enable` saved


def disabled() -> bool:
    return os.environ.get("OPCACHE_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def install(settings: "dict[str, Any] | None" = None) -> None:
    """Start watching. The .pth file of `opcache enable` calls this, so its name and argument are fixed."""
    saved.update(settings or {})
    if disabled() or any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Watcher())
    for name in WATCHED:
        if isinstance(sys.modules.get(name), type(sys)) and sys.modules[name].__name__ == name:  # not a mock
            _hook(sys.modules[name], lambda: None)


def _hook(module: "ModuleType", execute: "Callable[[], None]") -> None:
    adapter = WATCHED[module.__name__]
    if adapter is None:
        execute()
    try:
        from opcache.adapters import hooks_half
        from opcache.loader.cache import resolver
    except ImportError:
        if os.path.exists(__file__):
            raise
        if adapter:  # opcache was uninstalled after this process had started
            execute()
        return

    current = resolver()
    if adapter:
        current.remake_folders()
        hooks_half(adapter).patch(module, execute, current)
    if module.__name__ == "triton":
        from opcache.adapters.triton import folder

        folder.patch(current.remake_folders)


class _Watcher:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in WATCHED or name in self._asking:
            return None
        self._asking.add(name)  # another import hook may ask every finder in turn too
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _HookingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _HookingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        _hook(module, lambda: self._loader.exec_module(module))
