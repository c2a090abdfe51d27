"""Find out who wants a tool: a package of the job's, a library with an adapter, a probe, or an installer."""

import os
import sys

from opcache.adapters.registry import ADAPTERS, GO_BETWEENS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from types import FrameType

# What `asker` returns in place of a package. DECLINED is a library that builds what its adapter could not cache.
PROBE, ADAPTED, DECLINED = "<probe>", "<adapted>", "<declined>"
_PLUMBING = frozenset(
    "os posixpath shutil subprocess asyncio collections _collections_abc distutils setuptools".split()
)
# These compile a few lines to learn about the machine, and throw the result away.
_PROBES = frozenset("find_library _findLib_gcc _findLib_ld has_function try_compile try_link try_run try_cpp".split())
_INSTALLERS = frozenset("pip pip3 setup.py _in_process.py pyproject-build easy_install conda-build maturin".split())
_WITH_INSTALL_COMMANDS = frozenset("uv poetry pdm hatch flit conda mamba micromamba".split())
_INSTALL_COMMANDS = frozenset("pip install sync add build create update".split())
_is_installing: "list[bool]" = []


def asker() -> str:
    """Return the package whose code is asking, or one of the three marks above. opcache's own code is a probe."""
    frames = [(str(frame.f_globals.get("__name__")), frame.f_code.co_name) for frame in frames_above()]
    frames = [frame for frame in frames if frame[0] != "opcache.loader" and not frame[0].startswith(__package__)]
    is_probe = any(function in _PROBES and ("distutils" in module or "ctypes" in module) for module, function in frames)
    if is_probe or is_installing():
        return PROBE
    through_library = False
    for module, function in frames:
        package = module.partition(".")[0]
        if module in GO_BETWEENS and function != "<module>":
            through_library = True
        elif package == "opcache":
            return DECLINED if through_library else PROBE
        elif package in ADAPTERS:
            return DECLINED if any(name.startswith("opcache.adapters.") for name, _ in frames) else ADAPTED
        elif package not in _PLUMBING:
            return os.path.basename(sys.argv[0] if sys.argv else "") or "the job" if "main__" in package else package
    return "the job"


def names_variable(names: "Sequence[str]") -> bool:
    """Return True if the caller of `os.environ` has asked for one of these variables, and is not copying them all."""
    for frame in frames_above():
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if not module.startswith("opcache.loader") and code.co_name != "__getitem__":
            is_direct = code.co_name in ("get", "getenv", "__contains__", "setdefault", "expandvars")
            return is_direct or any(name in repr(code.co_consts) for name in names)
    return False


def is_installer(command: "Sequence[str]") -> bool:
    """Return True for a command that installs or builds a package. What that compiles is not the job's."""
    program, *rest = [os.path.basename(word) for word in command] or [""]
    if program.startswith("python"):
        if "-c" in rest[:3]:  # as uv and pip run a build backend
            return any(mark in word for word in command for mark in ("backend.build_", "_build_wheel", "setup.py'"))
        while rest and rest[0].startswith("-") and rest[0] != "-m":
            del rest[0]
        if rest[:2] == ["-m", "build"]:
            return True
        program, *rest = (rest[1:] if rest[:1] == ["-m"] else rest) or [""]
    verb = next((word for word in rest if not word.startswith("-")), "")
    is_pip = program.rstrip("0123456789.") == "pip"
    return is_pip or program in _INSTALLERS or (program in _WITH_INSTALL_COMMANDS and verb in _INSTALL_COMMANDS)


def is_installing() -> bool:
    """Return True if this process is an installer, or runs beneath one."""
    if not _is_installing:
        _is_installing.append(any(map(is_installer, commands_above())))
    return _is_installing[0]


def commands_above() -> "Iterator[list[str]]":
    """Yield this process's command, and then those of its ancestors."""
    process = "self"
    try:
        for _ in range(100):
            with open(f"/proc/{process}/cmdline", "rb") as command, open(f"/proc/{process}/stat", "rb") as status:
                yield os.fsdecode(command.read()).split("\0")[:-1]
                process = status.read().rpartition(b") ")[2].split()[1].decode()
    except (OSError, IndexError):
        return


def frames_above() -> "Iterator[FrameType]":
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
