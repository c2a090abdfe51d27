"""`scripts/benchmark header`: what a precompiled header would save."""

from __future__ import annotations

import json
import os
import re
import shlex
from pathlib import Path

from benchmarks.timing import HERE, OPCACHE, run, timed


def header(work: Path, rounds: int) -> None:
    """cpu_adam's own commands, with and without a precompiled torch/extension.h."""
    run(OPCACHE, "warm", "cpu_adam", *HERE)
    shown = json.loads(run(OPCACHE, "show", "cpu_adam", "--json"))
    *compiles, _ = shown["builds"][0]["manifest"]["provenance"]["commands"]
    os.chdir(work)
    Path("shared.h").write_text("#include <torch/extension.h>\n")
    flags = re.sub(r" (-c|-o|-MF) \S+| -MD\b", "", compiles[0])
    making = timed(*shlex.split(flags), "-x", "c++-header", "shared.h", "-o", "shared.h.gch")
    print(f"making the header: {making:.0f} s, {os.path.getsize('shared.h.gch') / 1e6:.0f} MB")
    for command in map(shlex.split, compiles):
        plain, shared = timed(*command), timed(*command, "-include", "shared.h", "-Werror=invalid-pch")
        print(f"{Path(command[command.index('-c') + 1]).name}: {plain:.0f} s without it, {shared:.0f} s with it")
    os.unlink("shared.h.gch")
