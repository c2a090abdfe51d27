"""What a folder, a bucket and a single file have in common."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol


class File(NamedTuple):
    path: str  # from the store's root, with `/`
    size: int
    modified: float  # by the store's clock


class Store(Protocol):
    """Nothing under a path is ever overwritten. Each method raises StoreError when the store fails."""

    location: str  # for people
    workers: int  # how many calls at once pay off

    def names(self, folder: str, most: int) -> Sequence[str]:
        """The first names directly in a folder; nothing if there is no such folder."""

    def pages(self, folder: str) -> Iterator[Sequence[File]]:
        """All files beneath a folder, in steps that each take a moment however large the store is."""

    def read(self, path: str, most: int) -> bytes:
        """A file's first `most` bytes. Raises Gone if it is not there."""

    def create(self, path: str, data: bytes) -> bool:
        """Add a file, or return False if it is there. A reader sees all of it or none, even if this process dies."""

    def delete(self, path: str) -> None:
        """A file that is gone already is no error."""

    def touch(self, path: str) -> None:
        """Set a file's time to now."""

    def unwritable(self) -> str | None:
        """Why this user may not write to it."""

    def absent(self) -> bool:
        """Whether the store itself has yet to be made."""


def files_in(store: Store, folder: str) -> Iterator[File]:
    for page in store.pages(folder):
        yield from page
