"""One job of `scripts/benchmark triton` or `s3`, on the tests' stand-in for a GPU. Prints its seconds."""

import sys
import timeit
from time import perf_counter

import torch

KERNELS = int(sys.argv[2]) if sys.argv[2:] else 200

if sys.argv[1] == "kernels":
    start = perf_counter()
    import stand_in_device  # noqa: F401
    from own_kernels import marked

    x = torch.ones(16)
    for mark in range(KERNELS):
        marked[(1,)](x, mark)
    print(perf_counter() - start)
else:
    import launchers

    kinds = ["*fp32", "i32"] * 5 + ["fp32", "constexpr" if launchers.MINOR >= 3 else "i64", "i64"]
    launch = launchers.launcher(kinds)
    assert launchers.is_wide(launch) == (sys.argv[1] == "wide")
    arguments = (
        *launchers.leading(),
        *(torch.ones(1) if kind[0] == "*" else 0.5 if kind[0] == "f" else 7 for kind in kinds),
    )
    print(min(timeit.repeat(lambda: launch(*arguments), number=10_000, repeat=15)) / 10_000)
