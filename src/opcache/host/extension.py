"""Import an extension module from a file, even if another of its name was imported before."""

from __future__ import annotations

import sys
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType

_by_path: dict[str, ModuleType] = {}
_times_named: dict[str, int] = {}


def import_extension(name: str, path: str) -> ModuleType:
    if path not in _by_path:
        earlier = _times_named.get(name, 0)
        module = None if earlier else _created(name, path)
        if module is None or getattr(module, "__file__", None) != path:
            # pybind11 3 answers a name that it has seen with the module that it made then, whatever the file.
            # Python looks for PyInit_ and the last part of a dotted name, so this gives the new one.
            versioned = f"{name}_v{earlier or 1}"
            module = _created(f"{versioned}.{name}", path)
            sys.modules.pop(f"{versioned}.{name}", None)
            module.__name__ = versioned
        _times_named[name] = earlier + 1
        ExtensionFileLoader(name, path).exec_module(module)
        _by_path[path] = module
    return _by_path[path]


def _created(name: str, path: str) -> ModuleType:
    spec = spec_from_file_location(name, path, loader=ExtensionFileLoader(name, path))
    assert spec is not None
    return module_from_spec(spec)
