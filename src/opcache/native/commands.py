"""The compiler commands of one build, and reading them out of a ninja file."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence
from typing import Any, NamedTuple

from opcache.model.errors import BuildError


class Compile(NamedTuple):
    command: str  # for a shell, in the build folder
    output: str
    device: bool


class Commands(NamedTuple):
    """What a library would run."""

    compiles: list[Compile]
    link: str  # with no compiles, it does the whole build; it is empty if `then` takes its place
    outputs: list[str]  # as paths under the build folder; the first is the one to load
    variables: dict[str, str]  # that the compilers read, and that are in the key
    per_gpu: bool  # whether the result depends on the GPU
    exact_gpu: bool  # whether it fits no later minor version
    ptx: list[str] | None = None  # the GPUs for which it holds PTX, if a job's list of GPUs bears on it
    tested: Sequence[str] = ()  # the CPU features by which the library chose its flags
    then: Sequence[Compile] = ()  # whole commands that run in turn after the compiles, and trace what they link
    printed: str = ""  # the name of a file of the build that is to hold what the compilers printed

    def texts(self) -> list[str]:
        """Return all that may hold a flag."""
        return [*(step.command for step in (*self.compiles, *self.then)), self.link, *self.variables.values()]

    @classmethod
    def from_json(cls, raw: list[Any]) -> Commands:
        made = cls([Compile(*entry) for entry in raw[0]], *raw[1:])
        return made._replace(then=[Compile(*entry) for entry in made.then])


def in_ninja_file(folder: str) -> list[tuple[str, str]]:
    """Return each command of the folder's build.ninja, with the file that it makes."""
    listing = subprocess.run(["ninja", "-t", "compdb"], cwd=folder, capture_output=True, text=True, check=False)
    if listing.returncode:
        raise BuildError(listing.stderr.strip())
    return [(edge["command"], edge["output"]) for edge in json.loads(listing.stdout) if edge["command"]]
