"""The modules that every job of the installed Triton needs, as Triton itself would ask for them."""

from __future__ import annotations

import inspect
import os
import sys
from contextlib import suppress
from typing import Any

from opcache.adapters.triton import wide
from opcache.adapters.triton.compat import backend_namespaces, build_function, lookup, rebind
from opcache.adapters.triton.installed import installation_fact, triton_folder
from opcache.adapters.triton.request import spec_of
from opcache.host import process
from opcache.model.errors import OpcacheError
from opcache.model.version import __version__


def driver_modules(amd: bool, node_folder: str | None) -> list[dict[str, Any]]:
    """Return the spec of `hip_utils`; or of `cuda_utils`, and of the wide launcher if this Triton has a use for one."""

    def ask() -> list[dict[str, Any]]:
        try:
            return list(process.ask(__name__, "amd" if amd else "nvidia"))
        except process.NoAnswer as error:
            raise OpcacheError(f"cannot get the driver module of the Triton in {triton_folder()}: {error}") from None

    # hip_utils holds the path of the HIP runtime, which is none of Triton's files.
    return ask() if amd else installation_fact(node_folder, f"driver modules {__version__}", ask)


class _Asked(BaseException):
    """Ends Triton's flow where it would compile."""


class _EmptyCache:
    def get_file(self, name: str) -> None:
        return None


def main(vendor: str) -> None:
    if vendor == "amd" and "TRITON_LIBHIP_PATH" not in os.environ:
        with suppress(ImportError):
            import torch  # noqa: F401  # in a job, Triton takes the HIP runtime that torch has loaded
    import triton  # noqa: F401

    build, specs = build_function(), []

    def capture(*args: Any, **kwargs: Any) -> None:
        specs.append(spec_of(inspect.signature(build).bind(*args, **kwargs).arguments))
        raise _Asked

    rebind("_build", build, capture)
    rebind("get_cache_manager", lookup("get_cache_manager", "triton.runtime.cache"), lambda _: _EmptyCache())
    driver = backend_namespaces("driver").get(vendor) or vars(sys.modules["triton.runtime.driver"])
    driver["library_dirs"] = list  # it would look for the GPU's driver
    with suppress(_Asked):
        driver["HIPUtils" if vendor == "amd" else "CudaUtils"]()
    if vendor == "nvidia" and "make_launcher" in driver:
        specs.append({**specs[0], "name": "__triton_launcher", "source": wide.source(driver["make_launcher"])})
    process.answer(specs)
