"""A lock among the processes of one node."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from opcache.host.deadline import PATIENCE
from opcache.host.descriptor import Descriptor
from opcache.host.folder import make_private

_locks: set[Descriptor] = set()


@contextmanager
def node_lock(path: str, seconds: float, announce: Callable[[str], None]) -> Iterator[None]:
    """Hold a lock that the kernel frees when its holder dies.

    It only saves duplicate work, so the block runs without it when the time is up or the file cannot be locked.
    `announce` is told once which process is being waited for.
    """
    try:
        make_private(os.path.dirname(path))
        lock = Descriptor.open(path, os.O_RDWR | os.O_CREAT)
    except OSError:
        yield
        return
    _locks.add(lock)
    try:
        _acquire(lock, seconds, announce)
        yield
    finally:
        with suppress(OSError):  # closing is not enough if native code has forked meanwhile
            fcntl.flock(lock, fcntl.LOCK_UN)
        _locks.discard(lock)
        lock.close()


def _leave_locks_to_the_parent() -> None:
    """A forked data loader would otherwise keep the lock of a rank that was killed."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_leave_locks_to_the_parent)


def _acquire(lock: Descriptor, seconds: float, announce: Callable[[str], None]) -> None:
    start, announced = time.monotonic(), False
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.pwrite(lock.fileno(), f"{os.getpid():<12}".encode(), 0)
            return
        except BlockingIOError:
            waited = time.monotonic() - start
        except OSError:  # not around the wait, where the job's own alarm may raise TimeoutError
            return
        if waited >= seconds:
            return
        if waited >= PATIENCE and not announced:
            announced = True
            with suppress(OSError):
                announce(os.pread(lock.fileno(), 12, 0).decode(errors="replace").strip())
        time.sleep(min(0.002 + waited / 10, 0.1))
