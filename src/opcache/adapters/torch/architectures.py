"""The GPUs for which torch compiles an extension: those in TORCH_CUDA_ARCH_LIST, or else the node's."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from opcache.environment.arch_list import VARIABLE, listed
from opcache.model.request import Request
from opcache.model.target import PTX, is_gpu


def spec_entries() -> dict[str, Any]:
    """Return the entries for the spec of an extension that has device code."""
    return {"specific_gpus": sorted({gpu for gpu in listed() if gpu[0].isdigit()})}


def key_fields(spec: Mapping[str, Any]) -> dict[str, str]:
    """Return the fields for its key. An empty one is left out."""
    # Code for sm_90a is other code than for sm_90, and only this variable tells which a job wants.
    gpus = {gpu.removesuffix(PTX) for gpu in spec["specific_gpus"]}
    return {VARIABLE: ";".join(sorted(gpu for gpu in gpus if not gpu[-1:].isdigit()))}


def completed(request: Request) -> Request:
    """Return the request with its list of GPUs, and with the variable that a miss's command must repeat."""
    spec = request.spec
    recorded, plain = spec.get("specific_gpus", ()), list(filter(_is_plain, spec_entries()["specific_gpus"]))
    if request.uses_gpu and plain and not any(map(_is_plain, recorded)):
        # A recipe may not record the list. The job then most likely has this process's, which changes no key.
        spec = {**spec, "specific_gpus": sorted([*recorded, *plain])}
        request = request._replace(spec=spec)
    if not (request.uses_gpu and spec.get("specific_gpus")):
        return request
    if torch_chooses(request):
        gpus = [gpu for gpu in spec["specific_gpus"] if gpu[:1].isdigit() and is_gpu(gpu.removesuffix(PTX))]
        request = request._replace(gpu_list=gpus)
    if os.environ.get(VARIABLE):
        request = request._replace(spec={**spec, "shaped_by": {**spec["shaped_by"], VARIABLE: os.environ[VARIABLE]}})
    return request


def _is_plain(entry: str) -> bool:
    return entry.removesuffix(PTX)[-1:].isdigit()


def torch_chooses(request: Request) -> bool:
    """Return False if torch names no GPU to nvcc, as when any flag contains "arch", or if the job chooses for it."""
    patched = "_get_cuda_arch_flags" in request.spec.get("overrides", {})
    return not (patched or "rocm" in request.inputs.fields or "arch" in " ".join(request.spec["extra_cuda_cflags"]))
