"""Save what a job was seen to need as a recipe, without losing an earlier one."""

from __future__ import annotations

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from opcache.model.errors import UsageError
from opcache.model.goal import OPS, Entry
from opcache.model.text import some_of
from opcache.recipes.recipe import Recipe, read_recipe, write_recipe


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """Return the entries in an order that depends only on what they hold, so that two recordings give one recipe."""
    texts = {("" if one[0] == OPS else one[1].get("name", ""), json.dumps(one, sort_keys=True)) for one in entries}
    return [tuple(json.loads(text)) for _, text in sorted(texts)]


def require_writable(path: str) -> None:
    """Raise UsageError unless a recipe can be saved there. Ask before the job runs, which may take long."""
    folder = os.path.dirname(os.path.realpath(path))
    if (
        not os.path.isdir(folder)
        or not os.access(folder, os.W_OK)
        or (os.path.exists(path) and not os.path.isfile(path))
    ):
        raise UsageError(f"cannot write the recipe {path}: it must be a file in a folder that exists and is writable")
    _earlier(path)


def save(recipe: Recipe, path: str, unfinished: str | None, doubt: str | None) -> tuple[list[str], bool]:
    """Write the recipe. Return what to tell the user, and whether `path` now holds it.

    An earlier recipe stays if there is a reason why the recording is `unfinished`. It also stays if the new one lacks
    some of its entries, and `doubt` gives a reason why the job may not have come to them.
    """
    earlier, lost = _earlier(path), ""
    if earlier:
        recipe = replace(earlier, ops=recipe.ops, tables=recipe.tables)  # no recording tells what its user has added
        lost = some_of(sorted(Counter(_names(earlier)) - Counter(_names(recipe))) or [""])
    if earlier and (unfinished or (lost and doubt)):
        write_recipe(recipe, f"{path}.partial")
        return [f"wrote {path}.partial, and kept {path}, because {unfinished or doubt}"], False
    lines = [f"wrote {path}"]
    if lost:
        shutil.copyfile(path, f"{path}.old")
        lines.append(f"warning: it has lost entries that this job did not ask for: {lost}. {path}.old has them.")
    if unfinished:
        lines.append(f"warning: it may lack entries, because {unfinished}")
    write_recipe(recipe, path)
    return lines, True


def _earlier(path: str) -> Recipe | None:
    try:
        return read_recipe(path) if os.path.exists(path) and os.path.getsize(path) else None
    except UsageError as error:
        raise UsageError(f"{path} is not replaced, since it is no recipe ({error})") from None


def _names(recipe: Recipe) -> Iterator[str]:
    yield from recipe.ops
    yield from (entry.get("name", f"a {table}") for table, entries in recipe.tables.items() for entry in entries)
