"""Triton's three kinds of request: a C module, a kernel, and an autotuner's timings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opcache.adapters.protocol import Bundling, Fill, Kind, Made, Task
from opcache.adapters.triton import replay, request, tables
from opcache.adapters.triton.installed import triton_version
from opcache.adapters.triton.request import AUTOTUNE, DRIVER_MODULES, KERNEL, LAUNCHER, MODULE, NAME, TIMINGS
from opcache.model.difference import Wording
from opcache.model.errors import Uncacheable
from opcache.model.goal import OPS, Entry
from opcache.model.node import Node
from opcache.model.request import Request
from opcache.model.target import Target, join_gpus

if TYPE_CHECKING:
    from opcache.adapters.protocol import Done, Producer

_WITH_A_GPU = "on a machine with a C compiler and this GPU (--save-recipe lets other machines build it after that)"
_PHRASES = {
    "triton hash": "built from another source, or with other options or alignments",
    "called functions": "built from another version of a function that it calls",
    "helpers": "built from another version of a Python helper that it calls, or under another Python",
    "linked libraries": "built with another version of a library in extern_libs",
    "C source": "built from another source, or for another signature",
}


class _OfTriton(Kind):
    needs_folder, shown_fields = True, ("triton", "gpu", "gpu model")
    wording = Wording(_PHRASES, sums=["triton hash", "C source"])

    def fill(self, request: Request, node: Node) -> Fill:
        gpu = request.spec.get("gpu") or join_gpus(node.gpus() or ()) or ("gfx90a" if "hip" in request.name else None)
        return (
            Fill([NAME], gpu) if self.name == MODULE and request.name in DRIVER_MODULES else Fill([], gpu, _WITH_A_GPU)
        )

    def target_of(self, request: Request) -> Target:
        return Target(gpu=request.spec.get("gpu"))  # only a kernel has one

    def is_native(self, request: Request) -> bool:
        return False


class Module(_OfTriton):
    name, noun = MODULE, "Triton module"
    least_mode, is_made_by_library, is_code = "missing", False, True
    bundling, kept_in, table = Bundling.ALONG, None, tables.Launchers()

    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        return request.for_module(spec)

    def entry(self, request: Request, files: Mapping[str, bytes], node_folder: str | None) -> Entry | None:
        if request.name in DRIVER_MODULES:
            return OPS, NAME
        kept = {name: request.spec[name] for name in ("source", "include_dirs", "libraries", "ccflags")}
        return (tables.Launchers.name, {"triton": triton_version(), **kept}) if request.name == LAUNCHER else None

    def producer(self) -> Producer:
        from opcache.adapters.triton import build

        return build


class Kernel(_OfTriton):
    name, noun = KERNEL, "Triton kernel"
    least_mode, is_made_by_library, is_code = "kernels", True, True
    bundling, kept_in, table = Bundling.LEADS, "triton", tables.Kernels()

    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        """Only importing the kernel's module gives its key. So the spec holds the inputs, and a replay checks them."""
        return request.for_kernel(spec)

    def entry(self, request: Request, files: Mapping[str, bytes], node_folder: str | None) -> Entry:
        try:
            return tables.Kernels.name, request.spec["describe"]()
        except Uncacheable as error:
            return tables.Kernels.name, {"name": request.name, "gpu": request.spec["gpu"], "skipped": str(error)}

    def producer(self) -> Producer:
        return replay


class Timings(_OfTriton):
    name, noun = AUTOTUNE, "timings"
    least_mode, is_made_by_library, is_code = "never", True, False
    bundling, kept_in, table = Bundling.ALONG, None, tables.Timings()

    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        return request.for_timings(spec)

    def entry(self, request: Request, files: Mapping[str, bytes], node_folder: str | None) -> Entry | None:
        return (tables.Timings.name, {**request.spec, "timings": files[TIMINGS].decode()}) if files else None

    def producer(self) -> Producer:
        return self

    def tasks(self, requests: Sequence[Request], scratch: str, slots: int, node_folder: str, done: Done) -> list[Task]:
        """A recipe holds the timings themselves, so there is nothing to run."""
        for index, one in enumerate(requests):
            done(index, Made({TIMINGS: one.spec["timings"].encode()}, TIMINGS, 0))
        return []
