"""`scripts/benchmark warm`: six ops against stock DeepSpeed, and a `warm` with nothing to do."""

from __future__ import annotations

import json
import resource
import sys
from pathlib import Path

from benchmarks.timing import HERE, OPCACHE, run, show, timed
from opcache.host.capacity import compiler_slots

SIX = {
    "cpu_adam": "CPUAdamBuilder",
    "cpu_adagrad": "CPUAdagradBuilder",
    "cpu_lion": "CPULionBuilder",
    "fused_adam": "FusedAdamBuilder",
    "deepspeed_shm_comm": "ShareMemCommBuilder",
    "pin_memory": "PinMemoryBuilder",
}
LOAD = "from deepspeed.accelerator import get_accelerator\nget_accelerator().create_op_builder({!r}).load()\n"


def warm(work: Path, rounds: int) -> None:
    """Older releases of DeepSpeed have only some of the six for the CPU accelerator."""
    offered = json.loads(run(OPCACHE, "warm", "all", "--dry-run", "--json", *HERE))["requests"]
    ops = {name: builder for name, builder in SIX.items() if any(one["name"] == name for one in offered)}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    ours = timed(OPCACHE, "warm", *ops, *HERE)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    busy, cores = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, compiler_slots()
    print(f"opcache warm, {len(ops)} ops: {ours:.0f} s for {busy:.0f} s of CPU on {cores} cores")
    print(f"  {ours / (busy / cores):.2f} times the CPU time over the cores")
    stock = timed(sys.executable, "-c", "".join(map(LOAD.format, ops.values())))
    print(f"stock, one by one: {stock:.0f} s, {stock / ours:.2f} times as long")
    show("a warm with nothing to do", [timed(OPCACHE, "warm", *ops, *HERE) for _ in range(rounds)])
