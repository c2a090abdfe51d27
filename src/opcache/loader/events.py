"""What a job tells its user: a JSON line for each event if asked, and one summary line for each node."""

from __future__ import annotations

import atexit
import fcntl
import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from opcache.host.deadline import on_path
from opcache.host.descriptor import Descriptor
from opcache.host.folder import make_private
from opcache.host.stderr import is_reused, say, without_sigpipe
from opcache.loader.activation import JOB
from opcache.model.errors import CacheMiss
from opcache.model.request import TRITON_AUTOTUNE, digest_of
from opcache.model.verdict import Verdict

__all__ = ["Events", "append_line", "parse_lines", "say"]

_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2, "/dev/fd/1": 1, "/dev/fd/2": 2}


def append_line(path: str, record: object) -> None:
    """In one write, so that the lines of several ranks do not mix."""
    if path in _STREAMS and is_reused(_STREAMS[path]):
        return
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
    try:
        with without_sigpipe():
            os.write(descriptor, json.dumps(record).encode() + b"\n")
    finally:
        os.close(descriptor)


def parse_lines(data: bytes) -> list[Any]:
    records = []
    for line in data.splitlines():
        with suppress(ValueError):  # its writer was killed
            records.append(json.loads(line))
    return records


class Events:
    def __init__(self, log: str | None, node_folder: str | None) -> None:
        self._log = log
        self._node_folder = node_folder
        self._tally: _Tally | None = None

    def note(
        self, event: str, kind: str, name: str, key: str | None, build: str | None, seconds: float = 0, **more: Any
    ) -> None:
        if self._tally is None or self._tally.process != os.getpid():
            self._tally = _Tally(self._node_folder)
        if kind != TRITON_AUTOTUNE:  # the summary counts code
            self._tally.add(event, name, key, more.get("message"))
        if log := self._log:
            record = {
                "event": event,
                "kind": kind,
                "name": name,
                "key": key,
                "build": build,
                "seconds": round(seconds, 6),
            }
            record.update(time=time.time(), host=os.uname().nodename, pid=os.getpid(), **more)
            try:
                on_path(log, lambda: append_line(log, record), optional=True)
            except OSError as error:
                say(f"warning: cannot write to the log {log}: {error.strerror}")
                self._log = None

    def miss(self, kind: str, name: str, key: str | None, message: str, verdicts: Sequence[Verdict]) -> None:
        self.note("miss", kind, name, key, None, message=message, verdicts=[verdict.to_json() for verdict in verdicts])


class _Tally:
    """A job's processes on one node share a file and hold a shared lock on it. The last to leave prints the sum."""

    def __init__(self, node_folder: str | None) -> None:
        self.process = os.getpid()
        self._own: list[Any] = []
        self._misses: dict[str, None] = {}
        self._path = f"{node_folder}/jobs/{digest_of(os.environb.get(JOB.encode(), b''))[:16]}"
        self._shared = self._join() if node_folder else None
        self._left = False
        atexit.register(self._leave)
        if workers := sys.modules.get("multiprocessing.util"):  # a forked worker ends without running `atexit`
            workers.Finalize(None, self._leave, exitpriority=0)

    def add(self, event: str, name: str, key: str | None, message: str | None) -> None:
        self._own.append([event, name, key])
        if message:
            self._misses[message] = None
        if shared := self._file():
            try:
                os.write(shared.fileno(), json.dumps(self._own[-1]).encode() + b"\n")
            except OSError:  # the disk is full, so this process speaks for itself
                shared.close()
                self._shared = None

    def _join(self) -> Descriptor | None:
        shared = None
        try:
            make_private(os.path.dirname(self._path))
            shared = Descriptor.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT)
            # Not flock: a forked data loader would inherit that, and outlive its rank.
            fcntl.lockf(shared, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            if shared:
                shared.close()
            return None
        return shared

    def _file(self) -> Descriptor | None:
        """Return the shared file, opened again if the job has closed it."""
        if self._shared and not self._shared.is_open:
            self._shared = self._join()
        return self._shared

    def _leave(self) -> None:
        if os.getpid() != self.process or self._left:
            return
        self._left = True
        if not isinstance(getattr(sys, "last_value", None), CacheMiss):
            for message in self._misses:  # the job caught it, perhaps to fall back on slower code in silence
                say(message)
        shared = self._file()
        if shared is None:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                say(_summary(self._own))
            return
        with suppress(OSError):  # another process is still running, and will do this
            fcntl.lockf(shared, fcntl.LOCK_UN)
            fcntl.lockf(shared, fcntl.LOCK_EX | fcntl.LOCK_NB)
            size = os.fstat(shared.fileno()).st_size
            records = parse_lines(os.pread(shared.fileno(), size, 0))
            os.ftruncate(shared.fileno(), 0)
            if records:
                say(_summary(records))
            os.unlink(self._path)


def _summary(records: Sequence[Any]) -> str:
    from opcache.model.text import some_of

    names: dict[str, dict[Any, str]] = {"hit": {}, "build": {}, "miss": {}}
    for event, name, key in records:
        names[event][key or name] = name
    names["hit"] = {key: name for key, name in names["hit"].items() if key not in names["build"]}
    parts = []
    for words, found in zip(("loaded from the cache", "compiled", "missed"), names.values()):
        parts.append(f"{len(found)} {words}" + (f" ({some_of(sorted(set(found.values())), 4)})" if found else ""))
    return f"{os.uname().nodename}: {', '.join(parts)}"
