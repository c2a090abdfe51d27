"""Find the files that one source file asks the preprocessor and the assembler to read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import starmap

from opcache.host.memo import read_bytes
from opcache.model.request import Digest, digest_of

# How a file is named. ASSEMBLED is for `.incbin` and `.include`, with an empty name if a macro supplies it.
QUOTED, ANGLED, NEXT, COMPUTED, ASSEMBLED = "quoted", "angled", "next", "computed", "assembled"
TESTED = "tested"  # follows COMPUTED if `__has_include` is given a macro, so that the file need not exist

_COMMENT = rb"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|include[ \t]*<[^>\n]*>)|//[^\n]*|/\*.*?\*/"""
_NAME = rb"""[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>|(\w))"""
_INCLUDE = rb"[ \t]*(include_next|include|import|embed)\b"
_TEST = rb"__has_(include_next|include|embed)[ \t]*\("
_DIRECTIVE = rb"(?:^[ \t]*(?:#|%:)" + _INCLUDE + b"|" + _TEST + b")" + _NAME + rb"""|\.incbin[ \t]+\\"([^"\\]+)"""
_SPACE = rb"(?:[ \t]|\\t)*"
_ASSEMBLER = (
    rb"(?i)(?:(?<![\w)\]])|(?<=\\[nt]))\.(?:incbin\b|include(?!\"\s*[),;])(?=" + _SPACE + rb"""\\?"|[ \t]+\\\w))"""
    rb"(?:" + _SPACE + rb"""(?:\\"([^"\\\n]+)\\"|"([^"\\\n]+)"))?"""
)


def scan(path: str) -> tuple[Digest, list[tuple[str, str]]]:
    """Return a file's digest, and the style and name of each file that it reads. Conditions are not evaluated."""
    data = read_bytes(path)
    text = (
        b"" if b"\0" in data[:256] else data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\\\n", b"")
    )
    code = re.sub(_COMMENT, lambda match: match[1] or b" ", text, flags=re.DOTALL)
    found = [
        _named(directive or test, quoted or binary, angled, macro)
        for directive, test, quoted, angled, macro, binary in re.findall(_DIRECTIVE, code, re.MULTILINE)
    ]
    found += [(TESTED, "")] if re.search(_TEST + rb"[ \t]*\w", code) else []
    found += [(ASSEMBLED, name) for name in assembled(code)]
    return digest_of(data), list(dict.fromkeys(found))


def assembled(code: bytes) -> list[str]:
    """Return the files that assembler directives in this code read, with "" for one that is not named literally."""
    if not re.search(rb"\.[iI][nN][cC][bBlL]", code):  # far quicker than the whole pattern
        return []
    return [os.fsdecode(escaped or plain) for escaped, plain in re.findall(_ASSEMBLER, code)]


def skim(data: bytes) -> Iterator[tuple[str, str]]:
    """Yield the includes that `scan` finds, and also those inside comments. This is ten times as fast."""
    found = {*re.findall(b"#" + _INCLUDE + _NAME, data), *re.findall(_TEST + _NAME, data)}
    yield from starmap(_named, found)
    yield from ((ASSEMBLED, name) for name in assembled(data) if name)


@lru_cache(2**14)
def _named(directive: bytes, quoted: bytes, angled: bytes, macro: bytes) -> tuple[str, str]:
    if macro:
        return COMPUTED, ""
    return NEXT if directive == b"include_next" else ANGLED if angled else QUOTED, os.fsdecode(quoted or angled)
