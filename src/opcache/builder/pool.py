"""One pool of compilers for all jobs."""

from __future__ import annotations

import signal
import tempfile
import time
from collections import deque
from collections.abc import Generator, Sequence
from typing import NamedTuple

from opcache.builder.compilation import Compilation
from opcache.builder.report import Progress
from opcache.faults.catalogue import recognise
from opcache.host.process import Child

_POLL_SECONDS = 0.02


class _Step(NamedTuple):
    job: Compilation
    command: str
    alone: bool = False


class _Running:
    def __init__(self, step: _Step) -> None:
        self.step = step
        self.since = time.monotonic()
        self._output = tempfile.TemporaryFile(dir=step.job.folder)  # noqa: SIM115
        self.child = Child(["/bin/sh", "-c", step.command], step.job.environment, step.job.folder, self._output)

    def stop(self) -> str:
        self.child.stop()
        with self._output as output:
            output.seek(0)
            return output.read().decode(errors="replace")


def run(
    jobs: Sequence[Compilation], slots: int, timeout: float, progress: Progress
) -> Generator[Compilation, None, None]:
    """Yield each job when it has linked or failed. Closing the generator ends every compiler."""
    queue: deque[_Step] = deque()
    left: dict[Compilation, int] = {}
    running: list[_Running] = []
    announced: set[Compilation] = set()

    def add(job: Compilation) -> None:
        queue.extend(_Step(job, command) for command, _ in job.compiles or [(job.link, "")])
        left[job] = len(job.compiles) + 1

    for job in jobs:
        add(job)
    try:
        while queue or running:
            while queue and _may_start(queue[0], running, slots):
                step = queue.popleft()
                if step.job not in announced:
                    announced.add(step.job)
                    progress.started(step.job.label, left[step.job])
                running.append(_Running(step))

            ended = next((one for one in running if _has_ended(one, timeout)), None)
            if ended is None:
                time.sleep(_POLL_SECONDS)
                continue
            running.remove(ended)
            step, job, status = ended.step, ended.step.job, ended.child.process.returncode
            output = ended.stop()
            job.seconds += time.monotonic() - ended.since
            job.outputs.append((step.command, output))

            if status == 0:
                left[job] -= 1
                progress.advanced(job.label)
                if left[job] == 1:
                    queue.appendleft(_Step(job, job.link))
                if left[job]:
                    continue
                error = None
            elif _ran_out_of_memory(status, output) and not step.alone:
                progress.warn(f"a compiler was killed, probably for memory, in {job.label}; trying that file alone")
                queue.appendleft(step._replace(alone=True))
                continue
            else:
                error = _with_cause(status, output, timeout)
                queue = deque(other for other in queue if other.job is not job)
                for other in [one for one in running if one.step.job is job]:
                    running.remove(other)
                    other.stop()
            if status is not None and job.revise and job.revise(job, error):
                add(job)
            else:
                job.failed_output = error
                yield job
    finally:
        for one in running:
            one.stop()


def _may_start(step: _Step, running: Sequence[_Running], slots: int) -> bool:
    return not running or (len(running) < slots and not step.alone and not running[0].step.alone)


def _has_ended(one: _Running, timeout: float) -> bool:
    return one.child.process.poll() is not None or time.monotonic() - one.since > timeout


def _ran_out_of_memory(status: int | None, output: str) -> bool:
    return status in (-signal.SIGKILL, 128 + signal.SIGKILL) or (recognise(output) or [""])[0] == "compiler-oom-killed"


def _with_cause(status: int | None, output: str, timeout: float) -> str:
    if status is None:
        return f"error: a compiler did not finish within {timeout:g} s (OPCACHE_BUILD_TIMEOUT)\n{output}"
    return output or (
        "error: Killed" if _ran_out_of_memory(status, output) else f"error: it ended with status {status}"
    )
