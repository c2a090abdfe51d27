"""Commands for the user to paste into a shell."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable

_NEWLINE = '"${IFS#??}"'  # the shell's own separators are a space, a tab and a newline


def quoted(word: str) -> str:
    """Quote a word for any POSIX shell, using only characters that a terminal shows as they are.

    Other characters are spelled out for printf, because dash does not know `$'...'`.
    """
    if word.isprintable() and (word.isascii() or _all_is_utf8()):
        return shlex.quote(word)
    body = word.rstrip("\n")  # `$(...)` drops the newlines at the end
    spelled = "".join(chr(b) if 32 <= b < 127 and b not in b"%'\\!" else f"\\{b:03o}" for b in os.fsencode(body))
    if spelled.startswith("-"):
        spelled = "\\055" + spelled[1:]
    return f"\"$(printf '{spelled}')\"" + _NEWLINE * (len(word) - len(body))


def joined(words: Iterable[str]) -> str:
    return " ".join(map(quoted, words))


def _all_is_utf8() -> bool:
    """Return True if stdout, stderr and file names all use UTF-8, so that a printed name keeps its bytes."""
    streams = [getattr(stream, "encoding", None) or "utf-8" for stream in (sys.stdout, sys.stderr)]
    return all(name.lower().replace("-", "") == "utf8" for name in (*streams, sys.getfilesystemencoding()))
