"""`opcache recipes`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from opcache.cli.status import DONE
from opcache.cli.text import show_json, show_table
from opcache.recipes.library import shipped, with_included


def run(arguments: Namespace) -> int:
    recipes = list(map(_described, arguments.names or shipped()))
    if arguments.json:
        show_json({"recipes": recipes})
    else:
        rows = [
            (r["name"], ", ".join(r["ops"] + r["extensions"] or r["if_present"]), r["description"]) for r in recipes
        ]
        show_table([("NAME", "BUILDS", "FOR"), *rows])
    return DONE


def _described(given: str) -> dict[str, Any]:
    recipes = with_included(given)
    first = recipes[0]
    return {
        "name": first.name or first.path,
        "path": first.path,
        "description": first.description,
        "gpu": first.gpu,
        "cpu": first.cpu,
        "ops": list(dict.fromkeys(op for recipe in recipes for op in recipe.ops)),
        "if_present": list(dict.fromkeys(op for recipe in recipes for op in recipe.if_present)),
        "extensions": [entry["name"] for recipe in recipes for entry in recipe.tables["extension"]],
    }
