"""A tool's start, as the stand-in that runs in its place sees it."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from opcache.host.programs import STDIN, operands
from opcache.loader.watch import paths

NOT_FOUND = 127


class Call:
    def __init__(self, program: str, arguments: Sequence[str]) -> None:
        self.program, self.arguments, self.name = program, list(arguments), os.path.basename(program)
        # Python has changed its own copy of the variables: it may add LC_CTYPE, and the loader hides some.
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        self.inherited = dict(os.fsdecode(entry).partition("=")[::2] for entry in entries if entry)
        self.environment = paths.without_stand_ins(self.inherited)

    @cached_property
    def real(self) -> str | None:
        """Return the path of the tool that would have run without opcache, if the node has it."""
        if self.name.startswith("cc1"):
            ask = [self.environment.get("COLLECT_GCC", "gcc"), f"-print-prog-name={self.name}"]
            self.program = os.fsdecode(subprocess.check_output(ask, env=self.environment)).strip()
        return paths.real_tool(self.program, os.get_exec_path(self.environment))

    @cached_property
    def stdin_place(self) -> int | None:
        """Return the place of the argument that has the tool read its standard input, if one does."""
        return next((place for place in operands(self.arguments) if self.arguments[place] in STDIN), None)

    @cached_property
    def stdin(self) -> bytes:
        return sys.stdin.buffer.read() if sys.stdin else b""

    def pass_on(self, program: str | None = None) -> NoReturn:
        """Become the real tool, or fail as a shell does if there is none."""
        if (program := program or self.real) is None:
            print(f"{self.name}: not found", file=sys.stderr)
            sys.exit(NOT_FOUND)
        if "stdin" in vars(self):
            with tempfile.TemporaryFile(buffering=0) as file:
                file.write(self.stdin)
                file.seek(0)
                os.dup2(file.fileno(), 0)
        become(self.command(program), self.environment)

    def command(self, program: str) -> list[str]:
        """Return the job's command with this program, under the job's own name for it if that leads there too."""
        is_same = paths.located(self.program, os.get_exec_path(self.environment)) == program
        return [self.program if is_same else program, *self.arguments]


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two, and a program inherits that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)
