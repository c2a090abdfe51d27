"""Leases: a node tells the others that it is building something, so that they wait for it and do not build it too.

A lease is a file that its holder renews under the next number, because a new name, unlike a new time, gets past an
NFS client's caches and needs no common clock. Leases only save work: if the store fails, every node builds.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from opcache.host.memo import read_bytes
from opcache.model.errors import StoreError
from opcache.store.layout import lease_at, lease_path
from opcache.store.protocol import Store, files_in

BEAT_SECONDS = 4.0
SILENT_BEATS = 5  # the holder counts as dead after missing this many renewals
_ANCIENT_SECONDS = 900  # a lease this old is dead, since no two clocks of a cluster differ by so much


@contextmanager
def lease(store: Store, folder: str, target: str, seconds: float, announce: Callable[[str], None]) -> Iterator[None]:
    """Run the block with the lease held, or without it once its holder has finished or failed, or after `seconds`.

    `announce` is called once, with the process and node that hold the lease.
    """
    contest, beat = _Contest(store, folder, target), None
    with suppress(StoreError):
        beat = contest.enter(seconds, announce)
    if beat is None:
        yield
        return
    done = threading.Event()
    keeper = threading.Thread(target=contest.keep, args=(beat, done), daemon=True, name="opcache-lease")
    keeper.start()
    try:
        yield
    finally:
        done.set()
        keeper.join()  # this cannot hang, since each call to a store is bounded


class _Contest:
    def __init__(self, store: Store, folder: str, target: str) -> None:
        self._store, self._folder, self._target = store, folder, target
        self._signature = json.dumps([os.uname().nodename, os.getpid(), _process_table()]).encode()

    def enter(self, seconds: float, announce: Callable[[str], None]) -> int | None:
        """Wait for the lease, and return its number if we took it. Return None if it was released or time is up."""
        start, announced, empty_looks = time.monotonic(), False, 0
        watched, since, holder = None, start, []
        while (now := time.monotonic()) - start < seconds:
            beats = self._beats()
            if not beats:
                if watched is None and self._take(0):
                    return 0
                # List twice before taking the lease as released, because a listing can miss one that is being renewed.
                empty_looks += 1
                if empty_looks > 1:
                    return None
                time.sleep(BEAT_SECONDS / 20)
                continue
            latest, empty_looks = max(beats), 0
            if latest != watched:
                watched, since, holder = latest, now, self._holder(latest)
            silent = now - since > SILENT_BEATS * BEAT_SECONDS or time.time() - beats[latest] > _ANCIENT_SECONDS
            if (silent or _has_died(holder)) and self._take(latest + 1):
                return latest + 1
            if holder and not announced:
                announced = True
                announce(f"process {holder[1]} on {holder[0]}")
            time.sleep(min(BEAT_SECONDS / 20 + (now - start) / 10, BEAT_SECONDS))
        return None

    def keep(self, beat: int, done: threading.Event) -> None:
        with suppress(StoreError):
            while not done.wait(BEAT_SECONDS):
                renewed = self._store.create(self._path(beat + 1), self._signature)
                self._store.delete(self._path(beat))
                if not renewed:  # another process took us for dead, and has taken the lease over
                    return
                beat += 1
            self._store.delete(self._path(beat))

    def _take(self, beat: int) -> bool:
        if not self._store.create(self._path(beat), self._signature):
            return False
        beats = self._beats()
        won = max(beats, default=beat) <= beat  # a higher number means that the holder has renewed past ours
        for lost in [other for other in beats if other < beat] if won else [beat]:
            self._store.delete(self._path(lost))
        return won

    def _beats(self) -> dict[int, float]:
        leases = ((lease_at(file.path), file.modified) for file in files_in(self._store, self._folder))
        return {found[1]: when for found, when in leases if found and found[0] == self._target}

    def _holder(self, beat: int) -> list[object]:
        with suppress(StoreError, ValueError, TypeError, RecursionError):
            host, process, table = json.loads(self._store.read(self._path(beat), 1000))
            return [host, process, table]
        return []

    def _path(self, beat: int) -> str:
        return lease_path(self._folder, self._target, beat)


def _process_table() -> str | None:
    """Return an id of this boot and pid namespace. A pid means the same only to processes that share this id."""
    with suppress(OSError):
        return f"{read_bytes('/proc/sys/kernel/random/boot_id').decode().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def _has_died(holder: list[object]) -> bool:
    """Return True if the holder is known to be dead, which can be checked only for a process on this node."""
    if not holder or holder[2] is None or holder[2] != _process_table() or not isinstance(holder[1], int):
        return False
    try:
        os.kill(abs(holder[1]) or 1, 0)
        return read_bytes(f"/proc/{holder[1]}/stat").rpartition(b") ")[2].startswith(b"Z")
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):  # it is another user's process
        return False
