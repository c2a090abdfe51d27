"""Run child processes with a known environment and a time limit, and leave none of them running."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

from opcache.host.descriptor import Descriptor
from opcache.model.errors import OpcacheError

_ANSWER = "opcache answers: "  # marks the answer among whatever else a library prints

# The variables that a tool needs to start and to find its own files. Any other could change the code unseen, or put
# a credential into a log.
_ALLOWED = (
    "PATH HOME USER LOGNAME LD_LIBRARY_PATH PYTHONHOME PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX CONDA_PREFIX "
    "VIRTUAL_ENV CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH COMPILER_PATH GCC_EXEC_PREFIX "
    "CONDA_BUILD_SYSROOT CUDA_INC_PATH CUDNN_HOME CUDNN_PATH HIP_CLANG_PATH HIP_DEVICE_LIB_PATH "
    "CUTLASS_PATH CUTLASS_ROOT CUTLASS_HOME CCL_ROOT DS_NVCC_THREADS CFLAGS LDFLAGS "
    "TRITON_LIBHIP_PATH ROCM_PATH HIP_PATH"
)


def clean_environment() -> dict[str, str]:
    kept = {name: os.environ[name] for name in _ALLOWED.split() if name in os.environ}
    # Set LC_ALL, because diagnostics are matched in English.
    return {"PATH": os.defpath, **kept, "LC_ALL": "C", "PYTHONUTF8": "1", "OPCACHE_DISABLE": "1"}


def python_command(module: str, *arguments: str) -> list[str]:
    """Return a command that calls a module's `main(*arguments)`, in a Python with this one's `sys.path`."""
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    code = f"import sys; del sys.path[0]; import json; sys.path[:] = json.loads(sys.argv[1]); import {module} as m; "
    return [sys.executable, "-c", code + "m.main(*sys.argv[2:])", json.dumps(path), *arguments]


class Child:
    """A process in a group of its own. The whole group ends on `stop`, or when this process does, however it dies."""

    # The watcher blocks on a pipe that only this process can write to, and so wakes when this process is gone.
    _WATCHED = 'exec 9<&0 </dev/null; (read -r _ <&9; kill -9 0) >/dev/null 2>&1 & exec "$@" 9<&-'

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str, output: IO[bytes] | int) -> None:
        watched, lifeline = os.pipe()
        self._lifeline = Descriptor(lifeline)
        try:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", self._WATCHED, "sh", *command],
                env=env,
                cwd=cwd,
                stdin=watched,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except BaseException:
            self._lifeline.close()
            raise
        finally:
            os.close(watched)

    def stop(self) -> None:
        # The watcher keeps the group's id from being reused, even after the process itself has been waited for.
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):  # one stuck on a dead mount cannot even be killed
            self.process.wait(10)
        if self.process.stdout:
            self.process.stdout.close()


class Finished(NamedTuple):
    ok: bool
    output: str


def run(command: Sequence[str], env: Mapping[str, str], seconds: float, cwd: str = "/") -> Finished:
    """Run a command to its end. One that cannot start, or runs out of time, is returned as failed."""
    if not shutil.which(command[0], path=env["PATH"]):
        return Finished(False, f"cannot run {command[0]}: it is missing or not executable")
    child = Child(command, env, cwd, subprocess.PIPE)
    try:
        output, _ = child.process.communicate(timeout=seconds)
        return Finished(child.process.returncode == 0, output.decode(errors="replace"))
    except subprocess.TimeoutExpired:
        return Finished(False, f"{command[0]} did not finish within {seconds:g} s")
    finally:
        child.stop()


class NoAnswer(OpcacheError):
    """A child process gave no answer. The message is the last line that it printed."""


def ask(module: str, *arguments: str) -> Any:
    """Run a module's `main` in a new process, where it may import anything, and return what it passes to `answer`."""
    output = run(python_command(module, *arguments), clean_environment(), 300).output
    if _ANSWER not in output:
        raise NoAnswer(output.strip().rpartition("\n")[2])
    return json.loads(output.rpartition(_ANSWER)[2].partition("\n")[0])


def answer(value: object) -> None:
    print(_ANSWER + json.dumps(value))
