"""Fake a GPU for the modules that a replay imports, because they often query one while they load.

A figure here may differ from the real GPU's. A kernel that reads it then gets another key, so the job misses.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from opcache.adapters.triton.calls import target_of
from opcache.adapters.triton.compat import lookup, rebind
from opcache.model.target import capability, is_amd

_MULTIPROCESSORS, _REGISTERS, _MEMORY = 108, 65536, 80 * 2**30  # an A100's
# The most shared memory for a block, in KiB, from the CUDA programming guide. Other NVIDIA GPUs have 99.
_SHARED = {"7.0": 96, "7.5": 64, "8.0": 163, "8.7": 163, "9.0": 227, "10.0": 227, "10.3": 227, "11.0": 227}


def show_to_triton(gpu: str) -> None:
    driver = sys.modules["triton.runtime.driver"].driver
    if "set_active" in vars(type(driver)):
        target = target_of(gpu)
        properties = {
            "max_shared_mem": _shared_memory(gpu),
            "multiprocessor_count": _MULTIPROCESSORS,
            "max_num_regs": _REGISTERS,
            "warpSize": getattr(target, "warp_size", 32),
        }
        methods = _answering(
            get_current_target=target, get_current_device=0, get_current_stream=0, get_benchmarker=None
        )
        utils = SimpleNamespace(**_answering(get_device_properties=properties))
        driver.set_active(SimpleNamespace(utils=utils, get_active_torch_device=_torch_device, **methods))
    make_stub = lookup("make_stub", "triton.compiler.compiler")
    if make_stub:  # 2.x builds the launcher inside `compile`
        rebind("make_stub", make_stub, lambda *_, **__: None)


def show_to_torch(gpu: str) -> None:
    try:
        import torch
    except ImportError:
        return
    major, minor = (int(gpu[3:-2]), int(gpu[-2], 16)) if is_amd(gpu) else capability(gpu)
    properties = SimpleNamespace(
        name="opcache's stand-in",
        major=major,
        minor=minor,
        gcnArchName=gpu,
        multi_processor_count=_MULTIPROCESSORS,
        regs_per_multiprocessor=_REGISTERS,
        total_memory=_MEMORY,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=_shared_memory(gpu),
        warp_size=getattr(target_of(gpu), "warp_size", 32),
    )
    answers = _answering(
        is_available=True,
        device_count=1,
        current_device=0,
        is_bf16_supported=major >= 8,
        get_device_name=properties.name,
        get_device_capability=(major, minor),
        get_device_properties=properties,
    )
    vars(torch.cuda).update(answers)


def _torch_device() -> Any:
    import torch

    return torch.device("cuda", 0)


def _shared_memory(gpu: str) -> int:
    return 1024 * (64 if is_amd(gpu) else _SHARED.get(gpu, 99))


def _answering(**answers: Any) -> dict[str, Callable[..., Any]]:
    """Return, for each name, a function that takes any arguments and gives this answer."""
    return {name: lambda *_, _answer=answer, **__: _answer for name, answer in answers.items()}
