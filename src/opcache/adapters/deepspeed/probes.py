"""Answer what DeepSpeed asks about the toolchain when it is imported, without a compiler or any other process."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from types import ModuleType
from typing import Any

from opcache.host import cpu

_LIBRARY_FOLDERS = (
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/local/lib64",
    f"/usr/lib/{cpu.machine()}-linux-gnu",
)


def answer_cuda_version(base: ModuleType) -> None:
    """Give torch's CUDA version in place of `nvcc -V`. With no nvcc, 0.14.1 to 0.19.4 fail to import on a GPU node."""
    original = getattr(base, "installed_cuda_version", None)
    version = getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None)
    if original and version:
        major, minor = map(int, version.split(".")[:2])
        # The op modules may have bound it by name already.
        for name, module in list(sys.modules.items()):
            if "op_builder" in name and getattr(module, "installed_cuda_version", None) is original:
                vars(module)["installed_cuda_version"] = lambda *_, **__: (major, minor)
        vars(base)["installed_cuda_version"] = lambda *_, **__: (major, minor)


def answer_cpu_info(base: ModuleType) -> None:
    """Give the CPU's features in place of py-cpuinfo, which takes a second and another Python to find them."""
    if hasattr(base, "_cpu_info") and cpu.machine() == "x86_64":
        vars(base)["_cpu_info"] = lambda: ("X86_64", cpu.features()) if cpu.features() else (None, frozenset())


def answer_link_test(base: ModuleType) -> None:
    """Have `has_function` look for a library's files, where it would compile a program that links the library."""

    def has_function(_: Any, funcname: str, libraries: Sequence[str], library_dirs: Any = None, **__: Any) -> bool:
        named = [flag[2:] for flag in os.environ.get("LDFLAGS", "").split() if flag.startswith("-L")]
        folders = [*(library_dirs or ()), *named, *os.environ.get("LIBRARY_PATH", "").split(":"), f"{sys.prefix}/lib"]
        return any(map(shutil.which, ("gcc", "cc", *os.environ.get("CC", "").split()[:1]))) and all(
            any(os.path.exists(f"{folder}/lib{name}.so") for folder in (*folders, *_LIBRARY_FOLDERS))
            for name in libraries
        )

    base.OpBuilder.has_function = has_function


def answer_compatibility(base: ModuleType, cached: Callable[[Any], bool]) -> None:
    """Report a stored op as compatible, whatever this node could build. Users' code asks that before it loads."""

    def wrap(builder_class: type) -> None:
        original = vars(builder_class).get("is_compatible")
        if original is None:
            return

        @wraps(original)
        def is_compatible(builder: Any, *args: Any, **kwargs: Any) -> bool:
            try:
                return bool(original(builder, *args, **kwargs)) or cached(builder)
            except Exception:
                if cached(builder):
                    return True
                raise

        builder_class.is_compatible = is_compatible  # type: ignore[attr-defined]

    pending = [base.OpBuilder]
    while pending:
        wrap(pending[-1])
        pending += pending.pop().__subclasses__()
    base.OpBuilder.__init_subclass__ = classmethod(wrap)


def import_without_df(module: ModuleType, execute: Callable[[], None]) -> None:
    """Import a module without its call of `df`. That only warns of a Triton cache on NFS, and fails with no `df`."""
    real: Any = subprocess.check_output

    def check_output(command: Any, *args: Any, **kwargs: Any) -> Any:
        return "" if isinstance(command, list) and command[:1] == ["df"] else real(command, *args, **kwargs)

    vars(subprocess)["check_output"] = check_output
    try:
        execute()
    finally:
        vars(subprocess)["check_output"] = real
    vars(module)["is_nfs_path"] = lambda path: False
