"""Make torch, in a worker, choose the flags that it would choose on the target's GPUs."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import SimpleNamespace

from opcache.adapters.protocol import Commands
from opcache.model.request import Request
from opcache.model.target import Target, capability, is_amd, split_gpus


def commands_for(request: Request, target: Target, written: Callable[[], Commands]) -> Commands:
    """Return an extension's commands for the target. `written` has torch write them."""
    if request.uses_gpu:
        gpus = show_gpus(target)
        specific = {gpu[:-1]: gpu for gpu in request.spec["specific_gpus"]}
        os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(specific.get(gpu, gpu) for gpu in gpus)
    # Nothing is known of the source, which may well do without a feature that a later minor version has.
    return written()._replace(exact_gpu=True)


def show_gpus(target: Target) -> list[str]:
    """Make torch report the target's GPUs as this machine's own. Upstream then picks the flags that it would there."""
    import torch

    # With no GPU named, only what has no device code gets built, and any GPU gives the same flags for that.
    gpus = split_gpus(target.gpu) or ["gfx90a" if torch.version.hip else "8.0"]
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
