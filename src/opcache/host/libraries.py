"""Find the shared libraries that a build would be linked with, if it were loaded into this process."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache

_RTLD_DI_LINKMAP = 2
# A job has these open before it asks for any build, so a build's own RUNPATH has no say in them.
_OPENED_BY_TORCH = ("libstdc++.so.6", "libgcc_s.so.1")


class Libraries:
    """Finds libraries in the dynamic loader's order, and in wheels that it would not search."""

    def __init__(self, bundled: str, wheels: Callable[[], Sequence[str]]) -> None:
        """`bundled` is torch's own folder of libraries. `wheels` lists other folders, and is called only if needed."""
        self._bundled = bundled
        self._wheels = wheels

    def missing_versions(self, library: str, versions: Sequence[str], runpath: Sequence[str]) -> list[str] | None:
        # Opening a library is the only way to learn the dynamic loader's choice, and the build would open it anyway.
        path = _opened(library, os.RTLD_NOLOAD) or self._file(library, runpath) or _opened(library, 0)
        if path is None:
            return None
        if not versions:
            return []
        defined = _versions(path)
        # Like the dynamic loader, accept a library that has no version table at all.
        return [version for version in versions if defined and version not in defined]

    def preload(self, libraries: Iterable[str], runpath: Sequence[str]) -> None:
        """Open the libraries that the dynamic loader would not find by itself, so that it then finds them by name."""
        for library in libraries:
            if not _opened(library, os.RTLD_NOLOAD):
                path = self._file(library, runpath)
                if path:
                    _opened(path, 0)

    def _file(self, library: str, runpath: Sequence[str]) -> str | None:
        if "/" in library or library in _OPENED_BY_TORCH:
            return None
        # The job's LD_LIBRARY_PATH outranks a binary's RUNPATH, so that case is left to the dynamic loader.
        preferred = os.environ.get("LD_LIBRARY_PATH", "").split(":")
        if not os.path.isfile(f"{self._bundled}/{library}") and any(
            os.path.isfile(f"{f}/{library}") for f in preferred
        ):
            return None
        paths = (f"{folder}/{library}" for folder in (self._bundled, *runpath, *self._wheels()))
        return next((path for path in paths if _versions(path) is not None), None)


@cache
def _versions(path: str) -> frozenset[str] | None:
    from opcache.host.elf import defined_versions

    return defined_versions(path)


@cache
def _libdl() -> ctypes.CDLL:
    libdl = ctypes.CDLL(None)
    libdl.dlopen.restype = ctypes.c_void_p
    return libdl


def _opened(library: str, flags: int) -> str | None:
    """Return the path of the library that dlopen gives for a name, or None."""
    handle = _libdl().dlopen(os.fsencode(library), flags | os.RTLD_LAZY)
    link_map = ctypes.POINTER(ctypes.c_char_p)()  # its second word is the path
    if not handle or _libdl().dlinfo(ctypes.c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        return None
    return os.fsdecode(link_map[1])
