"""Descriptors that stay open while the job's own code runs. The job may close any of them, and reuse its number."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

_FIRST = 3  # stay above 0 to 2: a file with a closed stream's number would get all that the job writes to it


class Descriptor:
    """An open file that knows whether its number is still its own."""

    def __init__(self, number: int, at_least: int = _FIRST) -> None:
        """Take over an open descriptor, and move it if its number is below `at_least`."""
        if number < at_least:
            try:
                moved = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, at_least)
            finally:
                os.close(number)
            number = moved
        # Mark the file with O_NONBLOCK. A job's new file may reuse a deleted file's inode, but will not have this flag.
        os.set_blocking(number, False)
        self._number, self._identity = number, _identity(number)

    @classmethod
    def open(cls, path: str, flags: int) -> Descriptor:
        return cls(os.open(path, flags, 0o600))

    @property
    def is_open(self) -> bool:
        with suppress(OSError):
            return _identity(self._number) == self._identity
        return False

    def fileno(self) -> int:
        """Return the number, or raise OSError if the file has been closed. Ask again for each use."""
        if not self.is_open:
            raise OSError("the job has closed this file")
        return self._number

    def close(self) -> None:
        with suppress(OSError):
            os.close(self.fileno())
        self._number = -1


def _identity(number: int) -> tuple[int, int, int]:
    status = os.fstat(number)
    return status.st_dev, status.st_ino, fcntl.fcntl(number, fcntl.F_GETFL)
