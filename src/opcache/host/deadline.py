"""Put a time limit on calls that may hang, as on a dead mount. No signal interrupts those, so each gets a thread."""

from __future__ import annotations

import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from opcache.host.stderr import say
from opcache.model.errors import UsageError

T = TypeVar("T")
PATIENCE = 2.0  # seconds before a wait is announced
_SECONDS_IF_OPTIONAL = 10
_seconds: float = 120
ending_threads: deque[int] = deque(maxlen=64)  # the kernel's ids of the latest ones that have done their work


def within(seconds: float, call: Callable[[], T], announce: Callable[[], None] | None = None) -> T:
    """Return what `call` returns, or raise TimeoutError and leave it behind."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)
        ending_threads.append(threading.get_native_id())

    thread = threading.Thread(target=run, daemon=True, name="opcache")
    try:
        thread.start()
    except RuntimeError:  # the interpreter is shutting down, or the job is out of threads
        return call()
    thread.join(min(seconds, PATIENCE))
    if thread.is_alive() and seconds > PATIENCE:
        if announce:
            announce()
        thread.join(seconds - PATIENCE)
    if errors:
        raise errors[0]
    if not results:
        raise TimeoutError(errno.ETIMEDOUT, f"no answer within {seconds:g} s")
    return results[0]


def set_path_timeout(seconds: float) -> None:
    """Set the limit of `on_path` for this process."""
    global _seconds
    _seconds = seconds


def on_path(path: str, call: Callable[[], T], optional: bool = False) -> T:
    """Run a call that touches a path which the user named. A TimeoutError is an OSError, and names the path.

    The wait is short for an `optional` path, which the work can go on without.
    """
    seconds = min(_seconds, _SECONDS_IF_OPTIONAL) if optional else _seconds
    try:
        return within(seconds, call, lambda: say(f"waiting up to {seconds:g} s for {path}"))
    except TimeoutError as error:
        error.filename = path
        raise


def require_answer(path: str) -> None:
    """Raise UsageError if a path's file system does not answer. Call it before code that cannot be bounded."""

    def ask() -> None:
        with suppress(OSError, ValueError):
            os.statvfs(path if os.path.exists(path) else os.path.dirname(path))  # statvfs is never cached

    try:
        on_path(path, ask)
    except TimeoutError as error:
        raise UsageError(f"cannot use {path}: {error.strerror}") from None


def _let_threads_end() -> None:
    """Wait up to a second before a fork. An ending thread holds a lock of OpenSSL's, and a child would hang on it."""
    limit = time.monotonic() + 1
    with suppress(IndexError):
        while thread := ending_threads.pop():
            while os.path.exists(f"/proc/self/task/{thread}") and time.monotonic() < limit:
                time.sleep(0.0002)


os.register_at_fork(before=_let_threads_end)
