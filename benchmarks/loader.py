"""`scripts/benchmark loader`: what the loader adds to a Python that never imports torch."""

from __future__ import annotations

import sys
from pathlib import Path

import opcache
from benchmarks.timing import OPCACHE, show, timed


def loader(work: Path, rounds: int) -> None:
    bootstrap = str(Path(opcache.__file__).with_name("loader") / "bootstrap")
    python = (sys.executable, "-c", "pass")
    starts = [
        (timed(*python), timed(*python, PYTHONPATH=bootstrap), timed(OPCACHE, "run", "--", *python))
        for _ in range(rounds * 10)
    ]
    show("a Python that does nothing", [plain for plain, _, _ in starts])
    show("  the loader adds", [loader - plain for plain, loader, _ in starts])
    show("  `opcache run` adds, the loader included", [whole - plain for plain, _, whole in starts])
