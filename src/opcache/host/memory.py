"""Files in memory, for when no folder has room."""

from __future__ import annotations

import os
import re

from opcache.host.descriptor import Descriptor

_code: dict[str, Descriptor] = {}  # by path


def memory_file(name: str, data: bytes, at_least: int = 3) -> tuple[str, Descriptor]:
    """Return a new file's path, which child processes can use too, and the descriptor that keeps the file there."""
    if not hasattr(os, "memfd_create"):
        raise OSError("this Python has no memfd_create")
    descriptor = Descriptor(os.memfd_create(name[:60]), at_least)
    with open(descriptor.fileno(), "wb", closefd=False) as file:
        file.write(data)
    return f"{_own_folder()}/{descriptor.fileno()}", descriptor


def memory_code(name: str, data: bytes) -> str:
    """Return the path of a new library or program, which lasts as long as this process.

    No other code has had that path, even if the job has closed descriptors: given a path that it knows, dlopen
    returns the library that it opened then.
    """
    last = max((int(os.path.basename(path)) for path in list(_code)), default=2)
    path, descriptor = memory_file(name, data, at_least=last + 1)
    _code[path] = descriptor
    return path


def is_in_memory(path: str) -> bool:
    return re.fullmatch(r"/proc/\d+/fd/\d+", path) is not None


def name_of(path: str) -> str:
    """Return a file's own name, which is no part of its path if it is in memory."""
    if is_in_memory(path):
        return os.readlink(path).removeprefix("/memfd:").removesuffix(" (deleted)")
    return os.path.basename(path)


def is_lost(path: str) -> bool:
    """Return True if a build's path no longer leads to it: a cleaner has removed it, or the job has closed it."""
    if path not in _code:
        return not os.path.exists(path)
    return os.path.dirname(path) != _own_folder() or not _code[path].is_open  # a fork may outlive its parent


def _own_folder() -> str:
    return os.path.realpath("/proc/self/fd")
