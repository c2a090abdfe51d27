"""The one pool that runs all of a builder's processes: compilers, linkers, and the workers of other producers."""

from __future__ import annotations

import tempfile
import time
from collections import deque
from collections.abc import Sequence

from opcache.adapters.protocol import Task

_POLL_SECONDS = 0.02


class _Running:
    def __init__(self, task: Task) -> None:
        self.task, self._output = task, tempfile.TemporaryFile(dir=task.folder)  # noqa: SIM115
        self.began = self._progressed = time.monotonic()
        self.child = task.start(self._output)

    def is_over(self, timeout: float) -> bool:
        """Return True if its process has ended, or has made no progress for `timeout` seconds."""
        if self.task.poll():
            self._progressed = time.monotonic()
        return self.child.process.poll() is not None or time.monotonic() - self._progressed > timeout

    def stop(self) -> str:
        """End its processes, and return what they printed."""
        self.child.stop()
        with self._output as output:
            output.seek(0)
            return output.read().decode(errors="replace")


def run(tasks: Sequence[Task], slots: int, timeout: float) -> None:
    """Run the tasks, and those that they lead to. A task that makes no progress for `timeout` seconds is stopped."""
    queue, running = deque(tasks), list[_Running]()
    try:
        while queue or running:
            while queue and _may_start(queue[0], running, slots):
                if (task := queue.popleft()).is_wanted():
                    running.append(_Running(task))
            ended = next((one for one in running if not one.task.is_wanted() or one.is_over(timeout)), None)
            if ended is None:
                time.sleep(_POLL_SECONDS)
                continue
            running.remove(ended)
            status, output = ended.child.process.returncode, ended.stop()
            if ended.task.is_wanted():
                seconds = timeout if status is None else time.monotonic() - ended.began
                queue.extendleft(reversed(ended.task.end(status, output, seconds)))
    finally:
        for one in running:
            one.stop()


def _may_start(task: Task, running: Sequence[_Running], slots: int) -> bool:
    """Return True if there is room for the task. An unwanted one must be stopped first, as they may share a file."""
    if not all(one.task.is_wanted() for one in running):
        return False
    return not running or (len(running) < slots and not task.alone and not running[0].task.alone)
