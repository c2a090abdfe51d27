"""The adapter of toylib. It is the smallest whole one, and the example that docs/architecture.md points to."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from opcache.adapters import tables
from opcache.adapters.protocol import (
    Adapter,
    Bundling,
    Cache,
    Choice,
    CommandProducer,
    Fill,
    GpuNeed,
    Kind,
    Name,
    Scope,
    Selector,
    Table,
    Tools,
)
from opcache.host.memo import file_digest
from opcache.model.difference import Wording
from opcache.model.goal import LOADED, BuildGoal, Entry
from opcache.model.node import Node
from opcache.model.request import Inputs, Request
from opcache.model.target import Target
from opcache.native.commands import Commands
from opcache.toolchain.choose import Chooser

DEFAULT = {"source": os.path.join(os.path.dirname(__file__), "default.c"), "value": "1"}


def version() -> str:
    return os.environ.get("TOY_VERSION", "1.0")


def request_for(spec: Mapping[str, Any]) -> Request:
    inputs = Inputs(
        "toy-library", "toy", {"toylib": version(), "value": spec["value"]}, {"c": file_digest(spec["source"])}
    )
    return Request(inputs, inputs.key(), spec, {"c": spec["source"]}, uses_gpu=False)


class ToyTable(Table):
    name, keys, verbatim = "toy", {"source": str, "value": "1"}, ["value"]

    def checked(self, entry: Mapping[str, Any], where: str) -> dict[str, Any]:
        return tables.checked(entry, self.keys, where)

    def folders(self, entry: Mapping[str, Any]) -> list[str]:
        return [os.path.dirname(entry["source"])]

    def gpu_need(self, entry: Mapping[str, Any], node_folder: str | None) -> GpuNeed:
        return GpuNeed.NONE

    def goals(self, entries: Sequence[Mapping[str, Any]], recipe: str | None, scope: Scope) -> list[BuildGoal]:
        return [BuildGoal(request_for(entry), [Target()], recipe or LOADED) for entry in entries]


class ToyProducer(CommandProducer):
    def tools(self, request: Request) -> Tools:
        return Tools("c")

    def choose(self, request: Request, target: Target, chooser: Chooser, node_folder: str) -> Choice:
        return Choice(chooser.c_toolchain(None), None)

    def owns(self, request: Request, path: str) -> bool:
        return False

    def prepare(self, spec: Mapping[str, Any]) -> None:
        import_module("toylib")

    def commands(self, request: Request, target: Target, folder: str) -> Commands:
        toylib = import_module("toylib")
        return Commands(
            [], toylib.command(request.spec["source"], request.spec["value"]), toylib.OUTPUTS, {}, False, False
        )


class ToyLibrary(Kind):
    name, noun = "toy-library", "toy"
    least_mode, is_made_by_library, is_code = "missing", False, True
    bundling, kept_in, needs_folder = Bundling.NEVER, None, True
    shown_fields, wording, table = ["toylib"], Wording(), ToyTable()

    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        return request_for(spec)

    def entry(self, request: Request, files: Mapping[str, bytes], node_folder: str | None) -> Entry:
        return "toy", dict(request.spec)

    def fill(self, request: Request, node: Node) -> Fill:
        return Fill(["toy"] if request.spec == DEFAULT else [], None)

    def target_of(self, request: Request) -> Target:
        return Target()

    def is_native(self, request: Request) -> bool:
        return False

    def producer(self) -> ToyProducer:
        return ToyProducer()


class ToySelector(Selector):
    names = ["toy"]

    def names_in(self, config: str, say: Callable[[str], None]) -> list[Name]:
        return []

    def gpu_need(self, node_folder: str | None) -> GpuNeed:
        return GpuNeed.NONE

    def goals(self, names: Sequence[Name], scope: Scope) -> Iterator[BuildGoal]:
        yield BuildGoal(request_for(DEFAULT), [Target()], names[0].why)

    def follow_ups(
        self, requests: Sequence[Mapping[str, Any]], entries: Sequence[Entry], scope: Scope
    ) -> list[tuple[Sequence[str], Sequence[Entry]]]:
        return []


class Toy(Adapter):
    title, is_imported_by_doctor = "Toy", False

    def version(self) -> str:
        return version()

    def cache_folders(self, is_recording: bool) -> Mapping[str, str]:
        return {"TOY_CACHE_DIR": "toy"}

    def cache_stamp(self) -> str:
        return ""

    def patch(self, module: ModuleType, execute: Callable[[], None], cache: Cache) -> None:
        execute()
        vars(module)["build"] = lambda source, value: (
            cache.require(request_for({"source": source, "value": str(value)})).paths
        )

    def kinds(self) -> Sequence[Kind]:
        return [ToyLibrary()]

    def selector(self) -> Selector:
        return ToySelector()


ADAPTER: Adapter = Toy()
