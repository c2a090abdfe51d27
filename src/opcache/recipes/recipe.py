"""The recipe file: what a job needs, in a form that another machine can build."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opcache.adapters.torch import overrides
from opcache.adapters.torch.request import has_device_code
from opcache.host.folder import replace_file
from opcache.host.textfile import read_toml
from opcache.model.errors import UsageError
from opcache.model.text import suggestion
from opcache.recipes.places import Places

FORMAT = 1
MAX_BYTES = 64 * 2**20
Entry = dict[str, Any]

# Each table's keys, with the value that stands for one left out. A type marks a key that is required.
_TABLES: dict[str, dict[str, Any]] = {
    "extension": {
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
    },
    "launcher": {"triton": str, "source": str, "include_dirs": [], "libraries": [], "ccflags": []},
    "kernel": {"name": str, "triton": "", "gpu": "", "path": "", "variables": {}, "arguments": "{}", "skipped": ""},
    "timings": {"name": str, "fields": dict, "timings": str},
}
_LISTS = ("ops", "if_present", "include", "gpu", "cpu")
_WORDS = {str: "a string", list: "a list of strings", dict: "a table of strings", bool: "true or false"}
_HEADING = "# Written by `opcache warm --save-recipe`. Building it imports and compiles code: trust it like a script.\n"


@dataclass
class Recipe:
    path: str | None = None
    ops: list[str] = field(default_factory=list)
    tables: dict[str, list[Entry]] = field(default_factory=lambda: {name: [] for name in _TABLES})
    if_present: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    gpu: list[str] = field(default_factory=list)
    cpu: list[str] = field(default_factory=list)
    description: str = ""
    name: str | None = None  # if it comes with opcache

    @property
    def label(self) -> str:
        return f"the recipe {self.name}" if self.name else self.path or "the job uses it"

    @classmethod
    def of(cls, entries: Iterable[tuple[str, Any]]) -> Recipe:
        """From pairs of `ops` and a name, or of a table's name and an entry."""
        recipe = cls()
        for table, entry in entries:
            known = recipe.ops if table == "ops" else recipe.tables[table]
            complete: Any = entry if table == "ops" else _checked(entry, table, table)
            if complete not in known:
                known.append(complete)
        return recipe


def read_recipe(path: str) -> Recipe:
    raw = read_toml(path, MAX_BYTES)
    known = ["format", "description", *_LISTS, *_TABLES]
    if raw.get("format", FORMAT) not in (FORMAT, str(FORMAT)):
        raise UsageError(f"{path} has format {raw['format']!r}, and this opcache reads format {FORMAT}")
    if not raw:
        raise UsageError(f"{path} is not a recipe: it is empty")
    for name in raw:
        if name not in known:
            raise UsageError(f"{path}: a recipe has no key {name!r}.{suggestion(name, known)}")
    lists = {name: _listed(raw.get(name, []), name, path) for name in _LISTS}
    _require(raw.get("description", ""), str, f"{path}: description")
    recipe, places = Recipe(path, description=raw.get("description", ""), **lists), Places(path)
    for table in _TABLES:
        entries = raw.get(table, [])
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise UsageError(f"{path}: write each {table} under a line [[{table}]]")
        for number, entry in enumerate(entries, 1):
            recipe.tables[table].append(places.resolved(_checked(entry, table, f"{path}: {table} {number}")))
    return recipe


def _listed(value: Any, name: str, path: str) -> Any:
    if name in ("gpu", "cpu"):  # written as for the flags, perhaps, or with no quotes
        value = [str(one) if isinstance(one, float) else one for one in (value if isinstance(value, list) else [value])]
    _require(value, list, f"{path}: {name}")
    return value


def write_recipe(recipe: Recipe, path: str) -> None:
    import tomli_w

    places = Places(path)
    document: dict[str, Any] = {"format": FORMAT, "ops": recipe.ops}
    document.update({name: getattr(recipe, name) for name in ("description", *_LISTS) if getattr(recipe, name)})
    for table, entries in recipe.tables.items():
        brief = [{name: value for name, value in e.items() if value != _TABLES[table][name]} for e in entries]
        document.update({table: list(map(places.movable, brief))} if entries else {})
    text = tomli_w.dumps(document, multiline_strings="\\r" not in json.dumps(document))  # those would lose a \r
    replace_file(os.path.realpath(path), (_HEADING + text).encode(errors="surrogateescape"), 0o666)


def _checked(entry: Mapping[str, Any], table: str, where: str) -> Entry:
    keys = _TABLES[table]
    for name in entry:
        if name not in keys:
            above = f" Move {name} above the first table."
            raise UsageError(f"{where} has no key {name!r}.{above if name in _LISTS else suggestion(name, list(keys))}")
    for name, usual in keys.items():
        if isinstance(usual, type) and entry.get(name, "") == "":
            raise UsageError(f"{where} lacks {name}")
        if name == "overrides":
            _require_overrides(entry.get(name, usual), f"{where}: {name}")
            continue
        _require(entry.get(name, usual), usual if isinstance(usual, type) else type(usual), f"{where}: {name}")
    for name in {"arguments", "timings"} & entry.keys():
        try:
            json.loads(entry[name])
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{where}: {name} is not valid JSON: {error}") from None
    complete = {**keys, **entry}
    if table == "extension" and "with_cuda" not in entry:
        complete["with_cuda"] = has_device_code(entry["sources"])
    if table == "kernel" and not complete["skipped"]:
        _require_whole_kernel(complete, where)
    return complete


def _require_overrides(value: Any, what: str) -> None:
    if not isinstance(value, dict):
        raise UsageError(f"{what} must be a table of lists of strings")
    for name, words in value.items():
        if name not in overrides.NAMES:
            raise UsageError(f"{what} has no key {name!r}.{suggestion(name, overrides.NAMES)}")
        _require(words, list, f"{what}: {name}")


def _require_whole_kernel(entry: Entry, where: str) -> None:
    arguments = json.loads(entry["arguments"])
    present = {*filter(entry.get, ("triton", "gpu")), *(arguments if isinstance(arguments, dict) else ())}
    for name in ("triton", "gpu", "signature", "constants", "attrs", "options"):
        if name not in present:
            raise UsageError(f"{where} lacks its {name}. Only `opcache warm --save-recipe` can write a kernel's entry.")
    for name in entry["variables"]:
        if not name.isidentifier():
            raise UsageError(f"{where}: {name!r} is no variable's name")


def _require(value: Any, kind: type, what: str) -> None:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    if not isinstance(value, kind) or not all(kind is bool or (isinstance(i, str) and "\0" not in i) for i in items):
        raise UsageError(f"{what} must be {_WORDS[kind]}")
