"""The loader: it waits for a library that has an adapter to be imported, and then answers its builds.

Every Python under `opcache run` or `opcache enable` imports this module, so it imports nothing that is not loaded
already, and does nothing until one of those libraries is. Read `cache.py` for what happens then.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _watched() -> "dict[str, str | None]":
    """Return the registry's modules. Its file is run, not imported, because that would import its package too."""
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "adapters", "registry.py")
    file_loader: Any = type(__spec__.loader)
    registry: dict[str, Any] = {}
    exec(file_loader("registry", path).get_code("registry"), registry)
    return registry["WATCHED"]  # type: ignore[no-any-return]


WATCHED = _watched()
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
    """Start the cache, and have the module's adapter hook it. `execute` runs the module's own code."""
    library = WATCHED[module.__name__]
    if library is None:
        execute()
    try:
        from opcache.adapters import adapter_named
        from opcache.loader.cache import current_cache
    except ImportError:
        if os.path.exists(__file__):
            raise
        if library:  # opcache was uninstalled after this process had started
            execute()
        return

    cache = current_cache(saved)
    if library:
        cache.remake_folders()
        adapter_named(library).patch(module, execute, cache)


class _Watcher:
    """An import finder that lets the others find each watched module, and wraps the loader that they return."""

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
