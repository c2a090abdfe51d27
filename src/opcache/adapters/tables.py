"""What the tables of a recipe have in common: checking an entry against their keys, and rewriting its text."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from opcache.model.errors import UsageError
from opcache.model.text import suggestion

_WORDS = {str: "a string", list: "a list of strings", dict: "a table of strings", bool: "true or false"}


def checked(entry: Mapping[str, Any], keys: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return the entry with every key. Raise UsageError if it has an unknown key, lacks one, or has a wrong type."""
    for name in (name for name in entry if name not in keys):
        raise UsageError(f"{where} has no key {name!r}.{suggestion(name, list(keys))}")
    for name, usual in keys.items():
        if isinstance(usual, type) and entry.get(name, "") == "":
            raise UsageError(f"{where} lacks {name}")
        require_type(entry.get(name, usual), usual if isinstance(usual, type) else type(usual), f"{where}: {name}")
    return {**keys, **entry}


def require_type(value: Any, kind: type, what: str) -> None:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    if not isinstance(value, kind) or not all(kind is bool or (isinstance(i, str) and "\0" not in i) for i in items):
        raise UsageError(f"{what} must be {_WORDS[kind]}")


def parsed_json(entry: Mapping[str, Any], name: str, where: str) -> Any:
    try:
        return json.loads(entry[name])
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}: {name} is not valid JSON: {error}") from None


def rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    """Return an entry's value with each string in it rewritten."""
    if isinstance(value, dict):
        return {name: rewritten(item, rewrite) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(rewrite, value))
    return rewrite(value) if isinstance(value, str) else value
