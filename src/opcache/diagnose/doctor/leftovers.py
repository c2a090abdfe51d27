"""The user's old extensions folder. opcache never reads it, but a job without opcache would."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path

from opcache.diagnose.doctor.notes import REMARK, STOCK, Case, Fact, Finding, Note, Step
from opcache.diagnose.doctor.places import unusable
from opcache.environment.packages import folders_of
from opcache.environment.torch import Torch, torch_if_any
from opcache.host import process
from opcache.host.folder import folder_fault, is_shared, nearest_existing
from opcache.model.shell import quoted
from opcache.model.text import count


def examine(case: Case) -> Iterator[Note]:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or f"{cache}/torch_extensions").absolute()
    triton = os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton/cache")
    yield Step(f"looking at {root}", STOCK)
    for folder in (str(root), *[triton] * bool(folders_of("triton"))):
        if reason := folder_fault(folder, private=False):
            yield Finding(unusable(reason), STOCK, f"{folder}: {reason}")
    if folders_of("triton") and is_shared(nearest_existing(triton)):
        yield Finding("shared-fs-race", REMARK, f"{triton} is on a network filesystem, so they may")

    torch = torch_if_any(case.scratch)
    locks, binaries = ([*root.glob(f"*/{name}"), *root.glob(f"*/*/{name}")] for name in ("lock", "*.so"))
    yield Fact("old folder", f"{root} ({count(len(binaries), 'binary', 'binaries')}, {count(len(locks), 'lock')})")
    held = _open_files() if locks else set()
    for lock in locks:
        with suppress(OSError):
            minutes = (time.time() - lock.stat().st_mtime) / 60
            if os.path.realpath(lock) not in held:
                evidence = f"{lock} is {minutes:.0f} min old, and no process of this node holds it"
                yield Finding("stale-lock", STOCK if _is_used(lock, root, torch) else REMARK, evidence, _removal(lock))
    for binary in filter(lambda path: _is_used(path, root, torch), binaries):
        if trouble := _trouble_with(binary, torch, case.seconds):
            yield Finding(trouble[0], STOCK, f"{binary}: {trouble[1]}", _removal(binary.parent))


def _removal(path: Path) -> str:
    return f"When no build is running: rm {'-r ' * path.is_dir()}{quoted(str(path))}"


def _is_used(path: Path, root: Path, torch: Torch) -> bool:
    """Unless its user has named the folder, each Python and CUDA version has a part of its own."""
    python, _, accelerator = path.parent.parent.name.partition("_")
    ours = ("cpu", "rocm") if torch.hip else (f"cu{torch.cuda.replace('.', '')}",) if torch.cuda else ("cpu",)
    is_ours = python.rstrip("dt") == "py{}{}".format(*sys.version_info) and accelerator.startswith(ours)
    return path.parent.parent == root or is_ours


def _open_files() -> set[str]:
    found = set()
    for link in glob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            found.add(os.readlink(link))
    return found


def _trouble_with(binary: Path, torch: Torch, seconds: float) -> tuple[str, str] | None:
    """`ldd -r` resolves each symbol as an import would, but runs none of the binary's code."""
    with suppress(OSError), binary.open("rb") as theirs, open(sys.executable, "rb") as ours:
        if (header := theirs.read(20))[18:] not in (b"", ours.read(20)[18:]) and header.startswith(b"\x7fELF"):
            return "stale-binary-abi", "it is for another architecture"
    environment = process.clean_environment()
    folders = [f"{torch.folder}/lib", environment.get("LD_LIBRARY_PATH"), *torch.library_folders()]
    folders += [f"{sys.prefix}/lib"] if os.path.isdir(f"{sys.prefix}/conda-meta") else []
    environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    output = process.run(["ldd", "-r", str(binary)], environment, seconds).output
    for fault, pattern in (
        ("shared-fs-race", "not a dynamic executable|file too short|invalid ELF header"),
        ("libstdcxx-too-old", r"version `[\w.]+' not found"),
        ("runtime-lib-missing", r"\b(?!libcuda\.so)lib\S+ => not found"),
        ("stale-binary-abi", rf"undefined symbol: _Z\w*?(3c10|2at|5torch)\w*(?=\s+\({re.escape(str(binary))})"),
    ):
        if found := re.search(pattern, output):
            return fault, found[0]
    return None
