"""A request that `warm` or `check` is to deal with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opcache.model.request import Inputs, Request
from opcache.model.target import Target

LOADED = "the job loaded it"


@dataclass(frozen=True)
class BuildGoal:
    request: Request
    targets: Sequence[Target]
    why: str
    optional: bool = False  # no failure, if upstream says that it cannot be built here
    prebuilt: bool = False
    skipped: str | None = None  # why it has no real request
    failed: bool = False  # and whether that is a fault
    recipe: str | None = None  # the file that names it
    named_targets: bool = False  # by a flag or a recipe

    @classmethod
    def without_request(cls, kind: str, name: str, target: Target, why: str, reason: str) -> BuildGoal:
        inputs = Inputs(kind, name, {"skipped": reason, "target": target.label()}, {})
        return cls(Request(inputs, inputs.key(), {}, {}, False), [target], why, skipped=reason)
