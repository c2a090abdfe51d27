"""Read a shared library's versions and symbols. A hit needs no more of ELF, and pyelftools is too slow to import."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Callable
from typing import TypeVar

from opcache.model.request import digest_of

T = TypeVar("T")
Read = Callable[[int, int], bytes]  # takes a size and an offset
Section = tuple[int, int, int, int, int]  # type, offset, size, the section of its strings, and its number of entries

_SHT_DYNAMIC, _SHT_DYNSYM, _SHT_GNU_VERDEF, _SHT_GNU_VERSYM = 6, 11, 0x6FFFFFFD, 0x6FFFFFFF
_DT_SONAME, _STT_OBJECT, _HIDDEN = 14, 1, 0x8000
_IDENT = b"\x7fELF\x02" + (b"\x01" if sys.byteorder == "little" else b"\x02")


def defined_versions(path: str) -> frozenset[str] | None:
    """Return the versions that a library defines, if any, or None unless it is 64-bit and of this byte order."""
    return _parsed(path, lambda read, sections: frozenset(_versions(read, sections).values()))


def interface(path: str) -> tuple[str, list[str], str, str] | None:
    """Return all that a linker takes from the library.

    That is its soname, the versions that hold an outdated form of a symbol, a digest of the present forms of those
    symbols, and a digest of all that it exports.
    """
    return _parsed(path, _interface)


def _parsed(path: str, parse: Callable[[Read, list[Section]], T]) -> T | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        header = os.pread(descriptor, 64, 0)
        if not header.startswith(_IDENT):
            return None
        table, entry_size, entries = struct.unpack_from("=Q10xHH", header, 0x28)
        sections = list(struct.iter_unpack("=4xI16xQQII16x", os.pread(descriptor, entry_size * entries, table)))
        return parse(lambda size, offset: os.pread(descriptor, size, offset), sections)
    except (OSError, struct.error, LookupError, ValueError, OverflowError, MemoryError):
        return None
    finally:
        os.close(descriptor)


def _versions(read: Read, sections: list[Section]) -> dict[int, str]:
    names = {}
    for kind, offset, size, link, records in sections:
        if kind == _SHT_GNU_VERDEF:
            data, at = read(size, offset), 0
            for _ in range(records):
                index, first, following = struct.unpack_from("=4xH6xII", data, at)
                (name,) = struct.unpack_from("=I", data, at + first)
                names[index] = read(128, sections[link][1] + name).partition(b"\0")[0].decode()
                at += following
    return names


def _interface(read: Read, sections: list[Section]) -> tuple[str, list[str], str, str]:
    by_kind = {section[0]: section for section in sections}

    def content(section: Section) -> bytes:
        return read(section[2], section[1])

    def text(at: int) -> str:
        return os.fsdecode(strings[at : strings.index(b"\0", at)])

    strings, versions = content(sections[by_kind[_SHT_DYNSYM][3]]), _versions(read, sections)
    symbols = list(struct.iter_unpack("=IBxH8xQ", content(by_kind[_SHT_DYNSYM])))
    table = by_kind.get(_SHT_GNU_VERSYM)
    indices = memoryview(content(table)).cast("H").tolist() if table else [0] * len(symbols)
    exported = sorted(
        (text(name), info, size if info & 15 == _STT_OBJECT else 0, versions.get(index, ""))
        for (name, info, section, size), index in zip(symbols, indices)
        if section and not index & _HIDDEN  # defined here, in the version that a new link gets
    )
    tags = dict(struct.iter_unpack("=qQ", content(by_kind[_SHT_DYNAMIC])))
    outdated = {
        (text(name), versions.get(index & ~_HIDDEN, ""))
        for (name, _, section, _), index in zip(symbols, indices)
        if section and index & _HIDDEN
    }
    replaced = {name for name, _ in outdated}
    present = [symbol for symbol in exported if symbol[0] in replaced]
    return (
        text(tags[_DT_SONAME]) if _DT_SONAME in tags else "",
        sorted({version for _, version in outdated}),
        digest_of(ascii(present).encode())[:16] if outdated else "",
        digest_of(ascii(exported).encode())[:16],
    )
