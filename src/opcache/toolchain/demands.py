"""What the installed torch demands of a toolchain."""

from __future__ import annotations

import os
import re
import sysconfig
from pathlib import Path

from opcache.environment.torch import Torch
from opcache.toolchain.parts import Demands

_SMALL_HEADERS = ("c10/util/C++17.h", "c10/util/ArrayRef.h")


def demands_of(torch: Torch) -> Demands:
    builder = Path(torch.folder, "utils/cpp_extension.py")
    code = builder.read_text(errors="replace") if builder.exists() else ""
    standard = re.search(r"""-fPIC['"], ['"]-std=(c\+\+\d+)""", code)
    include = f"{torch.folder}/include"
    return Demands(
        standard[1] if standard else "c++17",
        (include, sysconfig.get_path("include", scheme="posix_prefix")),
        tuple(header for header in _SMALL_HEADERS if os.path.exists(f"{include}/{header}")),
        torch.cuda,
        torch.hip,
    )
