"""An exclusive lock among the processes and threads of one node.

filelock takes and releases the lock, on a descriptor that this module opens. Its `FileLock` class would open the file
itself, and cannot be used inside a job:

- It unlocks and closes its descriptor by number, even if the job has since reused that number for its own file.
- It empties the file, which holds the pid that a waiter announces, and it logs each attempt to the job's handlers.
- Some releases delete the file on release, or fall back to a soft lock, which would outlive a killed holder.

`lock_descriptor` does none of that, but it has no time limit and ignores forks, so those two are handled here.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from opcache.host.deadline import PATIENCE
from opcache.host.descriptor import Descriptor
from opcache.host.folder import make_private

_locks: set[Descriptor] = set()


@contextmanager
def node_lock(path: str, seconds: float, announce: Callable[[str], None]) -> Iterator[None]:
    """Hold a lock that the kernel frees when its holder dies.

    It only saves duplicate work, so the block runs without it when the time is up or the file cannot be locked.
    If the wait is long, `announce` is called once with the holder's pid.
    """
    try_lock, unlock = _lock_functions()
    try:
        make_private(os.path.dirname(path))
        lock = Descriptor.open(path, os.O_RDWR | os.O_CREAT)
    except OSError:
        yield
        return
    _locks.add(lock)
    try:
        _acquire(lock, try_lock, seconds, announce)
        yield
    finally:
        with suppress(OSError):  # closing is not enough if native code has forked meanwhile
            unlock(lock.fileno())
        _locks.discard(lock)
        lock.close()


def _acquire(
    lock: Descriptor, try_lock: Callable[[int], bool], seconds: float, announce: Callable[[str], None]
) -> None:
    """Poll until the lock is taken, the time is up or locking fails. Write this process's pid into a taken lock."""
    start, announced = time.monotonic(), False
    while True:
        try:
            if try_lock(lock.fileno()):
                os.pwrite(lock.fileno(), f"{os.getpid():<12}".encode(), 0)
                return
        except OSError:  # not around the sleep, where the job's own alarm may raise TimeoutError
            return
        waited = time.monotonic() - start
        if waited >= seconds:
            return
        if waited >= PATIENCE and not announced:
            announced = True
            with suppress(OSError):
                announce(os.pread(lock.fileno(), 12, 0).decode(errors="replace").strip())
        time.sleep(min(0.002 + waited / 10, 0.1))


@cache
def _lock_functions() -> tuple[Callable[[int], bool], Callable[[int], None]]:
    """Return functions that try to lock a descriptor, and unlock it. The import is late, since most hits take no lock.

    Where filelock's cannot be imported, return the same two `flock` calls. They came in filelock 3.30, which needs
    Python 3.10; `opcache run` may start a Python of another environment; and some releases fail to import at exit.
    """
    try:
        from filelock import lock_descriptor, unlock_descriptor
    except (ImportError, RuntimeError):
        return _try_flock, lambda number: fcntl.flock(number, fcntl.LOCK_UN)
    return partial(lock_descriptor, blocking=False), unlock_descriptor


def _try_flock(number: int) -> bool:
    try:
        fcntl.flock(number, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _close_inherited_locks() -> None:
    """Close a forked child's copies of the locks, or a data loader would keep the lock of a rank that was killed."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_inherited_locks)
