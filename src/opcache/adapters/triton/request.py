"""The key of a C module. Triton's own changes with paths, and with whether the `file` program is installed."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from opcache.adapters.triton.installed import triton_folder, triton_version
from opcache.environment.packages import python_fields
from opcache.host.memo import read_bytes
from opcache.model.errors import Uncacheable
from opcache.model.request import TRITON_MODULE, Inputs, Request, digest_of

LAUNCHER, WIDE_LAUNCHER = "launcher", "wide_launcher"
DRIVER_MODULES = ("cuda_utils", "hip_utils", WIDE_LAUNCHER)  # all that can be known without running a job
WIDE_MARK = "\n/* The wide launcher. */\n"
_LIBCUDA = ("cuda", "libcuda.so.1")


def spec_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `_build`, as JSON that means the same wherever Triton is installed."""
    root, libraries = triton_folder(), list(arguments.get("libraries") or ())
    folders = [os.path.realpath(folder) for folder in arguments.get("include_dirs") or () if folder]
    flags = list(arguments.get("ccflags") or ())
    foreign = [
        *(folder for folder in folders if not folder.startswith(root + "/")),
        *(library for library in libraries if library not in _LIBCUDA),
        *(flag for flag in flags if "/" in flag or "native" in flag),
    ]
    if foreign or arguments.get("language", "c") != "c":
        raise Uncacheable(f"it is built with {foreign[0] if foreign else 'C++'}, unlike Triton's own modules")
    return {
        "name": arguments["name"],
        "source": read_bytes(arguments["src"]).decode(errors="surrogateescape"),
        "include_dirs": [os.path.relpath(folder, root) for folder in folders],
        "libraries": libraries,
        "ccflags": flags,
    }


def request_for(spec: Mapping[str, Any], node_folder: str | None) -> Request:
    """Triton's headers count as its toolchain, for which its version stands: an image may have left them out."""
    source, name = spec["source"], spec["name"]
    if "PyInit___triton_launcher" in source:  # 2.x names the file after the first kernel to need it
        name = WIDE_LAUNCHER if source.endswith(WIDE_MARK) else LAUNCHER
    hip = re.search(r'"(/[^"\n]*libamdhip64[^"\n]*)"', source)
    fields = {
        **python_fields(),
        "triton": triton_version(),
        "libraries": " ".join(spec["libraries"]),
        "flags": " ".join([*spec["ccflags"], *(f"-I{folder}" for folder in spec["include_dirs"])]),
        "the HIP runtime at": hip[1] if hip else "",
        "C source": digest_of(source.encode(errors="surrogateescape")),
    }
    inputs = Inputs(TRITON_MODULE, name, {field: value for field, value in fields.items() if value}, {})
    return Request(inputs, inputs.key(), {**spec, "variables": {}}, {}, False)


def owns(request: Request, path: str) -> bool:
    return False
