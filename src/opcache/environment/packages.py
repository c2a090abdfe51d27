"""Where the user's Python packages are, found without importing them."""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec

from opcache.model.errors import NotInstalled


def folders_of(package: str) -> list[str]:
    """Return a package's folders: several for a namespace package, none if it is not installed."""
    module = sys.modules.get(package)
    if module is not None:
        return list(getattr(module, "__path__", ()))
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return []
    return list(spec.submodule_search_locations or ()) if spec else []


def not_installed(library: str) -> NotInstalled:
    return NotInstalled(
        f"{library} is not installed for {sys.executable}. "
        "opcache builds for the environment that it runs in: install it beside the libraries that you train with"
    )


def python_fields() -> dict[str, str]:
    """Return the fields in the key of every extension module."""
    return {"python": EXTENSION_SUFFIXES[0].removesuffix(".so").lstrip("."), "machine": os.uname().machine}


def nvidia_wheels(cuda_major: int) -> list[str]:
    """Return the folders of NVIDIA's wheels that go with one CUDA version. Each may have `bin`, `include` and `lib`."""
    found = []
    for root in folders_of("nvidia"):
        names = sorted(os.listdir(root)) if os.path.isdir(root) else []
        # From CUDA 13 the toolkit's own wheels share one folder, `cu13`. Before, each had a folder of its own.
        shared = [name for name in names if name[:2] == "cu" and name[2:].isdigit()]
        ours = [name for name in shared if name == f"cu{cuda_major}"]
        found += [os.path.join(root, name) for name in ours + [name for name in names if name not in shared]]
    return [folder for folder in found if os.path.isdir(folder)]


def assignments(path: str) -> dict[str, str]:
    """Return the `name = 'text'` lines of a generated version file."""
    found = {}
    with open(path, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            name, _, value = (part.strip() for part in line.partition("="))
            if value[:1] in ("'", '"'):
                found[name.partition(":")[0].strip()] = value[1:].partition(value[0])[0]
    return found
