"""Load an extension from its build, and give the caller what torch would have given."""

from __future__ import annotations

import filecmp
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from opcache.adapters.torch.listing import sorted_if_listed
from opcache.adapters.torch.request import EXTENSION, request_for, spec_of
from opcache.host.extension import import_extension
from opcache.host.folder import replace_file
from opcache.host.memo import read_bytes
from opcache.host.memory import is_in_memory, is_lost
from opcache.model.errors import Uncacheable
from opcache.model.request import Request
from opcache.native.folders import as_toolkits

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache

# By name and variant: the name that it was built under, and its path.
_loaded: dict[str, dict[tuple[object, ...], tuple[str, str]]] = {}


def load(
    arguments: Mapping[str, Any], inline: bool, own_folder: bool, upstream: Callable[[], Any], cache: Cache
) -> Any:
    """Do what `_jit_compile` does. `own_folder` is True if opcache chose the build directory, not the caller."""
    name = arguments["name"]
    if not arguments["sources"] or (arguments["is_python_module"] and arguments["is_standalone"]):
        return upstream()  # raises torch's own error before it looks for a compiler
    try:
        request = _request(spec_of(arguments, inline, own_folder), cache)
        name, path = _resolved(request, cache)
    except Uncacheable as error:
        cache.decline(EXTENSION, name, str(error))
        return upstream()

    copy = os.path.join(arguments["build_directory"], name + ("" if arguments["is_standalone"] else ".so"))
    copied = (request.origin or not own_folder) and _leave_copy(path, copy)
    if arguments["is_standalone"]:
        return copy if request.origin and copied else path  # a program's $ORIGIN is the folder that really holds it
    if not arguments["is_python_module"]:
        _load_library(path)
        return path
    module = import_extension(name, path)
    # Older torch leaves it importable, and callers count on that. It must not hide a real module, though.
    if module.__name__ not in sys.modules and module.__name__.isidentifier() and find_spec(module.__name__) is None:
        sys.modules[module.__name__] = module
    return module


def _request(spec: Mapping[str, Any], cache: Cache) -> Request:
    """Return the request in the form that other nodes give it too, unless only a build of it as given is there."""
    folders = [as_toolkits(folder) for folder in spec["extra_include_paths"]]
    usual = {**spec, "sources": sorted_if_listed(spec["sources"]), "extra_include_paths": folders}
    request = request_for(usual, cache.node_folder)
    if usual == spec or cache.has(request):
        return request
    as_given = request_for(spec, cache.node_folder)
    return as_given if cache.has(as_given) else request


def _load_library(path: str) -> None:
    operators = sys.modules["torch"].ops
    if is_in_memory(path):  # it is open already, and torch would follow its link to a name that no file has
        operators.loaded_libraries.add(path)
    else:
        operators.load_library(path)


def _resolved(request: Request, cache: Cache) -> tuple[str, str]:
    earlier, key = _loaded.setdefault(request.name, {}), request.variant
    if key in earlier and request.spec["is_standalone"] and is_lost(earlier[key][1]):  # a library stays mapped
        del earlier[key]
    if key not in earlier:
        # Rename it as torch does if its name may be a namespace of operators, of which a second aborts the process.
        # Also if only its libraries differ from an earlier one's, so that a recording lists both.
        if earlier and (_registers_operators(request) or any(request.key in other for other in earlier)):
            request = request_for({**request.spec, "name": f"{request.name}_v{len(earlier)}"}, cache.node_folder)
        earlier[key] = request.name, cache.require(request).path
    return earlier[key]


def _registers_operators(request: Request) -> bool:
    return any(b"TORCH_LIBRARY" in read_bytes(path) for path in request.paths.values())


def _leave_copy(path: str, destination: str) -> bool:
    """Copy the build if possible. A caller may look in its build directory, and must not find an older one there."""
    with suppress(OSError):
        if is_lost(path):
            return False
        if not (os.path.exists(destination) and filecmp.cmp(path, destination, shallow=False)):
            with suppress(FileNotFoundError):  # or a later run without opcache would take the copy for its own
                os.unlink(os.path.join(os.path.dirname(destination), ".ninja_log"))
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            replace_file(destination, read_bytes(path), 0o777)
        return True
    return False
