"""Format text for a terminal."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escape control characters, so that a name from a store or a line from a log cannot control the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def some_of(items: Sequence[str], most: int = 3) -> str:
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest} more" if rest > 0 else "")


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def suggestion(word: str, choices: Sequence[str]) -> str:
    """Return a sentence, with a space before it, that names the nearest choices, or all of them if none is near."""
    from difflib import get_close_matches

    plain = {choice.lower().replace("-", "_"): choice for choice in choices}
    near = [plain[one] for one in get_close_matches(word.lower().replace("-", "_"), plain, n=3, cutoff=0.6)]
    return f" Did you mean {' or '.join(near)}?" if near else f" There are: {some_of(choices, 40)}."
