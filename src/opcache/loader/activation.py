"""The variables through which the loader reaches a job, and which mark the job's processes."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from opcache.settings import Settings, as_environment

BOOTSTRAP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")
JOB, COMMAND = "OPCACHE_JOB", "OPCACHE_COMMAND"


def job_environment(settings: Settings, command: Sequence[str] | None = None) -> dict[str, str]:
    """Return the variables that turn the loader on, with these settings, in every Python beneath this process."""
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != BOOTSTRAP]
    return {
        **as_environment({name: value for name, value in settings._asdict().items() if value is not None}),
        # They are all in the variables now, and a Python of another environment may have no reader of TOML.
        "OPCACHE_SETTINGS": os.devnull,
        **job_marks(command),
        "PYTHONPATH": os.pathsep.join([BOOTSTRAP, *(others if others != [""] else [])]),
    }


def job_marks(command: Sequence[str] | None = None) -> dict[str, str]:
    """Return the variables that name a job and its command. The job's first process sets them for the rest."""
    environ = os.environ
    if command is None and JOB in environ:
        return {}
    if "SLURM_STEP_ID" in environ:
        job = f"slurm-{environ.get('SLURM_JOB_ID')}.{environ['SLURM_STEP_ID']}"
    elif "LOCAL_RANK" in environ or "OMPI_COMM_WORLD_RANK" in environ:
        job = f"launcher-{os.getppid()}"
    else:
        job = (None if command else _fallback_job()) or os.urandom(8).hex()
    try:
        if command is None:
            with open("/proc/self/cmdline", "rb") as file:
                command = [sys.executable, *os.fsdecode(file.read()).split("\0")[1:-1]]
        # In hex, because DeepSpeed's launcher pastes the variables that it forwards into a shell line.
        started = os.fsencode("\0".join([os.getcwd(), *command])).hex()
    except OSError:
        started = ""
    return {JOB: job, COMMAND: started if len(started) < 32_000 else ""}


def _fallback_job() -> str | None:
    """Return the name by which this process's stand-ins know the job, or that this stand-in has been given."""
    fronts: Mapping[str, str] = getattr(vars(os.environ)["_data"], "fronts", os.environ)
    return fronts.get("_OPCACHE_JOB")


def job_command() -> tuple[str, list[str]] | None:
    """Return the folder in which the job was started, and its command."""
    try:
        folder, *command = os.fsdecode(bytes.fromhex(os.environ.get(COMMAND, ""))).split("\0")
    except ValueError:
        return None
    return (folder, command) if command else None
