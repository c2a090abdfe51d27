"""Keep Triton working when its cache folder is full, read-only or cleaned away, by holding its files in memory."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, wraps
from pathlib import PosixPath
from typing import Any

from opcache.adapters.triton.compat import lookup, rebind
from opcache.host.descriptor import Descriptor
from opcache.host.memory import is_in_memory, is_lost, memory_code, memory_file, name_of

_thread = threading.local()  # `files` is set during `compile`: each file in memory by path, with its own name
_modules: dict[bytes, str] = {}  # paths in memory, by content


def patch(make_node_folder: Callable[[], object]) -> None:
    manager, compiler = lookup("FileCacheManager", "triton.runtime.cache"), sys.modules.get("triton.compiler.compiler")
    if manager is None or compiler is None or not {"compile", "Path"} <= vars(compiler).keys():
        return
    construct, put, put_group = manager.__init__, manager.put, manager.put_group

    @wraps(construct)
    def construct_anywhere(self: Any, *args: Any, **kwargs: Any) -> None:
        make_node_folder()  # or Triton would, with the job's umask
        with suppress(OSError):  # making its folder is the last step
            construct(self, *args, **kwargs)

    @wraps(put)
    def put_anywhere(self: Any, data: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        if not os.path.isdir(self.cache_dir):
            make_node_folder()
        try:
            return put(self, data, filename, *args, **kwargs)
        except OSError:
            return _in_memory(filename, data if isinstance(data, bytes) else str(data).encode())

    @wraps(put_group)
    def put_lasting_group(self: Any, filename: str, group: Mapping[str, str]) -> Any:
        """Write the group unless a file is in memory. Later processes read it, and to them that path is another."""
        return None if any(map(is_in_memory, group.values())) else put_group(self, filename, group)

    manager.__init__, manager.put, manager.put_group = construct_anywhere, put_anywhere, put_lasting_group
    _read_kernels_from_memory(vars(compiler))


def _read_kernels_from_memory(compiler: dict[str, Any]) -> None:
    original, make_path = compiler["compile"], compiler["Path"]

    @wraps(original)
    def compile_(*args: Any, **kwargs: Any) -> Any:
        """Compile, then close the kernel's files in memory, which it has read. Else descriptors would run out."""
        outer = getattr(_thread, "files", None)
        files = _thread.files = dict[str, tuple[str, Descriptor]]()
        try:
            return original(*args, **kwargs)
        finally:
            _thread.files = outer
            for _, descriptor in files.values():
                descriptor.close()

    def path_with_suffix(path: Any, *more: Any) -> Any:
        """Give a path in memory its file's suffix, by which Triton tells a kernel's files apart."""
        file = (getattr(_thread, "files", None) or {}).get(path)
        return _path_type(os.path.splitext(file[0])[1])(path) if file else make_path(path, *more)

    rebind("compile", original, compile_)
    compiler["Path"] = path_with_suffix


@cache
def _path_type(suffix: str) -> Any:
    return type("MemoryPath", (PosixPath,), {"suffix": suffix})


class _NamedPath(str):
    """A path in memory that ends as its file's name does. importlib chooses a module's loader by asking that."""

    def endswith(self, suffix: Any, *limits: Any) -> bool:
        return name_of(self).endswith(suffix, *limits)


def _in_memory(name: str, data: bytes) -> str:
    files = getattr(_thread, "files", None)
    if name.endswith(".so") or files is None:
        if data not in _modules or is_lost(_modules[data]):
            _modules[data] = memory_code(name, data)
        return _NamedPath(_modules[data])
    path, descriptor = memory_file(name, data)
    files[path] = name, descriptor
    return path
