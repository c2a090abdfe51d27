"""Read text files, however an editor saved them. Only this module detects encodings, and it asks a library."""

from __future__ import annotations

import codecs
import json
import re
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

from opcache.host.deadline import on_path
from opcache.model.errors import UsageError

MAX_BYTES = 2**20
GBK = "gb18030"  # a superset of GBK that can encode any character


def in_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Convert UTF-16 and UTF-32 to UTF-8, and pass other bytes on. Holes of zeros, as NFS leaves, count as neither."""
    first = next(blocks)
    encoding = json.detect_encoding(re.sub(rb"\0{4,}", b"", first[:4096]))
    blocks = chain(iter([first.removeprefix(codecs.BOM_UTF8)]), blocks)
    return blocks if "utf-8" in encoding else map(str.encode, codecs.iterdecode(blocks, encoding, "replace"))


def decoded_output(data: bytes) -> str:
    """Return a piece of a log as text. A Chinese gcc writes GBK, even amid UTF-8."""
    from charset_normalizer import from_bytes

    # With no sample to score, the first encoding that fits wins. Scores would take some short UTF-8 lines for GBK.
    match = from_bytes(data, steps=1, chunk_size=0, cp_isolation=["utf_8", GBK], preemptive_behaviour=False).best()
    return data.decode(match.encoding if match else "utf_8", "replace")


def read_text(path: str, most: int = MAX_BYTES) -> str:
    """Return the text, with Unix line ends. Legacy bytes are kept, so that a path still names its file."""

    def read() -> bytes:
        with open(path, "rb") as file:
            return file.read(most + 1)

    try:
        data = on_path(path, read)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {str(error.strerror).lower()}") from None
    if len(data) > most:
        raise UsageError(f"cannot read {path}: it is larger than {most // 2**20} MiB, which no such file is")
    return decoded(data, path)


def decoded(data: bytes, path: str) -> str:
    text = b"".join(in_utf8(iter([data]))).decode(errors="surrogateescape")
    if "\0" in text:
        raise UsageError(f"cannot read {path}: it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: str, most: int = MAX_BYTES) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        return tomllib.loads(read_text(path, most))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
