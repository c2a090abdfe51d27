"""The installed Triton, read from its files."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from opcache.environment.packages import folders_of, not_installed
from opcache.host.memo import read_bytes, tree_fact

T = TypeVar("T")


def installed_folder() -> str | None:
    return next((f for f in folders_of("triton") if os.path.isfile(f"{f}/runtime/jit.py")), None)


def triton_folder() -> str:
    if (folder := installed_folder()) is None:
        raise not_installed("Triton")
    return os.path.realpath(folder)


@cache
def triton_version() -> str:
    found = re.search(rb"""^__version__ = ['"](.+?)['"]""", read_bytes(f"{triton_folder()}/__init__.py"), re.MULTILINE)
    return found[1].decode() if found else "unknown"


def cuda_header() -> str | None:
    """Return the path of the cuda.h that comes with it."""
    paths = (f"{triton_folder()}/{folder}/include/cuda.h" for folder in ("backends/nvidia", "third_party/cuda"))
    return next(filter(os.path.exists, paths), None)


def installation_fact(node_folder: str | None, subject: str, work_out: Callable[[], T]) -> T:
    """Return what `work_out` gives, and remember it until one of Triton's files, other than a header, changes."""
    root = triton_folder()

    def watching(path_of: Callable[[str], str]) -> T:
        pending = ["."]
        while pending:
            folder = pending.pop()
            for entry in list(os.scandir(path_of(folder))):
                if entry.is_file():
                    path_of(f"{folder}/{entry.name}")
                elif entry.is_dir() and entry.name not in ("__pycache__", "include"):
                    pending.append(f"{folder}/{entry.name}")
        return work_out()

    return tree_fact(node_folder, subject, root, watching)
