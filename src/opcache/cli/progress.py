"""Live progress on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opcache.builder.lines import Lines
from opcache.builder.report import Result
from opcache.cli.text import say
from opcache.model.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress as Display
    from rich.progress import TaskID


@contextmanager
def progress_display() -> Iterator[Lines]:
    if not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        yield Lines(say)
        return
    bars = _Bars()
    try:
        yield bars
    finally:
        bars.close()


class _Bars(Lines):
    def __init__(self) -> None:
        super().__init__(self._say)
        self._display: Display | None = None
        self._tasks: dict[str, list[TaskID]] = {}

    def started(self, label: str, steps: int | None) -> None:
        if self._display is None:
            from rich import progress
            from rich.console import Console

            self._display = progress.Progress(
                progress.SpinnerColumn(),
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._display.start()
        self._tasks.setdefault(label, []).append(self._display.add_task(printable(label), total=steps))

    def advanced(self, label: str) -> None:
        if self._display:
            self._display.advance(self._tasks[label][0])

    def finished(self, label: str, result: Result) -> None:
        if self._display and self._tasks.get(label):  # a kernel has no bar, nor a task that never started
            self._display.remove_task(self._tasks[label].pop(0))
        super().finished(label, result)

    def close(self) -> None:
        if self._display:
            self._display.stop()

    def _say(self, text: str) -> None:
        if self._display:
            self._display.console.out(printable(f"opcache: {text}"), highlight=False)
        else:
            say(text)
