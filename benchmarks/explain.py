"""`scripts/benchmark explain`: the time and memory of explaining logs of 1 GB."""

from __future__ import annotations

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.timing import OPCACHE, ROOT, show, timed

SIZE = 10**9
LOGS = ROOT / "tests/data/logs"


def explain(work: Path, rounds: int) -> None:
    chance, cause = random.Random(0), (LOGS / "compute-89-old-nvcc.log").read_bytes()
    step = "[rank{}]: [INFO] [logging.py:96:log_dist] step={}, lr={:.8f}, error: {:.4f}, loss: {:.4f}\n"
    steps = "".join(step.format(n % 8, n, *(chance.random() for _ in range(3))) for n in range(9000)).encode()
    samples = b"".join(path.read_bytes() for path in sorted(LOGS.glob("*.log")))
    fillers = {"training's lines": steps, "one line": steps.replace(b"\n", b" "), "every sample, repeated": samples}
    log = work / "job.log"
    for label, filler in fillers.items():
        with log.open("wb") as file:
            file.writelines(filler for _ in range(SIZE // len(filler) + 1))
            file.write(cause.replace(b"\n", b" ") if label == "one line" else cause)
        rows = [(*_explained(log), timed("grep", "-c", "Unsupported gpu", str(log))) for _ in range(rounds)]
        ours, grep = show(f"1 GB of {label}", [row[0] for row in rows]), show("  grep", [row[2] for row in rows])
        print(f"  {ours / grep:.0f} times as long as grep for one phrase, in {max(row[1] for row in rows):.0f} MB")
    log.unlink()


def _explained(log: Path) -> tuple[float, float]:
    start = time.perf_counter()
    with subprocess.Popen([OPCACHE, "explain", "--json", log], stdout=subprocess.PIPE) as process:
        assert process.stdout
        causes, usage = json.load(process.stdout)["causes"], os.wait4(process.pid, 0)[2]
    if "unsupported-gpu-arch" not in [cause["id"] for cause in causes]:
        sys.exit(f"the cause was not found: {causes}")
    return time.perf_counter() - start, usage.ru_maxrss / 1000
