"""Upload on another thread, so that training does not wait for a store."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable

from opcache.host.stderr import say


class Outbox:
    """A queue of uploads, with a thread that lives only while there is work.

    The thread is no daemon: a worker of multiprocessing ends without running `atexit`, but does wait for such a thread.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def send(self, name: str, upload: Callable[[], None]) -> None:
        with self._lock:
            self._waiting.append((name, upload))
            if len(self._waiting) > 1:
                return
        try:
            threading.Thread(target=self._drain, name="opcache-publish", daemon=False).start()
        except RuntimeError:  # the interpreter is shutting down, or the job is out of threads
            self._drain()

    def _drain(self) -> None:
        while True:
            name, upload = self._waiting[0]
            try:
                upload()
            except Exception as error:
                say(f"warning: {name} was not published: {error}")
            with self._lock:
                self._waiting.popleft()
                if not self._waiting:
                    return

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[tuple[str, Callable[[], None]]] = deque()
