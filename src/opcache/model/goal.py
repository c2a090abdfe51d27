"""A request with the targets that it is wanted for: as the builder takes it, and as it travels between machines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opcache.model.request import Inputs, Request
from opcache.model.target import Target

LOADED = "the job loaded it"
OPS = "ops"  # the part of a recipe that lists names; its other parts are tables
Entry = tuple[str, Any]  # OPS and a name, or a table's name and one of its entries


@dataclass(frozen=True)
class BuildGoal:
    request: Request
    targets: Sequence[Target]
    why: str
    optional: bool = False  # it is no failure if the library says that it cannot be built here
    prebuilt: bool = False
    skipped: str | None = None  # why it has no real request
    failed: bool = False  # whether being skipped is a failure
    recipe: str | None = None  # the file that names it
    named_targets: bool = False  # whether a flag or a recipe named the targets
    unbuildable: str | None = None  # why `warm` skips it if no store has it

    @classmethod
    def without_request(cls, kind: str, name: str, target: Target, why: str, reason: str) -> BuildGoal:
        inputs = Inputs(kind, name, {"skipped": reason, "target": target.label()}, {})
        return cls(Request(inputs, inputs.key(), {}, {}, False), [target], why, skipped=reason)


class Order(NamedTuple):
    """All that another machine needs to build a request. It survives JSON."""

    kind: str
    name: str
    key: str
    targets: Sequence[Target]
    entry: Entry | None  # as a recipe would hold it
    spec: Mapping[str, Any] | None  # if no table's entry describes it
    variables: Mapping[str, str] = {}  # that the builder must have set, to get the same key
