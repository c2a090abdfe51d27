"""The recipe file: what a job needs, in a form that another machine can build."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import tomli_w

from opcache.adapters import kind_named
from opcache.adapters.protocol import Scope, Table
from opcache.adapters.registry import KINDS
from opcache.adapters.tables import require_type
from opcache.host.folder import replace_file
from opcache.host.textfile import read_toml
from opcache.model.errors import UsageError
from opcache.model.goal import OPS, BuildGoal, Entry
from opcache.model.text import suggestion
from opcache.recipes.places import Places

FORMAT = 1
MAX_BYTES = 64 * 2**20
_LISTS = ("ops", "if_present", "include", "gpu", "cpu")
_HEADING = "# Written by `opcache warm --save-recipe`. Building it imports and compiles code: trust it like a script.\n"


@cache
def _tables() -> dict[str, Table]:
    return {table.name: table for kind in KINDS if (table := kind_named(kind).table)}


@dataclass
class Recipe:
    path: str | None = None
    ops: list[str] = field(default_factory=list)
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: {name: [] for name in _tables()})
    if_present: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    gpu: list[str] = field(default_factory=list)
    cpu: list[str] = field(default_factory=list)
    description: str = ""
    name: str | None = None  # if it comes with opcache

    @property
    def label(self) -> str:
        return f"the recipe {self.name}" if self.name else self.path or "the job uses it"

    def filled(self) -> list[tuple[Table, list[dict[str, Any]]]]:
        """Return each table that has entries, with those."""
        return [(_tables()[name], entries) for name, entries in self.tables.items() if entries]

    def goals(self, scope: Scope) -> Iterator[BuildGoal]:
        """Yield the builds that the recipe's tables request."""
        for table, entries in self.filled():
            yield from (replace(goal, recipe=self.path) for goal in table.goals(entries, self.path, scope))

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Recipe:
        recipe = cls()
        for table, entry in entries:
            known = recipe.ops if table == OPS else recipe.tables[table]
            complete: Any = entry if table == OPS else _checked(entry, _tables()[table], table)
            if complete not in known:
                known.append(complete)
        return recipe


def read_recipe(path: str) -> Recipe:
    raw = read_toml(path, MAX_BYTES)
    known = ["format", "description", *_LISTS, *_tables()]
    if raw.get("format", FORMAT) not in (FORMAT, str(FORMAT)):
        raise UsageError(f"{path} has format {raw['format']!r}, and this opcache reads format {FORMAT}")
    if not raw:
        raise UsageError(f"{path} is not a recipe: it is empty")
    for name in raw:
        if name not in known:
            raise UsageError(f"{path}: a recipe has no key {name!r}.{suggestion(name, known)}")
    lists = {name: _listed(raw.get(name, []), name, path) for name in _LISTS}
    require_type(raw.get("description", ""), str, f"{path}: description")
    recipe, places = Recipe(path, description=raw.get("description", ""), **lists), Places(path)
    for name, table in _tables().items():
        entries = raw.get(name, [])
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise UsageError(f"{path}: write each {name} under a line [[{name}]]")
        for number, entry in enumerate(entries, 1):
            complete = _checked(entry, table, f"{path}: {name} {number}")
            recipe.tables[name].append(places.resolved(complete, table.verbatim))
    return recipe


def _listed(value: Any, name: str, path: str) -> Any:
    if name in ("gpu", "cpu"):  # written as for the flags, perhaps, or with no quotes
        value = [str(one) if isinstance(one, float) else one for one in (value if isinstance(value, list) else [value])]
    require_type(value, list, f"{path}: {name}")
    return value


def write_recipe(recipe: Recipe, path: str) -> None:
    places = Places(path)
    document: dict[str, Any] = {"format": FORMAT, "ops": recipe.ops}
    document.update({name: getattr(recipe, name) for name in ("description", *_LISTS) if getattr(recipe, name)})
    for table, entries in recipe.filled():
        brief = [{name: value for name, value in e.items() if value != table.keys[name]} for e in entries]
        document[table.name] = [places.movable(entry, table.verbatim) for entry in brief]
    text = tomli_w.dumps(document, multiline_strings="\\r" not in json.dumps(document))  # those would lose a \r
    replace_file(os.path.realpath(path), (_HEADING + text).encode(errors="surrogateescape"), 0o666)


def _checked(entry: Mapping[str, Any], table: Table, where: str) -> dict[str, Any]:
    for name in (name for name in _LISTS if name in entry and name not in table.keys):
        raise UsageError(f"{where} has no key {name!r}. Move {name} above the first table.")
    return table.checked(entry, where)
