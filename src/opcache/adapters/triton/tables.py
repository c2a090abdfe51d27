"""The `[[launcher]]`, `[[kernel]]` and `[[timings]]` tables of a recipe."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opcache.adapters.protocol import GpuNeed, Scope, Table
from opcache.adapters.tables import checked, parsed_json
from opcache.adapters.triton import replay, request
from opcache.adapters.triton.installed import triton_version
from opcache.adapters.triton.request import AUTOTUNE, KERNEL, LAUNCHER, MODULE
from opcache.model.errors import UsageError
from opcache.model.goal import LOADED, BuildGoal
from opcache.model.target import Target, is_amd, split_gpus
from opcache.model.text import count


class _OfTriton(Table):
    verbatim = ("arguments", "fields", "timings")

    def checked(self, entry: Mapping[str, Any], where: str) -> dict[str, Any]:
        complete = checked(entry, self.keys, where)
        for name in {"arguments", "timings"} & entry.keys():
            parsed_json(entry, name, where)
        return complete

    def folders(self, entry: Mapping[str, Any]) -> Iterable[str]:
        return []

    def gpu_need(self, entry: Mapping[str, Any], node_folder: str | None) -> GpuNeed:
        return GpuNeed.ANY if self.name == Kernels.name else GpuNeed.NONE


class Launchers(_OfTriton):
    name = "launcher"
    keys = {"triton": str, "source": str, "include_dirs": [], "libraries": [], "ccflags": []}

    def goals(self, entries: Sequence[Mapping[str, Any]], recipe: str | None, scope: Scope) -> Iterator[BuildGoal]:
        for entry in entries:
            if reason := _other_release(entry["triton"]):
                yield BuildGoal.without_request(MODULE, LAUNCHER, Target(), recipe or LOADED, reason)
            else:
                yield BuildGoal(request.for_module({**entry, "name": LAUNCHER}), [Target()], recipe or LOADED)


class Kernels(_OfTriton):
    name = "kernel"
    keys = {"name": str, "triton": "", "gpu": "", "path": "", "variables": {}, "arguments": "{}", "skipped": ""}

    def checked(self, entry: Mapping[str, Any], where: str) -> dict[str, Any]:
        complete = super().checked(entry, where)
        if complete["skipped"]:
            return complete
        arguments = parsed_json(complete, "arguments", where)
        present = {*filter(entry.get, ("triton", "gpu")), *(arguments if isinstance(arguments, dict) else ())}
        for name in ("triton", "gpu", "signature", "constants", "attrs", "options"):
            if name not in present:
                only = "Only `opcache warm --save-recipe` can write a kernel's entry."
                raise UsageError(f"{where} lacks its {name}. {only}")
        for name in complete["variables"]:
            if not name.isidentifier():
                raise UsageError(f"{where}: {name!r} is no variable's name")
        return complete

    def goals(self, entries: Sequence[Mapping[str, Any]], recipe: str | None, scope: Scope) -> Iterator[BuildGoal]:
        why, gpus = recipe or LOADED, list(dict.fromkeys(one for gpu in scope.real_gpus for one in split_gpus(gpu)))

        def skipped(entry: Mapping[str, Any], gpu: str | None, reason: str) -> BuildGoal:
            return BuildGoal.without_request(KERNEL, entry["name"].rpartition(":")[2], Target(gpu=gpu), why, reason)

        if kernels := sum(not entry["skipped"] for entry in entries):
            scope.say(f"importing the modules of {count(kernels, 'kernel')}")
        specs: list[dict[str, Any]] = []
        for entry in entries:
            if reason := entry["skipped"] or _other_release(entry["triton"]) or (None if gpus else "no GPU is named"):
                yield skipped(entry, None, reason)
            for gpu in [] if reason else gpus:
                if is_amd(gpu) == is_amd(entry["gpu"]):
                    specs.append({"entry": entry, "gpu": gpu})
                else:
                    yield skipped(
                        entry, gpu, "it was recorded on another vendor's GPU, for which Triton specialises it"
                    )
        for spec, answer in zip(specs, replay.inputs_of(specs, scope)):
            if "inputs" in answer:
                yield BuildGoal(
                    request.for_kernel({**spec, "inputs": answer["inputs"]}), [Target(gpu=spec["gpu"])], why
                )
            else:
                unbuilt = skipped(spec["entry"], spec["gpu"], answer.get("skipped") or answer["error"])
                yield replace(unbuilt, failed="error" in answer)


class Timings(_OfTriton):
    name = "timings"
    keys = {"name": str, "fields": dict, "timings": str}

    def goals(self, entries: Sequence[Mapping[str, Any]], recipe: str | None, scope: Scope) -> Iterator[BuildGoal]:
        for entry in entries:
            if reason := _other_release(entry["fields"].get("triton", "")):
                yield BuildGoal.without_request(AUTOTUNE, entry["name"], Target(), recipe or LOADED, reason)
            else:
                why = f"{recipe or LOADED}: timings on {entry['fields'].get('gpu model')}"
                yield BuildGoal(request.for_timings(entry), [Target()], why)


def _other_release(recorded: str) -> str | None:
    """Return why an entry of that release of Triton is of no use here, or None."""
    here = triton_version()
    return None if recorded == here else f"it was recorded with Triton {recorded}, and this is {here}: record it again"
