"""What a job's TORCH_CUDA_ARCH_LIST adds to an extension's request."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from opcache.model.request import Request


def spec_entries() -> dict[str, Any]:
    """Return the entries for the spec of an extension that has device code."""
    # Code for sm_90a is other code than for sm_90, and only this variable tells which a job wants.
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").replace("+PTX", "").split()
    return {"specific_gpus": sorted({gpu for gpu in listed if gpu[0].isdigit() and not gpu[-1].isdigit()})}


def key_fields(spec: Mapping[str, Any]) -> dict[str, str]:
    """Return the fields for its key. An empty one is left out."""
    return {"TORCH_CUDA_ARCH_LIST": ";".join(spec["specific_gpus"])}


def completed(request: Request) -> Request:
    """Return the request with the variable that a miss's command must repeat, if any."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST")
    if not (listed and request.spec.get("specific_gpus")):
        return request
    shaped_by = {**request.spec["shaped_by"], "TORCH_CUDA_ARCH_LIST": listed}
    return request._replace(spec={**request.spec, "shaped_by": shaped_by})
