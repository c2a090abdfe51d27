"""A store in one zip file, to carry to a site with no network. Unzipped, it is a folder store."""

from __future__ import annotations

import os
import shutil
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

from opcache.host.deadline import on_path
from opcache.host.descriptor import Descriptor
from opcache.host.memo import identity
from opcache.model.errors import Damaged, Gone, StoreError, UsageError
from opcache.store.archive import ZIP_ERRORS, read_member
from opcache.store.layout import build_at, pointer_at, temporary_name
from opcache.store.protocol import File

_READ_ONLY = "only `opcache copy` writes a single file"


class SingleFile:
    workers = 1

    def __init__(self, location: str) -> None:
        self.location = location
        self._files: dict[str, list[File]] | None = None  # by their folder
        # Each process opens the file itself, since forked ones would share one position in it.
        self._zips: dict[int, tuple[zipfile.ZipFile, Descriptor]] = {}
        self._lock = threading.Lock()

    def names(self, folder: str, most: int) -> list[str]:
        start = folder and f"{folder}/"
        paths = (file.path for files in self._index().values() for file in files)
        return sorted({path[len(start) :].partition("/")[0] for path in paths if path.startswith(start)})[:most]

    def pages(self, folder: str) -> Iterator[list[File]]:
        index = self._index()
        is_key = folder.count("/") == 3
        beneath = [folder] if is_key else [name for name in index if f"{name}/".startswith(f"{folder}/")]
        yield [file for name in beneath for file in index.get(name, ())]

    def read(self, path: str, most: int) -> bytes:
        with self._opened() as source:
            try:
                info = source.getinfo(path)
            except KeyError:
                raise Gone(f"{self.location} has no {path}") from None
            try:
                return read_member(source, info, most)
            except ZIP_ERRORS as error:
                raise Damaged(f"it was damaged ({error})") from None

    def create(self, path: str, data: bytes) -> bool:
        self._refuse()

    def delete(self, path: str) -> None:
        self._refuse()

    def touch(self, path: str) -> None:
        self._refuse()

    def unwritable(self) -> str | None:
        return _READ_ONLY

    def absent(self) -> bool:
        return not os.path.exists(self.location)

    def close(self) -> None:
        while self._zips:
            self._zips.popitem()[1][1].close()

    def _refuse(self) -> NoReturn:
        raise StoreError(f"cannot write to the store {self.location}: {_READ_ONLY}")

    def _index(self) -> dict[str, list[File]]:
        if self._files is None and not self.absent():
            files: dict[str, list[File]] = {}
            with self._opened() as source:
                # Reject a truncated file, in which zipfile would open the last whole build as if it were the store.
                if min((info.header_offset for info in source.infolist()), default=0):
                    raise zipfile.BadZipFile("its end is missing")
                when = os.path.getmtime(self.location)
                for info in source.infolist():
                    if not info.filename.endswith("/"):
                        file = File(info.filename, info.file_size, when)
                        files.setdefault(info.filename.rpartition("/")[0], []).append(file)
            self._files = files
        return self._files or {}

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with self._lock:
                if os.getpid() not in self._zips or not self._zips[os.getpid()][1].is_open:
                    self._zips[os.getpid()] = _open_zip(self.location)
            yield self._zips[os.getpid()][0]
        except (Gone, Damaged):
            raise
        except OSError as error:
            raise StoreError(f"cannot read {self.location}: {(error.strerror or str(error)).lower()}") from None
        except ZIP_ERRORS as error:
            raise StoreError(f"cannot read {self.location}: it is not a whole zip file ({error})") from None


def _open_zip(path: str) -> tuple[zipfile.ZipFile, Descriptor]:
    """Open a zip file that does not own its descriptor. It would close that number at exit, even after a reuse."""
    descriptor = Descriptor.open(path, os.O_RDONLY)
    try:
        return zipfile.ZipFile(open(descriptor.fileno(), "rb", closefd=False)), descriptor
    except BaseException:
        descriptor.close()
        raise


class NewSingleFile(SingleFile):
    """A single-file store being written. Only `finish` replaces the old file, and it keeps that file's contents."""

    def __init__(self, location: str) -> None:
        super().__init__(os.path.realpath(location))
        self._before = self._identity()
        paths = [file.path for files in self._index().values() for file in files]
        if not all(build_at(path) or pointer_at(path) for path in paths):
            raise UsageError(f"{location} is not replaced, since it holds files that are not a store's")
        self._kept, self._added = set(paths), set[str]()
        self._staged = os.path.join(os.path.dirname(self.location), temporary_name())
        with self._writing():
            os.makedirs(os.path.dirname(self.location), exist_ok=True)
            self._new = zipfile.ZipFile(self._staged, "x")

    def create(self, path: str, data: bytes) -> bool:
        with self._lock, self._writing():
            if path in self._kept or path in self._added:
                return False
            self._add(path, data)
            return True

    def delete(self, path: str) -> None:
        self._kept.discard(path)

    def unwritable(self) -> str | None:
        return None

    def finish(self) -> list[str]:
        """Copy in the old file's contents, and replace it. Return the paths dropped as damaged and not rewritten."""
        dropped = []
        with self._writing():
            for path in sorted(self._kept):
                try:
                    on_path(self.location, partial(self._keep, path))
                except Damaged:
                    dropped.append(path)
            on_path(self.location, self._replace)
        return dropped

    def close(self) -> None:
        with suppress(TimeoutError):
            on_path(self.location, self._discard, optional=True)

    def _keep(self, path: str) -> None:
        self._add(path, self.read(path, 2**40))

    def _replace(self) -> None:
        self._new.close()
        if not self.absent():
            shutil.copymode(self.location, self._staged)
        with open(self._staged, "rb") as file:
            os.fsync(file.fileno())
        if self._identity() != self._before:
            raise StoreError(f"{self.location} was changed by another command meanwhile: run this one again")
        os.replace(self._staged, self.location)

    def _discard(self) -> None:
        super().close()
        with suppress(OSError):
            os.unlink(self._staged)
        with self._lock, suppress(OSError):  # a copy that has failed may still have threads at work
            self._new.close()

    def _identity(self) -> str | None:
        return None if self.absent() else identity(os.stat(self.location))

    def _add(self, path: str, data: bytes) -> None:
        info = zipfile.ZipInfo(path, time.localtime()[:6])
        info.external_attr = 0o100644 << 16
        self._new.writestr(info, data)
        self._added.add(path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot write {self.location}: {(error.strerror or str(error)).lower()}") from None
