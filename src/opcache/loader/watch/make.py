"""Start make so that its compilers are seen."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from opcache.host.programs import role_of, without_launcher

if TYPE_CHECKING:
    from opcache.loader.watch.gate import Gate

_HARMLESS = ("echo", "mkdir", "ar", "ranlib", "make:")
_SECONDS = 60


def prepared(command: list[str], given: Mapping[str, str], cwd: str, gate: Gate) -> tuple[list[str], dict[str, str]]:
    """Return make's command and the variables to add, with a stand-in for each compiler that is named by a path."""
    assigned = {name: value for name, equals, value in (word.partition("=") for word in command[1:]) if equals}
    rerouted = gate.compiler_variables(assigned)
    words = [f"{name}={rerouted[name]}" if (name := word.partition("=")[0]) in rerouted else word for word in command]
    if gate.cache.is_recording and not command[0].endswith("cmake") and _only_compiles(command, given, cwd):
        words.append("--always-make")  # or a recording would not see what an earlier run has left up to date
    return words, gate.compiler_variables(given)


def _only_compiles(command: list[str], given: Mapping[str, str], cwd: str) -> bool:
    """Return True if making everything again would do nothing but compile."""
    with suppress(OSError, subprocess.SubprocessError):
        planned = subprocess.run(
            [*command, "--always-make", "--dry-run", "--no-print-directory"],
            env={**given, "OPCACHE_DISABLE": "1"},
            cwd=cwd or None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=True,
        )
        lines = os.fsdecode(planned.stdout).replace("\\\n", " ").replace("&&", "\n").replace(";", "\n").splitlines()
        programs = [without_launcher(words)[0] for line in lines if (words := line.split())]
        return any(map(role_of, programs)) and all(role_of(one) or one in _HARMLESS for one in programs)
    return False
