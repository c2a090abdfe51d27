"""Paths in a recipe, written so that they survive a move of the project or of the Python environment."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import Any

_VERBATIM = ("generated", "arguments", "fields", "timings")  # they are hashed as they are
_MARK = re.compile(r"\$\$\{|\$\{here\}|\$\{packages\}(/[^/\"]+)?")


class Places:
    """`${here}` is the recipe's folder, `${packages}` is where Python's packages are, and `$${` is `${`."""

    def __init__(self, recipe_path: str) -> None:
        self._here = os.path.dirname(os.path.abspath(recipe_path))
        self._packages = [entry for entry in sys.path if entry.endswith(("/site-packages", "/dist-packages"))]

    def movable(self, entry: dict[str, Any]) -> dict[str, Any]:
        marks = {self._here: "${here}", **dict.fromkeys(self._packages, "${packages}")}
        marks.pop("/", None)
        # A path starts a word, or follows a flag's letter or a separator. A -D value ends up in the key as it is.
        folders = "|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)"
        pattern = re.compile(rf"""(^|^-[ILT]|[=,@"])({folders})(?=/|$)""")

        def convert(text: str) -> str:
            text = text.replace("${", "$${")
            return text if text.startswith("-D") else pattern.sub(lambda found: found[1] + marks[found[2]], text)

        return _converted(entry, convert)

    def resolved(self, entry: dict[str, Any]) -> dict[str, Any]:
        def place(mark: re.Match[str]) -> str:
            if mark[0] in ("$${", "${here}"):
                return "${" if mark[0] == "$${" else self._here
            paths = [folder + (mark[1] or "") for folder in self._packages] or [mark[0]]
            return next(filter(os.path.exists, paths), paths[0])

        return _converted(entry, lambda text: _MARK.sub(place, text))


def without_scratch(entry: dict[str, Any], node_folder: str | None) -> dict[str, Any]:
    """Return the entry with one fixed name for the job's temporary folders, whose own names differ in each process.

    A relative path in a flag, as in `-I.`, leads there, because that is where the job would have built.
    """
    scratch = re.compile(re.escape(f"{node_folder}/scratch/") + r"opcache-\d+-\w{8}(/\d+(?=/))?")
    return _converted(entry, lambda text: text if text.startswith("-D") else scratch.sub("/nonexistent", text))


def _converted(entry: dict[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    def value_of(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: value_of(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(convert, value))
        return convert(value) if isinstance(value, str) else value

    return {name: value if name in _VERBATIM else value_of(value) for name, value in entry.items()}
