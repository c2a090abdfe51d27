"""Import this first to make torch report the GPU in STAND_IN_GPUS. It shares no code with opcache's own stand-in."""

import os
from unittest import mock

import torch

major, minor = map(int, os.environ["STAND_IN_GPUS"].split("."))
for name, value in {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "is_bf16_supported": major >= 8,
    "get_device_capability": (major, minor),
    "get_device_name": "Stand-in GPU",
    "get_device_properties": mock.Mock(major=major, minor=minor),
    "get_arch_list": [f"sm_{major}{minor}"],
}.items():
    setattr(torch.cuda, name, mock.Mock(return_value=value))
