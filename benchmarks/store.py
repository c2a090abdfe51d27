"""`scripts/benchmark store`: a look-up, ls, verify and gc, in folder stores full of the tests' sample builds."""

from __future__ import annotations

import time
from pathlib import Path

from benchmarks.timing import OPCACHE, show, timed
from opcache.store import open_store

SIZES = (100, 10_000, 100_000)


def store(work: Path, rounds: int) -> None:
    import samples

    stores = {size: open_store(str(work / f"store{size}"), 120) for size in SIZES}
    for number in range(max(SIZES)):
        made = samples.archive(samples.request(number=str(number)))  # all of one name, which is the worst case
        for path in (Path(one.location, made.build.path) for size, one in stores.items() if number < size):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(made.data)

    def look_up(size: int, turn: int) -> float:
        wanted, start = samples.request(number=str(turn * 7919 % size)), time.perf_counter()
        next(samples.search(stores[size], wanted=wanted)[0].accepted())
        return time.perf_counter() - start

    columns = zip(*([look_up(size, turn) for size in SIZES] for turn in range(200 * rounds)))
    medians = [show(f"a look-up among {size:,} builds", list(times), "us") for size, times in zip(SIZES, columns)]
    print(f"  {medians[-1] / medians[0]:.2f} times as long")
    for command in (["ls"], ["verify"], ["gc", "--older-than", "1d"]):
        rows = [[timed(OPCACHE, *command, "--store", stores[n].location) for n in SIZES[1:]] for _ in range(rounds)]
        few, many = (show(f"{command[0]} of {n:,} builds", list(times)) for n, times in zip(SIZES[1:], zip(*rows)))
        print(f"  {many / few:.1f} times as long")
