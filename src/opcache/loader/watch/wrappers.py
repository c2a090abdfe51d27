"""Find the command inside one such as `timeout 60 COMMAND` or `env CC=gcc COMMAND`."""

from __future__ import annotations

import getopt
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Each wrapper's short and long options, and how many operands stand before its command.
_SYNTAX = {
    "env": ("iu:C:v", "ignore-environment unset= chdir=", 0),
    "nice": ("n:0123456789", "adjustment=", 0),
    "ionice": ("c:n:t", "class= classdata= ignore", 0),
    "time": ("f:o:apqv", "format= output= append portability quiet verbose", 0),
    "timeout": ("k:s:v", "kill-after= signal= foreground preserve-status verbose", 1),
    "taskset": ("ac", "all-tasks cpu-list", 1),
    "nohup": ("", "", 0),
    "stdbuf": ("i:o:e:", "input= output= error=", 0),
    "setsid": ("cfw", "ctty fork wait", 0),
}


class Wrapped(NamedTuple):
    wrapper: list[str]
    command: list[str]
    variables: Mapping[str, str] | None  # the command's, if the wrapper changes them
    cwd: str


def unwrapped(command: Sequence[str], variables: Mapping[str, str], cwd: str) -> Wrapped | None:
    """Return the parts of a wrapper's command, or None if it runs nothing or has an option that is not known here."""
    name = os.path.basename(command[0])
    short, long, operands = _SYNTAX[name]
    try:
        options, rest = getopt.getopt(list(command[1:]), short, long.split())
    except getopt.GetoptError:
        return None
    rest, own = rest[operands:], dict(variables)
    if name == "env":
        for option, value in options:
            cwd = os.path.join(cwd, value) if option in ("-C", "--chdir") else cwd
            own.pop(value, None) if option in ("-u", "--unset") else None
            own.clear() if option in ("-i", "--ignore-environment") else None
        while rest and (rest[0] == "-" or "=" in rest[0]):
            word = rest.pop(0)
            own = {} if word == "-" else {**own, word.partition("=")[0]: word.partition("=")[2]}
    return Wrapped(list(command[: -len(rest)]), rest, own if name == "env" else None, cwd) if rest else None
