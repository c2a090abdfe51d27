"""Text files that people write, in whatever way their editor saved them."""

from __future__ import annotations

import codecs
import sys
from typing import Any

from opcache.host.deadline import on_path
from opcache.model.errors import UsageError

MAX_BYTES = 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str, most: int = MAX_BYTES) -> str:
    """The text, with Unix line ends. Bytes of a legacy encoding are kept, so that a path still names its file."""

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
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    text = data.decode(encoding, "replace") if encoding else data.decode("utf-8-sig", "surrogateescape")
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
