"""Make torch, in a worker, choose the flags that it would choose on the target's GPUs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from opcache.adapters.torch import architectures
from opcache.environment.arch_list import VARIABLE
from opcache.environment.torch import Torch, installed_torch
from opcache.model.request import Request
from opcache.model.target import PTX, Target, capability, is_amd, join_gpus, split_gpus
from opcache.native.commands import Commands

_ANY_GPU = "8.0"  # every nvcc that torch supports knows it


def commands_for(request: Request, target: Target, written: Callable[[], Commands]) -> Commands:
    """Return an extension's commands for the target. `written` has torch write them."""
    if request.uses_gpu:
        gpus, torch = show_gpus(target), installed_torch(None)
        if not torch.hip:
            os.environ[VARIABLE] = ";".join(_arch_list(request, gpus, torch))
    commands = written()
    numbers = re.findall(r"code=compute_(\d+)(\d)\b", " ".join(step.command for step in commands.compiles))
    ptx = sorted({".".join(number) for number in numbers})
    noted = commands.per_gpu and architectures.torch_chooses(request)
    # Nothing is known of the source, which may well do without a feature that a later minor version has.
    return commands._replace(exact_gpu=True, ptx=ptx if noted else None)


def compiled_for(request: Request, target: Target, torch: Torch) -> str | None:
    """Return the GPUs that nvcc must know, to build the request for the target."""
    if not request.uses_gpu or not target.gpu or torch.hip:
        return target.gpu
    patched = request.spec.get("overrides", {}).get("_get_cuda_arch_flags", ())
    flags = " ".join([*request.spec["extra_cuda_cflags"], *patched])
    if named := re.findall(r"(?<![\w-])--?(?:gencode|generate-code|arch|gpu-architecture)\b[= ]?(native)?", flags):
        return target.gpu if any(named) else _ANY_GPU
    gpus = list(split_gpus(target.within(request.gpu_list).gpu))
    return join_gpus(gpu.removesuffix(PTX) for gpu in _arch_list(request, gpus, torch))


def _arch_list(request: Request, gpus: list[str], torch: Torch) -> list[str]:
    """Return the entries of torch's variable that give the code which torch would run on these GPUs."""
    entries = sorted(request.spec["specific_gpus"], key=lambda entry: (entry.removesuffix(PTX), entry))
    listed = {re.sub(r"[a-z]?(\+PTX)?$", "", entry): entry for entry in entries}  # 9.0a outranks 9.0
    # With no list, torch builds for no newer GPU than it was itself built for, and adds the PTX of the last.
    newest, others = _newest(torch), [gpu for gpu in gpus if gpu not in listed]
    others = [min(gpu, newest, key=capability) if newest and gpu[-1].isdigit() else gpu for gpu in others]
    if others and others[-1][-1].isdigit():
        others[-1] += PTX
    return [*(listed[gpu] for gpu in gpus if gpu in listed), *others]


def _newest(torch: Torch) -> str | None:
    """Return the last of `torch.cuda.get_arch_list()`, without importing torch."""
    header = Path(torch.folder, "include/ATen/cuda/CUDAConfig.h")
    numbers = re.findall(r"code=sm_(\d+)(\d)", header.read_text(errors="replace") if header.exists() else "")
    return max(map(".".join, numbers), key=capability, default=None)


def show_gpus(target: Target) -> list[str]:
    """Make torch report the target's GPUs as this machine's own. Upstream then picks the flags that it would there."""
    import torch

    # With no GPU named, only what has no device code gets built, and any GPU gives the same flags for that.
    gpus = split_gpus(target.gpu) or ["gfx90a" if torch.version.hip else _ANY_GPU]
    versions = [(9, 0) if is_amd(gpu) else capability(gpu) for gpu in gpus]

    def properties(device: int | None = None) -> SimpleNamespace:
        major, minor = versions[device or 0]
        return SimpleNamespace(major=major, minor=minor, gcnArchName=gpus[device or 0], name="")

    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: len(gpus),
        get_device_capability=lambda device=None: versions[device or 0],
        get_device_properties=properties,
        get_arch_list=lambda: [f"sm_{major}{minor}" for major, minor in versions],
    )
    os.environ["PYTORCH_ROCM_ARCH" if torch.version.hip else "TORCH_CUDA_ARCH_LIST"] = ";".join(gpus)
    return gpus
