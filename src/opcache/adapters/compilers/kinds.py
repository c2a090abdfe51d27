"""A run of a tool, and what tools have answered, as kinds of request and as the `[[run]]` and `[[tools]]` tables."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opcache.adapters import tables
from opcache.adapters.compilers.request import FLAGS, request_for
from opcache.adapters.protocol import Bundling, Fill, GpuNeed, Kind, Made, Scope, Table, Task
from opcache.host.programs import CXX, NVCC, C
from opcache.model.difference import Wording
from opcache.model.errors import Uncacheable, UsageError
from opcache.model.goal import LOADED, BuildGoal, Entry
from opcache.model.node import Node
from opcache.model.request import Inputs, Request, digest_of
from opcache.model.target import Target
from opcache.native import answers, runs

if TYPE_CHECKING:
    from opcache.adapters.protocol import Done, Producer


class _Runs(Table):
    name, verbatim = "run", ("generated_base64",)
    keys = {
        "name": str,
        "results": list,
        "folder": "",
        "steps": {},
        "environment": {},
        "generated": {},
        "generated_base64": {},
    }

    def checked(self, entry: Mapping[str, Any], where: str) -> dict[str, Any]:
        lists = {name: entry.get(name, {}) for name in ("steps", "environment")}
        complete = {**tables.checked({**entry, **{name: {} for name in lists}}, self.keys, where), **lists}
        for name, table in lists.items():
            if not isinstance(table, dict):
                raise UsageError(f"{where}: {name} must be a table of lists of strings")
            for key, words in table.items():
                tables.require_type(words, list, f"{where}: {name}: {key}")
        for output, words in lists["steps"].items():
            if not re.fullmatch(r"output-\d+(\.\w+)?", output) or words[:1] not in ([C], [CXX], [NVCC]):
                raise UsageError(f"{where}: a step is named like output-0000.o, and starts with {C}, {CXX} or {NVCC}")
        if not (complete["results"] and lists["steps"].keys() >= set(complete["results"])):
            raise UsageError(f"{where}: results must name one or more of its steps")
        if wrong := [name for name, parts in lists["environment"].items() if name not in runs.VARIABLES or not parts]:
            raise UsageError(f"{where}: environment cannot set {wrong[0]}")
        if not all(
            re.fullmatch(r"([\w+/]{4})*([\w+/]{2}[\w+/=]=)?", one) for one in complete["generated_base64"].values()
        ):
            raise UsageError(f"{where}: generated_base64 must hold Base64")
        return complete

    def folders(self, entry: Mapping[str, Any]) -> Iterable[str]:
        inputs = (os.path.dirname(word) for words in entry["steps"].values() for word in words if word.startswith("/"))
        return [folder for folder in (*runs.folders_in(entry["steps"]), *inputs) if folder.startswith("/")]

    def gpu_need(self, entry: Mapping[str, Any], node_folder: str | None) -> GpuNeed:
        return GpuNeed.NONE

    def goals(self, entries: Sequence[Mapping[str, Any]], recipe: str | None, scope: Scope) -> Iterator[BuildGoal]:
        from opcache.adapters.compilers.entry import spec_of

        why, here = recipe or LOADED, os.path.dirname(os.path.abspath(recipe or "recipe"))
        for entry in entries:
            try:
                request = request_for(spec_of(entry, here, scope.node_folder), scope.node_folder)
            except (Uncacheable, OSError) as error:
                reason = f"{error.filename} cannot be read: {error.strerror}" if isinstance(error, OSError) else error
                yield replace(
                    BuildGoal.without_request(runs.KIND, entry["name"], Target(), why, str(reason)), failed=True
                )
            else:
                cpus = scope.cpus if Run().is_native(request) else [None]
                yield BuildGoal(request, [Target(cpu) for cpu in cpus], why)


class Run(Kind):
    name, noun = runs.KIND, "run of a compiler"
    least_mode, is_made_by_library, is_code = "kernels", False, True
    bundling, kept_in, needs_folder = Bundling.LEADS, None, False
    shown_fields, table = ("gpu", "torch"), _Runs()
    wording = Wording(sums=("gpu", "results"), word_lists=(FLAGS,))

    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        return request_for(spec, node_folder)

    def entry(self, request: Request, files: Mapping[str, bytes], node_folder: str | None) -> Entry:
        from opcache.adapters.compilers.entry import entry_of  # a hit has no use for it

        return _Runs.name, entry_of(request, node_folder)

    def fill(self, request: Request, node: Node) -> Fill:
        return Fill([], None)

    def target_of(self, request: Request) -> Target | None:
        return None if self.is_native(request) else Target()

    def is_native(self, request: Request) -> bool:
        return any("=native" in value for value in request.inputs.fields.values())

    def producer(self) -> Producer:
        from opcache.adapters.compilers import build

        return build


class _Tools(Table):
    name, keys, verbatim = answers.TABLE, {"answers": str, "command": "", "script": ""}, ("answers",)

    def checked(self, entry: Mapping[str, Any], where: str) -> dict[str, Any]:
        complete = tables.checked(entry, self.keys, where)
        try:
            answers.Answers.from_json(tables.parsed_json(entry, "answers", where))
        except ValueError as error:
            raise UsageError(f"{where}: answers: {error}") from None
        return complete

    def folders(self, entry: Mapping[str, Any]) -> Iterable[str]:
        return ()

    def gpu_need(self, entry: Mapping[str, Any], node_folder: str | None) -> GpuNeed:
        return GpuNeed.NONE

    def goals(self, entries: Sequence[Mapping[str, Any]], recipe: str | None, scope: Scope) -> Iterator[BuildGoal]:
        for entry in entries:
            for name, whom in answers.names_for(entry, scope.node_folder).items():
                request = ToolAnswers().request_for({"name": name, "answers": entry["answers"]}, scope.node_folder)
                yield BuildGoal(request, [Target()], f"for {whom}")


class ToolAnswers(Kind):
    name, noun = answers.KIND, "answers of tools"
    least_mode, is_made_by_library, is_code = "never", True, False
    bundling, kept_in, needs_folder = Bundling.NEVER, None, False
    shown_fields, wording, table = ("tools",), Wording(), _Tools()

    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        raw = answers.Answers.from_json(json.loads(spec["answers"])).to_json()
        sources = {answers.FILE: digest_of(json.dumps(raw).encode())}
        inputs = Inputs(answers.KIND, spec["name"], {"tools": " ".join(raw["tools"])}, sources)
        spec = {**spec, "answers": json.dumps(raw), "shown": f"answers of {', '.join(raw['tools'])}"}
        return Request(inputs, inputs.key(), spec, {answers.FILE: "the answers"}, False)

    def entry(self, request: Request, files: Mapping[str, bytes], node_folder: str | None) -> None:
        """A recording makes one entry of all that its processes were told, when the job has ended."""

    def fill(self, request: Request, node: Node) -> Fill:
        return Fill([], None)

    def target_of(self, request: Request) -> Target:
        return Target()

    def is_native(self, request: Request) -> bool:
        return False

    def producer(self) -> Producer:
        return self

    def tasks(self, requests: Sequence[Request], scratch: str, slots: int, node_folder: str, done: Done) -> list[Task]:
        """A recipe holds the answers themselves, so there is nothing to run."""
        for index, request in enumerate(requests):
            done(index, Made({answers.FILE: request.spec["answers"].encode()}, answers.FILE, 0))
        return []
