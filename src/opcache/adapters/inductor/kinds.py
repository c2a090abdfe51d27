"""Inductor's kinds of request, and the `[[inductor]]` table, by which a recipe names their builds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opcache.adapters import tables
from opcache.adapters.inductor import level
from opcache.adapters.inductor.request import CPU, GPU, GRAPH, KERNEL, MARK, TIMINGS, TRACE, changed, request_for
from opcache.adapters.protocol import Bundling, Fill, GpuNeed, Kind, Scope, Table, Task
from opcache.environment.torch import torch_if_any
from opcache.model.difference import Wording
from opcache.model.errors import UsageError
from opcache.model.goal import LOADED, BuildGoal, Entry
from opcache.model.node import Node
from opcache.model.request import Request
from opcache.model.target import Target, split_gpus

if TYPE_CHECKING:
    from opcache.adapters.protocol import Done, Producer

_BY_THE_JOB = "only running the job makes it: opcache warm -- COMMAND"
_PHRASES = {
    "torch's key": "built with other constants, strides, autocast or grad mode, or another release of Triton",
    "operations": "built from other operations: the model's code, or the path through it, has changed",
    "Inductor's settings": "built with other settings of Inductor",
    "custom operators": "built for a custom operator with another schema, or with outputs of another shape or dtype",
    "custom lowerings": "built with another version of a file that adds a lowering, pattern or pass to Inductor",
    "C++ source": "built from another source",
    "what is timed": "measured for another operation or other candidates",
}
_WORD_LISTS = ("inputs", "changed settings", "backend switches", "flags", "Triton's variables")


class _Builds(Table):
    name, keys, verbatim = "inductor", {"kind": str, "name": str, "fields": dict}, ("name", "fields")

    def checked(self, entry: Mapping[str, Any], where: str) -> dict[str, Any]:
        complete = tables.checked(entry, self.keys, where)
        if complete["kind"] not in (kinds := (GRAPH, TRACE, KERNEL, TIMINGS)):
            raise UsageError(f"{where}: kind must be one of {', '.join(kinds)}")
        if len(complete["name"].encode(errors="replace")) > 120 or not complete["name"].isascii():
            raise UsageError(f"{where}: its name is none that `opcache warm --save-recipe` writes")
        return complete

    def folders(self, entry: Mapping[str, Any]) -> Iterable[str]:
        return ()

    def gpu_need(self, entry: Mapping[str, Any], node_folder: str | None) -> GpuNeed:
        return GpuNeed.NONE

    def goals(self, entries: Sequence[Mapping[str, Any]], recipe: str | None, scope: Scope) -> Iterator[BuildGoal]:
        """Yield what the job needs in this environment, on the scope's hardware. Not all of that may be recorded."""
        requests = [changed(request_for(one), torch_if_any(scope.node_folder).fields()) for one in entries]
        if scope.cpus_are_chosen:
            requests = _for_each(requests, CPU, scope.cpus)
        if gpus := [one for gpu in scope.real_gpus for one in split_gpus(gpu)]:
            requests = _for_each(requests, GPU, [gpu.removesuffix("a") if "." in gpu else gpu for gpu in gpus])
        for request in requests:
            yield BuildGoal(request, [_target_of(request)], recipe or LOADED, unbuildable=_BY_THE_JOB)


def _for_each(requests: Sequence[Request], field: str, wanted: Sequence[str]) -> list[Request]:
    """Return the requests that were recorded for the wanted hardware.

    For hardware that the job was not recorded on, return its code with that hardware in the key. No store has those,
    so each is reported as missing, with the hardware that it differs in.
    """
    chosen = [request for request in requests if field not in request.inputs.fields]
    bound = [request for request in requests if field in request.inputs.fields]
    for one in wanted:
        values = {request.inputs.fields[field] for request in bound}
        fitting = {value for value in values if (level.is_meant_by(one, value) if field == CPU else one == value)}
        same = [request for request in bound if request.inputs.fields[field] in (fitting or {min(values)})]
        chosen += same if fitting else [changed(other, {field: one}) for other in same if other.kind in (GRAPH, KERNEL)]
    return chosen


def _target_of(request: Request) -> Target:
    fields = request.inputs.fields
    return Target(fields.get(CPU), fields.get(GPU))


class _OfInductor(Kind):
    is_made_by_library, kept_in, needs_folder = True, None, False
    shown_fields, table = ("torch", CPU, "thread count", "gpu model"), _Builds()
    wording = Wording(_PHRASES, ("torch's key", "Inductor's settings"), word_lists=_WORD_LISTS, family_mark=MARK)

    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        return request_for(spec)

    def entry(self, request: Request, files: Mapping[str, bytes], node_folder: str | None) -> Entry:
        return _Builds.name, {"kind": request.kind, "name": request.name, "fields": dict(request.inputs.fields)}

    def fill(self, request: Request, node: Node) -> Fill:
        needs = [
            words for field, words in ((CPU, "a C++ compiler"), (GPU, "this GPU")) if field in request.inputs.fields
        ]
        return Fill(
            [], None, f"by running the job, on a machine with {' and '.join(needs or ['this accelerator'])}", True
        )

    def target_of(self, request: Request) -> Target:
        return _target_of(request)

    def is_native(self, request: Request) -> bool:
        return False  # its key has the CPU's features

    def producer(self) -> Producer:
        return self

    def tasks(self, requests: Sequence[Request], scratch: str, slots: int, node_folder: str, done: Done) -> list[Task]:
        for index in range(len(requests)):
            done(index, _BY_THE_JOB)
        return []


class Graph(_OfInductor):
    name, noun = GRAPH, "graph"
    least_mode, is_code, bundling = "kernels", True, Bundling.LEADS


class Trace(_OfInductor):
    name, noun = TRACE, "trace"
    least_mode, is_code, bundling = "never", False, Bundling.LEADS


class Kernel(_OfInductor):
    name, noun = KERNEL, "Inductor kernel"
    least_mode, is_code, bundling = "kernels", True, Bundling.LEADS


class Timings(_OfInductor):
    name, noun = TIMINGS, "timings"
    least_mode, is_code, bundling = "never", False, Bundling.ALONG
