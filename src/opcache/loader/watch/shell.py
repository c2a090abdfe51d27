"""Find the tools that a shell command names, and reroute those that a shell would not find among the stand-ins."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from opcache.host.programs import LAUNCHERS, NVCC, role_of
from opcache.loader.watch.paths import BY_NAME, command_for

_MOST_BYTES = 2**16  # of a script
_WRAPPERS = "|".join(("exec", "env", "time", "nice", "nohup", "command", "if", "then", "else", "do", "!", *LAUNCHERS))
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
_WORD = rf"""(?:{_QUOTED}|[^\s;&|()<>`'"\\])"""
# A command's start with what may stand before its program, and the program. Quoted text is passed over whole.
_COMMAND = re.compile(rf"((?:^|[;&|(`\n{{])(?:\s*(?:\w+={_WORD}*|{_WRAPPERS})(?=\s))*[ \t]*)({_WORD}+)|{_QUOTED}")


def tools_in(text: str) -> list[str]:
    """Return the names of the tools that a command or a script mentions. CUDA's home counts as nvcc."""
    words = dict.fromkeys(re.findall(r"[\w.+-]+", re.sub(r"(?m)(^|\s)#.*", "", text)))
    return [
        NVCC if word.startswith("CUDA_") else word
        for word in words
        if role_of(word) or word in ("CUDA_HOME", "CUDA_PATH")
    ]


def text_of(command: Sequence[str], cwd: str) -> tuple[int | None, str]:
    """Return the place and the text of the command that a shell is given; or None, and the start of its script."""
    for place, word in enumerate(command[:-1]):
        if re.fullmatch(r"-[a-z]*c", word):
            return place + 1, command[place + 1]
        if place and not word.startswith("-"):
            break
    return None, _script_of(command, cwd)


def needs_gate(text: str) -> bool:
    """Return True if a command or a script may start a tool, or look for one."""
    return bool(tools_in(text) or re.search(r"\$\{?(CC|CXX)\b|(?m:^|[;&|(])\s*[cg]?make\b", text))


def rerouted(text: str) -> str:
    """Return the command with opcache before each tool that is named by a path, or by a name that has no stand-in."""

    def reroute(found: re.Match[str]) -> str:
        program = (found[2] or "").replace('"', "").replace("'", "")
        if not role_of(program) or program in BY_NAME or re.match(r"\w+=", program):
            return found[0]
        return f"{found[1]}{shlex.join(command_for('')[:-1])} {found[2]}"

    end = text.find("\n", text.find("<<")) if "<<" in text else -1  # what follows is a document, and not commands
    return _COMMAND.sub(reroute, text) if end < 0 else _COMMAND.sub(reroute, text[:end]) + text[end:]


def _script_of(command: Sequence[str], cwd: str) -> str:
    names = [word for word in command[:3] if word.endswith(".sh")] or [word for word in command[1:3] if word[:1] != "-"]
    with suppress(OSError, ValueError):
        if names and os.path.isfile(path := os.path.join(cwd, names[0])):
            with open(path, "rb") as file:
                return os.fsdecode(file.read(_MOST_BYTES))
    return ""
