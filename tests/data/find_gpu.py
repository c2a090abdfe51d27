"""Print, as JSON, the first visible NVIDIA GPU, or fail. It uses none of opcache's code, which is under test."""

import ctypes
import json
import sys

try:
    ctypes.CDLL("libcuda.so.1")
except OSError as error:
    sys.exit(f"there is no NVIDIA driver: {error}")

import torch

if not torch.version.cuda or not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no NVIDIA GPU")
if (torch.arange(4, device="cuda") * 2).sum().item() != 12:  # a stand-in runs nothing
    sys.exit("the GPU does not compute")
print(
    json.dumps(
        {"name": torch.cuda.get_device_name(), "capability": "{}.{}".format(*torch.cuda.get_device_capability())}
    )
)
