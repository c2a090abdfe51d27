"""Run calls as Slurm jobs, through submitit, and wait for each to end.

This module watches the queue itself, with squeue. submitit reads a Slurm job's state from the accounting database,
and without one it waits for ever for a Slurm job that was killed.
"""

from __future__ import annotations

import os
import pickle
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from opcache.builder.slurm.options import Options
from opcache.host import process
from opcache.host.deadline import within
from opcache.model.errors import BuildError, UsageError
from opcache.model.text import count
from opcache.settings import Settings

_SECONDS_TO_ANSWER = 120
_SECONDS_TO_APPEAR = 10  # for a result that another node has written
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT".split()
# A Slurm job that is pending for one of these reasons waits until an administrator changes the limit.
_NEVER_STARTS = re.compile(
    r"^(Partition(TimeLimit|NodeLimit|Config)|DependencyNeverSatisfied|Invalid|QOSMin|(QOS|Account)NotAllowed)"
    r"|PerJob|PerNode"
)
# The reason of a Slurm job that is pending because its QOS requires more GPUs. With DenyOnLimit, sbatch reports it.
_TOO_FEW_GPUS = "QOSMinGRES"


class Refusal(BuildError):
    """sbatch refused a Slurm job."""


class _Array(NamedTuple):
    function: Callable[[Any], Any]
    options: tuple[str, ...]


@dataclass(eq=False)
class Task:
    """One call. If it is submitted again, it gets another id and other files."""

    array: _Array
    argument: Any
    id: str = ""
    log: Path = Path()
    result: Path = Path()


class Outcome(NamedTuple):
    task: Task
    value: Any
    error: str | None


