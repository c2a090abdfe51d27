"""Import this first to let real Triton compile and "launch" on CPU tensors, as if on the GPU in STAND_IN_GPUS.

For NVIDIA, Triton's own driver and launchers run, against libcuda.c. For AMD, the driver itself is a stand-in.
"""

import contextlib
import ctypes
import os
from unittest import mock

import torch
import triton

GPU = os.environ["STAND_IN_GPUS"]


def launches():
    return ctypes.c_uint64.in_dll(ctypes.CDLL("libcuda.so.1"), "launches").value


torch.cuda.device = lambda _: contextlib.nullcontext()
torch.cuda.get_device_name = lambda _=None: os.environ.get("STAND_IN_MODEL", "Stand-in")
if GPU.startswith("gfx"):
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("hip", GPU, 64))
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 2**16}
    driver.utils.load_binary.return_value = (1, 1, 0, 0, 2048)
    triton.runtime.driver.set_active(driver)
else:
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0  # each is a function of its own, as Dynamo demands
    torch.cuda.set_device = lambda _: None
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch.cuda.get_device_capability = lambda _=None: tuple(map(int, GPU.split(".")))
    if hasattr(triton.JITFunction, "_conclude_device_type"):  # 2.x looks at the tensors
        triton.JITFunction._conclude_device_type = lambda *_: "cuda"
