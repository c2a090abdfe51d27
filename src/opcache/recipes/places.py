"""Paths in a recipe, written so that they survive a move of the project or of the Python environment."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from opcache.adapters.tables import rewritten

_MARK = re.compile(r"\$\$\{|\$\{here\}|\$\{packages\}(/[^/\"]+)?")


class Places:
    """`${here}` is the recipe's folder, `${packages}` is where Python's packages are, and `$${` is `${`."""

    def __init__(self, recipe_path: str) -> None:
        self._here = os.path.dirname(os.path.abspath(recipe_path))
        self._packages = [entry for entry in sys.path if entry.endswith(("/site-packages", "/dist-packages"))]

    def movable(self, entry: dict[str, Any], verbatim: Sequence[str]) -> dict[str, Any]:
        marks = {self._here: "${here}", **dict.fromkeys(self._packages, "${packages}")}
        marks.pop("/", None)
        # A path starts a word, or follows a flag's letter or a separator. A -D value ends up in the key as it is.
        folders = "|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)"
        pattern = re.compile(rf"""(^|^-[ILT]|[=,@"])({folders})(?=/|$)""")

        def convert(text: str) -> str:
            text = text.replace("${", "$${")
            return text if text.startswith("-D") else pattern.sub(lambda found: found[1] + marks[found[2]], text)

        return _converted(entry, verbatim, convert)

    def resolved(self, entry: dict[str, Any], verbatim: Sequence[str]) -> dict[str, Any]:
        def place(mark: re.Match[str]) -> str:
            if mark[0] in ("$${", "${here}"):
                return "${" if mark[0] == "$${" else self._here
            paths = [folder + (mark[1] or "") for folder in self._packages] or [mark[0]]
            return next(filter(os.path.exists, paths), paths[0])

        return _converted(entry, verbatim, lambda text: _MARK.sub(place, text))


def _converted(entry: dict[str, Any], verbatim: Sequence[str], convert: Callable[[str], str]) -> dict[str, Any]:
    return {name: value if name in verbatim else rewritten(value, convert) for name, value in entry.items()}
