"""The packages, the hardware, and the loader."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Iterator
from importlib import metadata

from opcache import loader
from opcache.adapters import every_adapter
from opcache.diagnose.doctor.notes import RISK, RUN, Case, Fact, Finding, Note, Step
from opcache.environment.torch import torch_if_any
from opcache.host import cpu
from opcache.host.capacity import MEMORY_PER_COMPILER, compiler_slots, usable_memory
from opcache.loader.activation import BOOTSTRAP
from opcache.loader.pth import pth_file
from opcache.model.text import count


def examine(case: Case) -> Iterator[Note]:
    torch = torch_if_any(case.scratch)
    yield Fact("Python", f"{platform.python_version()} ({sys.executable})")
    yield from (Fact(one.title, one.version() or "not installed") for one in every_adapter() if one.title)
    yield Fact("loader", _loader())
    yield Fact("CPU", f"{cpu.levels()[-1]}, with room for {count(compiler_slots(), 'compiler')} at once")
    memory = usable_memory()
    if memory is not None and memory < MEMORY_PER_COMPILER * 0.8:
        yield Finding("compiler-oom-killed", RISK, f"only {memory / 2**30:.1f} GiB is usable, so a compiler may be")
    if torch.hip:
        yield from _precision()

    yield Step("asking the GPU's driver", RUN)
    gpus = torch.node().gpus()
    yield Fact(
        "GPUs", "some, which the driver does not identify" if gpus is None else ", ".join(gpus) or "none visible"
    )


def loader_is_on() -> bool:
    return _loader().startswith("on")


def _loader() -> str:
    if loader.disabled():
        return "off, because OPCACHE_DISABLE is set"
    if os.path.exists(pth_file()):
        return f"on, through {pth_file()}"
    if BOOTSTRAP in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        return "on, under `opcache run`"
    return "off: start jobs with `opcache run --`, or run `opcache enable`"


def _precision() -> Iterator[Note]:
    try:
        version = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return
    refused, fix = "--tf32", "Drop `--tf32`."
    if [int(part) for part in re.findall(r"\d+", version)[:2]] < [4, 35]:
        refused = '--bf16 ("Your setup doesn\'t support bf16/gpu") and --tf32'
        fix = "`pip install 'transformers>=4.35'` for `--bf16`, and drop `--tf32`."
    evidence = f"transformers {version} tests torch.version.cuda, which is None on ROCm, and so refuses {refused}"
    yield Finding("precision-check", RISK, evidence, fix)
