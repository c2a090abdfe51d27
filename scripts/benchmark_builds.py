"""`scripts/benchmark warm`, `step` and `header`: how long builds take, and how good they are."""

from __future__ import annotations

import json
import os
import re
import resource
import shlex
import sys
import time
from pathlib import Path

from benchmark_timing import HERE, OPCACHE, run, show, timed

from opcache.host.capacity import compiler_slots
from opcache.host.extension import import_extension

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


def step(work: Path, rounds: int) -> None:
    import torch

    run(OPCACHE, "warm", "cpu_adam", *HERE)
    for prefix in ((), (OPCACHE, "run", "--")):
        run(*prefix, sys.executable, "-c", LOAD.format(SIX["cpu_adam"]))
    files = {
        "-march=native": work / "stock/cpu_adam/cpu_adam.so",
        HERE[-1]: next(work.glob("node/builds/**/cpu_adam.so")),
    }
    ops = {label: import_extension("cpu_adam", str(file)) for label, file in files.items()}
    for op in ops.values():
        op.create_adam(0, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, False)
    for size in (10**5, 3 * 10**7):  # in the CPU's cache, and beyond it
        tensors, times = [torch.rand(size) for _ in range(4)], {label: list[float]() for label in ops}
        for turn in range(1, 40 * rounds):
            for label, op in list(ops.items())[:: 1 if turn % 2 else -1]:
                start = time.perf_counter()
                op.adam_update(0, turn, 1e-3, 0.9, 0.999, 1e-8, 0.01, True, *tensors)
                times[label].append(time.perf_counter() - start)
        native, level = (show(f"a step of {size:,} parameters, {label}", times[label], "us") for label in ops)
        print(f"  {level / native:.3f} times as long")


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
