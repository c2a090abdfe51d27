"""The variables that lead programs other than Python to the stand-ins. A job's own `os.environ` does not show them."""

import os
import sys

from opcache.host.programs import is_stand_in, real_home

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence

TOOLS = os.path.join(os.path.dirname(__file__), "tools")
# The Python that a stand-in runs in, and a name for the job if it has no other. Only a Python of the job's sets that.
PYTHON, FALLBACK_JOB = "_OPCACHE_PYTHON", "_OPCACHE_JOB"
PYTHON_PATH = "_OPCACHE_PYTHONPATH"  # the job's own, where it starts a program with other variables
AS_IS = "_OPCACHE_AS_IS"  # tells a stand-in to run the real tool, and count that
# These take the PATH to nodes that may lack this one's tools, and are started without the stand-ins on it.
SLURM = ("srun", "sbatch", "salloc")
FOLDERS = {"gnu": ("cc", "c++", "gcc", "g++"), "clang": ("clang", "clang++"), "ninja": ("ninja",), "slurm": SLURM}
BY_NAME = frozenset(name for names in FOLDERS.values() for name in names)  # a shell finds these among the stand-ins
FIRST_COMMAND = "--job"  # in place of a program's name, for the command that `opcache run` is given


def command_for(program: str) -> "list[str]":
    """Return the words that start opcache in place of a program."""
    return [sys.executable, f"{TOOLS}/main.py", program]


def fronts(is_there: "Callable[[str], object]", for_nvcc: "str | None" = None) -> "dict[str, str]":
    """Return what goes before each variable's own value, for the stand-ins of the tools that are there.

    nvcc's is only ever that of an offered home, because a script may take the folder above it for CUDA's.
    """
    folders = [f"{TOOLS}/{folder}" for folder, names in FOLDERS.items() if any(map(is_there, names))]
    # gcc looks in COMPILER_PATH for its inner programs, and so is seen even if it is started by an absolute path.
    return {"PATH": ":".join(filter(None, [for_nvcc, *folders, f"{TOOLS}/which"])), "COMPILER_PATH": f"{TOOLS}/inner"}


def launch_fronts(folders: "Sequence[str]") -> "dict[str, str]":
    """Return those for a job's first command."""
    return {**fronts(lambda name: located(name, folders)), PYTHON: sys.executable}


def is_disabled(environment: "Mapping[str, str]") -> bool:
    return environment.get("OPCACHE_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def with_stand_ins(environment: "Mapping[str, str]", before: "Mapping[str, str]") -> "dict[str, str]":
    own = {"PATH": os.defpath, **without_stand_ins(environment)}
    return {**own, **{name: ":".join(filter(None, [front, own.get(name)])) for name, front in before.items()}}


def without_stand_ins(environment: "Mapping[str, str]") -> "dict[str, str]":
    kept = {
        name: value for name, value in environment.items() if name not in (PYTHON, PYTHON_PATH, FALLBACK_JOB, AS_IS)
    }
    for name in kept.keys() & {"PATH", "COMPILER_PATH"}:
        entries = [entry for entry in kept.pop(name).split(":") if "/opcache/loader/watch/tools/" not in entry]
        kept.update({name: ":".join(entries)} if entries else {})
    return kept


def located(program: str, folders: "Iterable[str]", cwd: str = "") -> "str | None":
    """Return the path of the program that a start would run, or None if there is none."""
    paths = (os.path.join(cwd, folder, program) for folder in ([""] if "/" in program else folders))
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def real_tool(program: str, folders: "Sequence[str]", cwd: str = "") -> "str | None":
    """Return the path of the node's own tool, passing over the stand-ins."""
    own = [folder for folder in folders if not is_stand_in(os.path.dirname(folder))]
    if "/" in program and is_stand_in(home := os.path.dirname(os.path.dirname(program))):
        program, own = os.path.basename(program), [f"{real_home(home) or os.devnull}/bin", *own]
    return located(program.rpartition("/")[2] if program.startswith(TOOLS) else program, own, cwd)
