"""An extension as a kind of request, and as the `[[extension]]` table of a recipe."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opcache.adapters import tables
from opcache.adapters.protocol import Bundling, Fill, GpuNeed, Kind, Scope, Table
from opcache.adapters.torch import overrides
from opcache.adapters.torch.request import EXTENSION, has_device_code, request_for
from opcache.environment.torch import installed_torch
from opcache.host.folder import replace_file
from opcache.host.memo import read_bytes
from opcache.model.difference import Wording
from opcache.model.errors import Uncacheable, UsageError
from opcache.model.goal import LOADED, BuildGoal, Entry
from opcache.model.node import Node
from opcache.model.request import Request, digest_of
from opcache.model.target import Target, join_gpus
from opcache.model.text import suggestion

if TYPE_CHECKING:
    from opcache.adapters.protocol import Producer


class _Table(Table):
    name = "extension"
    keys = {
        "name": str,
        "sources": list,
        "extra_cflags": [],
        "extra_cuda_cflags": [],
        "extra_ldflags": [],
        "extra_include_paths": [],
        "with_cuda": False,
        "is_standalone": False,
        "specific_gpus": [],
        "generated": {},
        "build_directory": "",
        "overrides": {},
    }
    verbatim = ("generated",)

    def checked(self, entry: Mapping[str, Any], where: str) -> dict[str, Any]:
        complete, overridden = tables.checked({**entry, "overrides": {}}, self.keys, where), entry.get("overrides", {})
        if not isinstance(overridden, dict):
            raise UsageError(f"{where}: overrides must be a table of lists of strings")
        for name, words in overridden.items():
            if name not in overrides.NAMES:
                raise UsageError(f"{where}: overrides has no key {name!r}.{suggestion(name, overrides.NAMES)}")
            tables.require_type(words, list, f"{where}: overrides: {name}")
        return {**complete, "with_cuda": has_device_code(entry["sources"]), **entry}

    def folders(self, entry: Mapping[str, Any]) -> Iterable[str]:
        return [*map(os.path.dirname, entry["sources"]), *entry["extra_include_paths"]]

    def gpu_need(self, entry: Mapping[str, Any], node_folder: str | None) -> GpuNeed:
        installed_torch(node_folder)
        return GpuNeed.OF_TORCH if entry["with_cuda"] else GpuNeed.NONE

    def goals(self, entries: Sequence[Mapping[str, Any]], recipe: str | None, scope: Scope) -> Iterator[BuildGoal]:
        why, here = recipe or LOADED, os.path.dirname(os.path.abspath(recipe or "recipe"))
        for entry in entries:
            gpus: Sequence[str | None] = scope.real_gpus if entry["with_cuda"] else [None]
            try:
                request = request_for(_spec_of(entry, here, bool(gpus), scope.node_folder), scope.node_folder)
            except (Uncacheable, OSError) as error:
                reason = f"{error.filename} cannot be read: {error.strerror}" if isinstance(error, OSError) else error
                unbuilt = BuildGoal.without_request(EXTENSION, entry["name"], Target(), why, str(reason))
                yield replace(unbuilt, failed=bool(gpus))
            else:
                yield BuildGoal(request, [Target(cpu, gpu) for gpu in gpus for cpu in scope.cpus], why)


class Extension(Kind):
    name, noun = EXTENSION, "extension"
    least_mode, is_made_by_library, is_code = "missing", False, True
    bundling, kept_in, needs_folder = Bundling.NEVER, None, False
    shown_fields, wording, table = ("torch",), Wording(), _Table()

    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        return request_for(spec, node_folder)

    def entry(self, request: Request, files: Mapping[str, bytes], node_folder: str | None) -> Entry:
        spec, derived = request.spec, ("variables", "shaped_by", "in_build_directory", "origin")
        entry = {name: _without_scratch(value, node_folder) for name, value in spec.items() if name not in derived}
        # The `warm` that reads this may be a release that lacks these keys.
        entry = {name: value for name, value in entry.items() if value or name not in ("build_directory", "overrides")}
        # load_inline's sources will be gone when the job has ended.
        entry["generated"] = {
            os.path.basename(path): read_bytes(path).decode(errors="surrogateescape") for path in spec["generated"]
        }
        sources = [os.path.basename(path) if path in spec["generated"] else path for path in spec["sources"]]
        return _Table.name, {**entry, "sources": _without_scratch(sources, node_folder)}

    def fill(self, request: Request, node: Node) -> Fill:
        return Fill([], join_gpus(node.gpus() or ()) if request.uses_gpu else None)

    def target_of(self, request: Request) -> None:
        return None

    def is_native(self, request: Request) -> bool:
        return any("=native" in value for value in request.inputs.fields.values())

    def producer(self) -> Producer:
        from opcache.adapters.torch import build

        return build


def _spec_of(entry: Mapping[str, Any], here: str, has_target: bool, node_folder: str | None) -> dict[str, Any]:
    """Return the spec of a recipe's entry, having written its generated sources. `here` is the recipe's folder."""
    generated = entry["generated"]
    if any("/" in name for name in generated) or not entry["sources"]:
        raise Uncacheable("it has no sources, or a generated one whose name is a path")
    if not has_target:
        raise Uncacheable("it has device code, and no GPU is named")
    if generated and node_folder is None:
        raise Uncacheable("there is no folder to write its generated sources in")
    written = f"{node_folder}/generated/{digest_of(json.dumps(generated).encode())[:32]}"
    for name, text in generated.items():
        data = text.encode(errors="surrogateescape")
        if not os.path.exists(f"{written}/{name}") or read_bytes(f"{written}/{name}") != data:
            replace_file(f"{written}/{name}", data)
    return {
        **entry,
        "sources": [os.path.join(written if name in generated else here, name) for name in entry["sources"]],
        "extra_include_paths": [os.path.join(here, folder) for folder in entry["extra_include_paths"]],
        "build_directory": entry["build_directory"] and os.path.join(here, entry["build_directory"]),
    }


def _without_scratch(value: Any, node_folder: str | None) -> Any:
    """Return the value with one fixed name for the job's temporary folders, whose own names differ in each process.

    A relative path in a flag, as in `-I.`, leads there, because that is where the job would have built.
    """
    scratch = re.escape(f"{node_folder}/scratch/") + r"opcache-\d+-\w{8}(/\d+(?=/))?"
    scratch += "|" + re.escape(f"{node_folder}/toolchains/") + "[0-9a-f]{16}"  # a CUDA home that the job was offered
    return tables.rewritten(
        value, lambda text: text if text.startswith("-D") else re.sub(scratch, "/nonexistent", text)
    )
