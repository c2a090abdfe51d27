"""`scripts/benchmark step`: cpu_adam built for a generic CPU level, against -march=native."""

from __future__ import annotations

import sys
import time
from pathlib import Path

from benchmarks.timing import HERE, OPCACHE, run, show
from benchmarks.warm import LOAD, SIX
from opcache.host.extension import import_extension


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
