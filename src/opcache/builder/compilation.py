"""One build while it is compiled: its compiler commands, each as a task for the pool, and what came of them."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import IO

from opcache.adapters.protocol import Task
from opcache.builder.report import Progress, Result, label_of
from opcache.faults.catalogue import recognise
from opcache.host.process import Child
from opcache.model.request import Request
from opcache.model.target import Target, level_of
from opcache.toolchain.parts import Toolchain

_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the status of the shell, or of a command that it ran


@dataclass(eq=False)
class Compilation:
    request: Request
    target: Target  # with None for what the code does not depend on
    exact_gpu: bool
    toolchain: Toolchain
    folder: str
    environment: dict[str, str]
    compiles: list[tuple[str, str]]  # each command, and the object file that it makes
    link: str
    outputs: list[str]
    stamps: dict[str, int]  # each source's mtime before any compiler ran
    owns: Callable[[str], bool]  # whether a file that a compiler has read must be in the key
    results: list[Result] = field(default_factory=list)  # of each goal and target that this build serves
    ran: list[tuple[str, str]] = field(default_factory=list)  # each command that has run, and what it printed
    failed_output: str | None = None
    seconds: float = 0
    cpu_features: dict[str, bool] = field(default_factory=dict)
    ptx: list[str] | None = None
    printed: str = ""  # as in `Commands`
    # Called when it has linked, or failed with an error. Returns True if it has rewritten the commands.
    revise: Callable[[Compilation, str | None], bool] | None = None

    @property
    def label(self) -> str:
        """Return its name and target. CPU features are left out, since they may change while it is built."""
        return label_of(self.request, self.target._replace(cpu=self.target.cpu and level_of(self.target.cpu)))

    def transcript(self) -> str:
        return "".join(f"$ {command}\n{output}\n" for command, output in self.ran)

    def steps(self, progress: Progress, done: Callable[[Compilation], None]) -> list[Task]:
        """Return the tasks that can run at once; they lead to the link. `done` is called when it links or fails."""
        return _Attempt(self, progress, done, is_announced=False).first_steps()


@dataclass
class _Attempt:
    """One run through a compilation's commands. If they are revised, another follows."""

    work: Compilation
    progress: Progress
    done: Callable[[Compilation], None]
    is_announced: bool
    left: int = 0  # the steps that have yet to succeed; 0 once one has failed

    def first_steps(self) -> list[Task]:
        self.left = len(self.work.compiles) + 1
        return [_Step(self, command) for command, _ in self.work.compiles or [(self.work.link, "")]]

    def advance(self) -> Sequence[Task]:
        """Count a step that has succeeded. The link follows the last compiler, and ends the attempt."""
        self.left -= 1
        self.progress.advanced(self.work.label)
        if self.left == 0:
            return self.finish(None)
        return [_Step(self, self.work.link)] if self.left == 1 else []

    def finish(self, error: str | None, may_revise: bool = True) -> Sequence[Task]:
        """End the attempt, which makes the pool drop its other steps. Return the next attempt's first steps, if any."""
        self.left = 0
        if may_revise and self.work.revise and self.work.revise(self.work, error):
            return replace(self).first_steps()
        self.work.failed_output = error
        self.done(self.work)
        return []


class _Step(Task):
    def __init__(self, attempt: _Attempt, command: str, alone: bool = False) -> None:
        self._attempt, self._command, self.alone, self.folder = attempt, command, alone, attempt.work.folder

    def is_wanted(self) -> bool:
        return self._attempt.left > 0

    def start(self, output: IO[bytes]) -> Child:
        attempt = self._attempt
        if not attempt.is_announced:
            attempt.is_announced = True
            attempt.progress.started(attempt.work.label, attempt.left)
        return Child(["/bin/sh", "-c", self._command], attempt.work.environment, self.folder, output)

    def poll(self) -> bool:
        return False

    def end(self, status: int | None, output: str, seconds: float) -> Sequence[Task]:
        attempt, work = self._attempt, self._attempt.work
        work.seconds += seconds
        work.ran.append((self._command, output))
        if status == 0:
            return attempt.advance()
        is_killed = status in _KILLED or "compiler-oom-killed" in (recognise(output) or ())
        if is_killed and not self.alone:
            warning = f"a compiler was killed, probably for memory, in {work.label}; trying that file alone"
            attempt.progress.warn(warning)
            return [_Step(attempt, self._command, alone=True)]
        if status is None:
            late = f"error: a compiler did not finish within {seconds:g} s (OPCACHE_BUILD_TIMEOUT)\n{output}"
            return attempt.finish(late, may_revise=False)
        return attempt.finish(output or ("error: Killed" if is_killed else f"error: it ended with status {status}"))