def ask(*command: str) -> process.Finished:
    """Run a Slurm command, without the environment variables that would change what it prints or does."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SINFO_", "SQUEUE_", "SCANCEL_"))}
    return process.run(command, {"PATH": os.defpath, **environment}, _SECONDS_TO_ANSWER)


class Queue:
    def __init__(self, options: Options, folder: str, settings: Settings, say: Callable[[str], None]) -> None:
        self.options, self.folder, self.say = options, folder, say
        self._settings = settings
        self._active: dict[str, Task] = {}
        self.has_failures = False
        self._has_added_gpu = False

    @staticmethod
    def require_slurm() -> None:
        for program in ("sbatch", "squeue", "sinfo", "srun"):
            if not shutil.which(program):
                raise UsageError(f"--slurm needs Slurm, and there is no {program} on PATH")
        try:
            import submitit  # noqa: F401
        except ImportError:
            raise UsageError("--slurm needs submitit; `pip install 'opcache[slurm]'` adds it") from None

    def submit(self, function: Callable[[Any], Any], arguments: Sequence[Any], more: Sequence[str]) -> list[Task]:
        """Submit the calls as one Slurm job array, with a GPU each if Slurm insists. `more` are further options."""
        array = _Array(function, tuple(more))
        tasks = [Task(array, argument) for argument in arguments]
        try:
            self._sbatch(tasks, array)
        except Refusal as refusal:
            # Match any mention of GPUs, because a site's submit filter words this refusal in its own way.
            if not (self._may_add_gpu(array) and re.search("gres|gpu", str(refusal), re.IGNORECASE)):
                raise
            try:
                self._sbatch_with_gpu(tasks)
            except Refusal as second:
                if str(second) == str(refusal):
                    raise
                raise Refusal(f"{refusal}\nWith one GPU, {second}") from None
        return tasks

    def outcomes(self, started: Callable[[Task], None] = lambda _: None) -> Iterator[Outcome]:
        """Yield the outcome of each submitted task, as it ends."""
        states: dict[str, tuple[str, str]] = {}
        begun: set[str] = set()
        ended: dict[str, float] = {}
        start = changed = time.monotonic()
        announced = ""
        while self._active:
            latest, now = self._states(), time.monotonic()
            if latest is not None:
                changed = now if _phases(latest) != _phases(states) else changed
                states = latest
            yield from self._resubmit_with_gpus(states)
            running = any(state == "RUNNING" for state, _ in states.values())
            limit = self._settings.queue_timeout + running * self._settings.build_timeout
            self._refresh_folder()
            for task in list(self._active.values()):
                state, reason = states.get(task.id, ("", ""))
                if task.id not in begun and (state == "RUNNING" or task.result.exists()):
                    begun.add(task.id)
                    started(task)
                if latest is not None and (not state or state in _ENDED):
                    ended.setdefault(task.id, now)
                else:
                    ended.pop(task.id, None)
                if task.result.exists():
                    yield self._finish(task, *_read(task))
                elif now - ended.get(task.id, now) > _SECONDS_TO_APPEAR:
                    yield self._finish(task, None, f"ended with no result{f' ({state})' if state else ''}")
                elif state == "PENDING" and _NEVER_STARTS.search(reason):
                    yield self._finish(task, None, f"can never start ({reason}){_advice(reason)}", ran=False)
                elif now - changed > limit:
                    last = f"{state}: {reason}" if latest is not None else "squeue does not answer"
                    error = f"was cancelled after {limit} s with no progress ({last})"
                    yield self._finish(task, None, error, ran=task.id in begun)
            reasons = sorted({reason for state, reason in states.values() if state == "PENDING"} - {"None"})
            if self._active and reasons and not running and now - changed > 5 and announced != ", ".join(reasons):
                announced = ", ".join(reasons)
                self.say(f"waiting up to {limit} s for Slurm to start {count(len(self._active), 'task')}: {announced}")
            time.sleep(min(0.5 + (now - start) / 30, 10) if self._active else 0)

    def cancel(self) -> None:
        if self._active:
            ask("scancel", *self._arrays())
            self._active.clear()

    def _sbatch(self, tasks: Sequence[Task], array: _Array) -> None:
        import submitit

        executor = submitit.SlurmExecutor(self.folder, max_num_timeout=0)
        # The time limit is the partition's default, and not submitit's five minutes.
        defaults = {"time": None, "wckey": None, "use_srun": False, "signal_delay_s": 0, "stderr_to_stdout": True}
        executor.update_parameters(job_name="opcache", setup=self.options.directives(array.options), **defaults)
        arguments = [task.argument for task in tasks]
        try:
            with self.options.hiding_variables(array.options):
                submitted = within(_SECONDS_TO_ANSWER, lambda: executor.map_array(array.function, arguments))
        except TimeoutError as error:
            raise BuildError(f"sbatch gave {error}") from None
        except submitit.core.utils.FailedJobError as error:
            raise Refusal(f"Slurm refused the job: {str(error).strip()}{_advice(str(error))}") from None
        for task, one in zip(tasks, submitted):
            self._active.pop(task.id, None)
            task.array, task.id, task.log, task.result = array, one.job_id, one.paths.stdout, one.paths.result_pickle
            self._active[task.id] = task

    def _may_add_gpu(self, array: _Array) -> bool:
        return not self.options.decide_gpus and not any(word.startswith("--gres") for word in array.options)

    def _sbatch_with_gpu(self, tasks: Sequence[Task]) -> None:
        function, options = tasks[0].array
        self._sbatch(tasks, _Array(function, (*options, self.options.one_gpu())))
        if not self._has_added_gpu:
            self._has_added_gpu = True
            self.say("Slurm runs no job without a GPU here, so each task asks for one")

    def _resubmit_with_gpus(self, states: dict[str, tuple[str, str]]) -> Iterator[Outcome]:
        """Replace the tasks that wait only because they ask for no GPU. Yield those that Slurm then refuses."""
        waiting = [task for task in self._active.values() if states.get(task.id, ("", ""))[0] == "PENDING"]
        arrays = {task.array for task in waiting if states[task.id][1] == _TOO_FEW_GPUS}
        for array in filter(self._may_add_gpu, arrays):
            tasks = [task for task in waiting if task.array == array]
            ask("scancel", *(task.id for task in tasks))
            try:
                self._sbatch_with_gpu(tasks)
            except Refusal as refusal:
                error = f"can never start ({_TOO_FEW_GPUS}). With one GPU, {refusal}"
                yield from (self._finish(task, None, error, ran=False) for task in tasks)

    def _finish(self, task: Task, value: Any, error: str | None, ran: bool = True) -> Outcome:
        del self._active[task.id]
        if error:
            self.has_failures = True
            ask("scancel", task.id)
            error = f"Slurm task {task.id} {error}{self._log_tail(task) if ran else ''}"
        return Outcome(task, value, error)

    def _log_tail(self, task: Task) -> str:
        try:
            lines = task.log.read_bytes()[-2000:].decode(errors="replace").splitlines()
        except OSError:
            return f". It left no log: if it ran, its node cannot write to {self.folder} (set OPCACHE_SLURM_DIR)"
        return "".join(f"\n  {line}" for line in [line for line in lines if not line.startswith("submitit INFO")][-5:])

    def _arrays(self) -> list[str]:
        return sorted({task.partition("_")[0] for task in self._active})

    def _states(self) -> dict[str, tuple[str, str]] | None:
        """Return each task's state and the reason for it, or None if the controller cannot be asked."""
        answer = ask(
            "squeue", "--noheader", "--array", "--states=all", "--format=%i|%T|%r", "-j", ",".join(self._arrays())
        )
        if not answer.ok and "Invalid job id" not in answer.output:
            return None
        rows = (line.strip().split("|", 2) for line in answer.output.splitlines())
        return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}

    def _refresh_folder(self) -> None:
        """Create and delete a file, since an NFS client caches a file's absence until it changes the folder."""
        with suppress(OSError):
            Path(self.folder, "refresh").touch()
            Path(self.folder, "refresh").unlink()


def _advice(reason: str) -> str:
    return ". Ask for as many GPUs as the QOS requires, as in --gres=gpu:4" if _TOO_FEW_GPUS in reason else ""


def _phases(states: dict[str, tuple[str, str]]) -> dict[str, str]:
    return {task: state for task, (state, _) in states.items()}


def _read(task: Task) -> tuple[Any, str | None]:
    try:
        status, value = pickle.loads(task.result.read_bytes())  # from this user's Slurm job, in a private folder
    except (OSError, pickle.UnpicklingError, EOFError) as error:
        return None, f"left a result that cannot be read ({error})"
    return (value, None) if status == "success" else (None, "failed")
