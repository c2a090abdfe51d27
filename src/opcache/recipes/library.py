"""Find recipes: those that come with opcache, and those that a recipe includes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from opcache.host.deadline import require_answer
from opcache.model.errors import UsageError
from opcache.model.text import suggestion
from opcache.recipes.recipe import Recipe, read_recipe

DEFAULT = "default"
MAX_RECIPES = 200  # that one recipe brings in


def shipped() -> dict[str, str]:
    """Return the path of each recipe that comes with opcache, by name. In a clone, they are at its top."""
    here = Path(__file__).resolve()
    folder = here.with_name("shipped") if here.with_name("shipped").is_dir() else here.parents[3] / "recipes"
    return {path.stem: str(path) for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def with_included(given: str) -> list[Recipe]:
    """Return a recipe, given by name or path, and all that it includes. Its targets outrank theirs."""
    found = list(islice(_walk(given, None, ()), MAX_RECIPES + 1))
    if len(found) > MAX_RECIPES:
        raise UsageError(f"{given} includes more than {MAX_RECIPES} recipes")
    return found


def _walk(given: str, parent: Recipe | None, above: tuple[str, ...]) -> Iterator[Recipe]:
    recipe = _find(given, os.path.dirname(parent.path or "") if parent else "")
    path = os.path.realpath(recipe.path or "")
    if path in above:
        raise UsageError(f"{recipe.path} includes itself")
    if parent:
        recipe = replace(recipe, gpu=parent.gpu or recipe.gpu, cpu=parent.cpu or recipe.cpu)
    yield recipe
    for other in recipe.include:
        try:
            yield from _walk(other, recipe, (*above, path))
        except UsageError as error:
            raise UsageError(f"{recipe.path}: include: {error}") from None


def _find(given: str, folder: str) -> Recipe:
    """Read a recipe. A shipped name outranks a file that has it, so that it means the same in every folder."""
    known, path = shipped(), os.path.join(folder, os.path.expanduser(given))
    name = given.lower().replace("_", "-").replace("++", "pp")
    if name in known:
        return replace(read_recipe(known[name]), name=name)
    require_answer(path)
    if "/" not in given and "." not in given and not os.path.isfile(path):
        raise UsageError(f"there is no recipe or file named {given!r}.{suggestion(given, list(known))}")
    if given.lower().endswith((".json", ".hjson", ".yaml", ".yml")):
        raise UsageError(f"a recipe is a TOML file. For a training config, write `--config {given}`.")
    recipe = read_recipe(path)
    for folder in {one for table, entries in recipe.filled() for entry in entries for one in table.folders(entry)}:
        require_answer(os.path.join(os.path.dirname(path), folder))
    return recipe
