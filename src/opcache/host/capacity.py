"""How many compilers this process can afford to run at once."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

# nvcc on torch's headers peaks near this.
MEMORY_PER_COMPILER = 2560 * 2**20


def compiler_slots(root: Path = Path("/")) -> int:
    """The least of the CPUs that affinity and the cgroup allow, and of what the memory holds."""
    cpus, memory = [len(os.sched_getaffinity(0))], usable_memory(root)
    for folder in _cgroups(root):
        quota = _text(folder / "cpu.max").split() or [
            _text(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")
        ]
        if len(quota) == 2 and all(map(str.isdigit, quota)):
            cpus.append(math.ceil(int(quota[0]) / int(quota[1])))
    return max(1, min(cpus if memory is None else [*cpus, memory // MEMORY_PER_COMPILER]))


def usable_memory(root: Path = Path("/")) -> int | None:
    """The least of what is free and what the cgroup allows."""
    lines = _text(root / "proc/meminfo").splitlines()
    sizes = [int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:")]
    for folder in _cgroups(root):
        limits = (_text(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
        sizes += [int(limit) for limit in limits if limit.isdigit()]
    return min(sizes, default=None)


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's cgroups, of either version, and all above them: Slurm sets its limits on the job, not the task."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for controller in {"", "cpu", "memory"}.intersection(controllers.split(",")):
            yield from (root / "sys/fs/cgroup" / controller / folder for folder in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
