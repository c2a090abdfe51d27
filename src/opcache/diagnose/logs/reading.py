"""Read a log as blocks of ASCII-compatible bytes, however it was compressed and encoded."""

from __future__ import annotations

import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import import_module
from typing import IO, Any

from opcache.host.textfile import in_utf8
from opcache.model.errors import UsageError

STDIN = "-"
BLOCK = 2**21
_PACKERS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ\0": "lzma", **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}}
_UNREAD = {b"PK\x03\x04": "a zip file", b"\x28\xb5\x2f\xfd": "packed with zstd"}


def blocks(path: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if path == STDIN else stack.enter_context(open(path, "rb"))
            yield from in_utf8(_unpacked(file, path, warn))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {str(error.strerror or error).lower()}") from None


def _unpacked(file: IO[bytes], path: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    start = file.read(8)
    for magic, what in _UNREAD.items():
        if start.startswith(magic):
            raise UsageError(f"cannot read {path}: it is {what}; unpack it first")
    packer = next((name for magic, name in _PACKERS.items() if start.startswith(magic)), None)
    if packer is None:
        yield start + file.read(BLOCK)
        yield from iter(lambda: file.read(BLOCK), b"")
        return
    try:
        module = import_module(packer)
    except ImportError:
        raise UsageError(f"cannot read {path}: this Python has no {packer} module; unpack it first") from None
    block = bytearray()
    try:
        with module.open(io.BufferedReader(_Rewound(start, file))) as packed:
            while piece := packed.read1(BLOCK):  # `read` would lose all that it had before the damage
                block += piece
                if len(block) >= BLOCK:
                    yield bytes(block)
                    block.clear()
    except (EOFError, OSError, zlib.error, getattr(module, "LZMAError", OSError)) as error:
        warn(f"{path} is damaged or cut short, so only its start was read ({error})")
    yield bytes(block)


class _Rewound(io.RawIOBase):
    """A stream that gives the bytes already read from a pipe, and then the rest, because a pipe cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
