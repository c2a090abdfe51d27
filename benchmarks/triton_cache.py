"""`scripts/benchmark triton`: cached kernels against stock's warm cache, and a launch through each launcher."""

from __future__ import annotations

from pathlib import Path

from benchmarks.timing import OPCACHE, run, show, triton_job


def triton(work: Path, rounds: int) -> None:
    job = triton_job(work)
    ours = (OPCACHE, "run", "--compile", "never", "--", *job)
    wide = {"OPCACHE_STORE": str(work / "wide")}
    run(OPCACHE, "warm", "triton", **wide)
    for what in ("kernels", "exact"):
        run(OPCACHE, "warm", "--", *job, what)
        run(*job, what)
        run(*ours, what)

    times = [(float(run(*job, "kernels")), float(run(*ours, "kernels"))) for _ in range(rounds)]
    stock = show("200 kernels, stock Triton's warm cache", [pair[0] for pair in times])
    seen = show("200 kernels, opcache on a node that has seen them", [pair[1] for pair in times])
    print(f"  {stock / seen:.2f} times faster")
    launches = [(run(*job, "exact"), run(*ours, "exact"), run(*ours, "wide", **wide)) for _ in range(rounds)]
    for label, column in zip(("stock's launcher", "a served exact launcher", "the wide launcher"), zip(*launches)):
        show(f"a launch with 13 arguments, {label}", list(map(float, column)), "us")
