"""Make Triton's requests from their specs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from opcache.adapters.triton.installed import triton_folder, triton_version
from opcache.environment.packages import python_fields
from opcache.host.memo import read_bytes
from opcache.model.errors import Uncacheable
from opcache.model.request import Inputs, Request, digest_of

MODULE, KERNEL, AUTOTUNE = "triton-module", "triton-kernel", "triton-autotune"
NAME = "triton"  # as in `warm triton`
TIMINGS = "timings.json"
LAUNCHER, WIDE_LAUNCHER = "launcher", "wide_launcher"
DRIVER_MODULES = ("cuda_utils", "hip_utils", WIDE_LAUNCHER)  # all that can be known without running a job
WIDE_MARK = "\n/* The wide launcher. */\n"
_LIBCUDA = ("cuda", "libcuda.so.1")


def spec_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `_build`, as JSON that means the same wherever Triton is installed."""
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


def for_module(spec: Mapping[str, Any]) -> Request:
    """Return the request for a C module. Triton's own key changes with paths, and with whether `file` is installed.

    Triton's version stands for its headers, since an image may have left those out.
    """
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
    inputs = Inputs(MODULE, name, {field: value for field, value in fields.items() if value}, {})
    return Request(inputs, inputs.key(), spec, {}, False)


def for_kernel(spec: Mapping[str, Any]) -> Request:
    inputs = Inputs(*spec["inputs"])
    return Request(inputs, inputs.key(), spec, {}, True)


def for_timings(spec: Mapping[str, Any]) -> Request:
    inputs = Inputs(AUTOTUNE, spec["name"], spec["fields"], {})
    return Request(inputs, inputs.key(), spec, {}, False)
