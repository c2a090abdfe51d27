"""Make many calls at once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from threading import get_native_id
from typing import TypeVar

from opcache.host.deadline import ending_threads

T = TypeVar("T")
U = TypeVar("U")


def in_parallel(call: Callable[[T], U], items: Iterable[T], workers: int) -> Iterator[U]:
    """`map`, for calls that mostly wait. Only a few run ahead of the caller, so results do not pile up."""
    if workers < 2:
        yield from map(call, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    threads, running = list[int](), deque[Future[U]]()
    pool = ThreadPoolExecutor(workers, initializer=lambda: threads.append(get_native_id()))
    try:
        for item in items:
            running.append(pool.submit(call, item))
            if len(running) >= 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        ending_threads.extend(threads)
