"""Print results to stdout, and everything else to stderr."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from typing import Any

from opcache.host import stderr
from opcache.model.text import printable


def say(text: str) -> None:
    stderr.write(printable(f"opcache: {text}") + "\n")


def show(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(printable(text))


def show_json(document: object) -> None:
    import json

    print(json.dumps(document, indent=2))


def wrapped(text: str) -> str:
    import textwrap

    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, 110, initial_indent="  ", subsequent_indent="  ", **options)


def size_text(size: float) -> str:
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 999.95:
            return f"{size:.1f} {unit}"
    return f"{size / 1000:,.1f} TB"


def show_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        show("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
