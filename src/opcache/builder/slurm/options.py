"""The options that a user passes on to sbatch."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opcache.model.errors import UsageError

# The long form of each short option that matters here.
_LONG = {
    "-A": "--account",
    "-a": "--array",
    "-C": "--constraint",
    "-c": "--cpus-per-task",
    "-D": "--chdir",
    "-e": "--error",
    "-G": "--gpus",
    "-J": "--job-name",
    "-M": "--clusters",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-Q": "--quiet",
    "-q": "--qos",
    "-t": "--time",
    "-W": "--wait",
    "-w": "--nodelist",
    "-x": "--exclude",
}
_OURS = "array chdir clusters error nodes ntasks ntasks-per-node output parsable quiet test-only wait wrap".split()
_NODES = ("--nodelist", "--exclude")  # `Partition` passes these on, as sbatch would want all listed nodes at once
_VARIABLES = {"--time": "TIMELIMIT", "--mem": "MEM_PER_NODE", "--array": "ARRAY_INX"}  # others use the option's name


def _full_name(name: str) -> str:
    """Return an option's full name, given its short form or any prefix of it, as sbatch allows."""
    known = {*_LONG.values(), *(f"--{one}" for one in _OURS)}
    longer = [one for one in known if one.startswith(name) and name not in known and len(name) > 3]
    return min(longer, key=len) if longer else _LONG.get(name, name)


def _variable(option: str) -> str:
    return "SBATCH_" + _VARIABLES.get(option, option[2:].upper().replace("-", "_"))


class Options:
    def __init__(self, words: Sequence[str]) -> None:
        self._values: dict[str, str] = {}
        self._lines: list[tuple[str, list[str]]] = []
        for word in words:
            if not word.isprintable():
                raise UsageError(f"--slurm: {word!r} has a control character in it")
            if word.startswith("-") and len(word) > 1:
                name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
                self._lines.append((_full_name(name), [word]))
                self._values[_full_name(name)] = value
            elif self._lines and len(self._lines[-1][1]) == 1:
                self._lines[-1][1].append(word)
                self._values[self._lines[-1][0]] = word
            else:
                raise UsageError(f"--slurm takes sbatch's options, and {word!r} is none")
        for name, value in self._values.items():
            if name[2:] in _OURS and not (name.startswith(("--nodes", "--ntasks")) and value == "1"):
                raise UsageError(f"--slurm cannot take {name}: each build is one task of a job array that opcache runs")

    def value(self, name: str) -> str | None:
        return self._values.get(name) or os.environ.get(_variable(name))

    def has(self, *starts: str) -> bool:
        variables = tuple(f"SBATCH_{start[2:].upper().replace('-', '_')}" for start in starts)
        return any(name.startswith(starts) for name in self._values) or any(v.startswith(variables) for v in os.environ)

    @property
    def decide_gpus(self) -> bool:
        """Return True if the user has said how many GPUs a Slurm job gets. A `--gres` may name only other resources."""
        resources = f"{self.value('--gres') or ''},{self.value('--tres-per-task') or ''}"
        return self.has("--gpus") or bool(re.search(r"(^|[,/:])(gpu|none)\b", resources, re.IGNORECASE))

    def one_gpu(self, gpu: str = "gpu") -> str:
        """Return the option that adds one such GPU to the user's own generic resources."""
        return "--gres=" + ",".join(filter(None, [self.value("--gres"), f"{gpu}:1"]))

    def directives(self, more: Sequence[str]) -> list[str]:
        """Return #SBATCH lines for the user's options and then `more`. If an option is repeated, the later wins."""
        lines = [line for name, line in self._lines if name not in _NODES]
        return [f"#SBATCH {shlex.join(line)}" for line in (*lines, *([word] for word in more))]

    @contextmanager
    def hiding_variables(self, more: Sequence[str]) -> Iterator[None]:
        """Hide these options' SBATCH_ variables. Those override a script's lines, but must not beat a command line."""
        given = [*self._values, *(word.partition("=")[0] for word in more), *(f"--{name}" for name in _OURS)]
        names = set(map(_variable, given))
        hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
        try:
            yield
        finally:
            os.environ.update(hidden)
