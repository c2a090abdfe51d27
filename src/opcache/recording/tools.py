"""Publish what a recorded job's tools said, for the nodes that are to say the same."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from opcache.builder.selected import scope_in
from opcache.builder.warm import Builder
from opcache.model.goal import Entry
from opcache.native import answers
from opcache.native.answers import Answers
from opcache.recipes.recipe import Recipe
from opcache.store.answers import stored_answers


def entry_of(told: Sequence[Any], command: Sequence[str]) -> Entry:
    """Return one entry for all that the job's processes were told. Of two answers to a question, the first counts."""
    said = answers.merged(map(Answers.from_json, told))
    return answers.TABLE, {"answers": json.dumps(said.to_json(), indent=1), **answers.jobs_of(command)}


def publish(entry: Entry, builder: Builder) -> list[dict[str, Any]]:
    """Add the answers under each of their names, and return the reports.

    A store may hold these very answers behind those of a later recording. They are then added again, to be the latest.
    """
    said, reports = Answers.from_json(json.loads(entry[1]["answers"])), []
    for goal in Recipe.of([entry]).goals(scope_in(builder.node_folder, builder.progress.warn)):
        warn, trusted = builder.progress.warn, builder.settings.trusted_keys
        _, current = stored_answers(builder.stores, [goal.request.name], trusted, warn, warn)
        reports += builder.warm([goal], force=not said.given.items() <= current.given.items(), bundle=False)
    return [report.to_json() for report in reports]
