"""From a job's request to an entry of a recipe, and from that entry to a request on another machine."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from opcache.adapters import request_half
from opcache.adapters.triton.installed import triton_version
from opcache.adapters.triton.request import DRIVER_MODULES, LAUNCHER
from opcache.host.capacity import compiler_slots
from opcache.host.folder import replace_file
from opcache.host.memo import read_bytes
from opcache.model.errors import Uncacheable
from opcache.model.goal import LOADED, BuildGoal
from opcache.model.request import (
    DEEPSPEED_OP,
    TORCH_EXTENSION,
    TRITON_AUTOTUNE,
    TRITON_KERNEL,
    TRITON_MODULE,
    Inputs,
    Request,
    digest_of,
)
from opcache.model.target import Target, is_amd, split_gpus
from opcache.recipes.places import without_scratch
from opcache.recipes.recipe import Entry, Recipe

_SECONDS_TO_IMPORT = 600


def entry_of(request: Request, node_folder: str | None = None) -> tuple[str, Any] | None:
    """The table and the entry of something that a host compiler builds."""
    spec = request.spec
    if request.kind == DEEPSPEED_OP or (request.kind == TRITON_MODULE and request.name in DRIVER_MODULES):
        return "ops", request.name if request.kind == DEEPSPEED_OP else "triton"
    if request.kind == TRITON_MODULE:
        kept = {name: spec[name] for name in ("source", "include_dirs", "libraries", "ccflags")}
        return ("launcher", {"triton": triton_version(), **kept}) if request.name == LAUNCHER else None
    derived = ("variables", "shaped_by", "in_build_directory", "origin")
    entry = {name: value for name, value in spec.items() if name not in derived}
    # The `warm` that reads this may be a release that lacks these keys.
    entry = {name: value for name, value in entry.items() if value or name not in ("build_directory", "overrides")}
    # load_inline's sources will be gone when the job has ended.
    entry["generated"] = {os.path.basename(path): os.fsdecode(read_bytes(path)) for path in spec["generated"]}
    entry["sources"] = [os.path.basename(path) if path in spec["generated"] else path for path in spec["sources"]]
    return "extension", without_scratch(entry, node_folder)


def goals_of(recipe: Recipe, cpus: Sequence[str], gpus: Sequence[str], node_folder: str | None) -> Iterator[BuildGoal]:
    """Those of its tables. Its `ops` are selected like any others."""
    why, tables = recipe.path or LOADED, recipe.tables
    goals = [
        *(_extension(entry, cpus, gpus, why, recipe.path, node_folder) for entry in tables["extension"]),
        *(_launcher(entry, why, node_folder) for entry in tables["launcher"]),
        *_kernels(
            tables["kernel"], list(dict.fromkeys(one for gpu in gpus for one in split_gpus(gpu))), why, node_folder
        ),
        *(_timings(entry, why) for entry in tables["timings"]),
    ]
    return (replace(goal, recipe=recipe.path) for goal in goals)


def _extension(
    entry: Entry, cpus: Sequence[str], gpus: Sequence[str], why: str, recipe_path: str | None, node_folder: str | None
) -> BuildGoal:
    here = os.path.dirname(os.path.abspath(recipe_path or "recipe"))
    written = f"{node_folder}/generated/{digest_of(json.dumps(entry['generated']).encode())[:32]}"
    sources = [os.path.join(written if name in entry["generated"] else here, name) for name in entry["sources"]]
    folders = [os.path.join(here, folder) for folder in entry["extra_include_paths"]]
    try:
        if any("/" in name for name in entry["generated"]) or not sources:
            raise Uncacheable("it has no sources, or a generated one whose name is a path")
        if entry["with_cuda"] and not gpus:
            raise Uncacheable("it has device code, and no GPU is named")
        if entry["generated"] and node_folder is None:
            raise Uncacheable("there is no folder to write its generated sources in")
        for name, text in entry["generated"].items():
            if not os.path.exists(f"{written}/{name}") or read_bytes(f"{written}/{name}") != os.fsencode(text):
                replace_file(f"{written}/{name}", os.fsencode(text))
        directory = entry["build_directory"] and os.path.join(here, entry["build_directory"])
        spec = {**entry, "sources": sources, "extra_include_paths": folders, "build_directory": directory}
        request = request_half(TORCH_EXTENSION).request_for(spec, node_folder)
    except (Uncacheable, OSError) as error:
        reason = f"{error.filename} cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)
        unbuilt = BuildGoal.without_request(TORCH_EXTENSION, entry["name"], Target(), why, reason)
        return replace(unbuilt, failed=bool(gpus) or not entry["with_cuda"])
    on: Sequence[str | None] = gpus if entry["with_cuda"] else [None]
    return BuildGoal(request, [Target(cpu, gpu) for gpu in on for cpu in cpus], why)


def _launcher(entry: Entry, why: str, node_folder: str | None) -> BuildGoal:
    reason = _other_triton(entry["triton"])
    if reason:
        return BuildGoal.without_request(TRITON_MODULE, LAUNCHER, Target(), why, reason)
    return BuildGoal(request_half(TRITON_MODULE).request_for({**entry, "name": LAUNCHER}, node_folder), [Target()], why)


def _kernels(entries: Sequence[Entry], gpus: Sequence[str], why: str, node_folder: str | None) -> Iterator[BuildGoal]:
    from opcache.adapters.triton import replay

    def skipped(entry: Mapping[str, Any], gpu: str | None, reason: str) -> BuildGoal:
        return BuildGoal.without_request(TRITON_KERNEL, entry["name"].rpartition(":")[2], Target(gpu=gpu), why, reason)

    tasks: list[replay.Task] = []
    for entry in entries:
        reason = entry["skipped"] or _other_triton(entry["triton"]) or (None if gpus else "no GPU is named")
        if reason:
            yield skipped(entry, None, reason)
        for gpu in [] if reason else gpus:
            if is_amd(gpu) == is_amd(entry["gpu"]):
                tasks.append((entry, gpu))
            else:
                yield skipped(entry, gpu, "it was recorded on another vendor's GPU, for which Triton specialises it")
    with closing(replay.answers(tasks, compiler_slots(), _SECONDS_TO_IMPORT, node_folder, build=False)) as answers:
        in_order = sorted(answers, key=lambda pair: pair[0])
    for (task, gpu), (_, answer) in zip(tasks, in_order):
        if "inputs" in answer:
            inputs, spec = Inputs(*answer["inputs"]), {"variables": {}, "entry": task, "gpu": gpu}
            yield BuildGoal(Request(inputs, inputs.key(), spec, {}, True), [Target(gpu=gpu)], why)
        else:
            yield replace(skipped(task, gpu, answer.get("skipped") or answer["error"]), failed="error" in answer)


def _timings(entry: Entry, why: str) -> BuildGoal:
    reason = _other_triton(entry["fields"].get("triton", ""))
    if reason:
        return BuildGoal.without_request(TRITON_AUTOTUNE, entry["name"], Target(), why, reason)
    inputs = Inputs(TRITON_AUTOTUNE, entry["name"], entry["fields"], {})
    request = Request(inputs, inputs.key(), {"variables": {}, "timings": entry["timings"]}, {}, False)
    return BuildGoal(request, [Target()], f"{why}: timings on {entry['fields'].get('gpu model')}")


def _other_triton(recorded: str) -> str | None:
    here = triton_version()
    return None if recorded == here else f"it was recorded with Triton {recorded}, and this is {here}: record it again"
