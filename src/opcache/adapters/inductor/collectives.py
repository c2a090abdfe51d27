"""Notice a collective that is started while a graph is being compiled. Some of Inductor's passes run one.

Every rank must then compile that graph itself. One that waited for a lock, or had a hit, would leave the rest stuck.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

REASON = "the ranks compile it together, through a collective"
_SECONDS_BETWEEN_LOOKS = 0.2


class Collectives:
    """Tells whether this process has started a collective since this was made, and until `stop`."""

    def __init__(self) -> None:
        self._before = _counts()
        self._seen = False
        self._stopped = threading.Event()

    def have_run(self) -> bool:
        if not self._stopped.is_set():
            self._seen |= any(count != self._before.get(group, 0) for group, count in _counts().items())
        return self._seen

    def stop(self) -> None:
        self.have_run()
        self._stopped.set()

    def call_at_first(self, callback: Callable[[], None]) -> None:
        """Call back from another thread, since the compiling one is then blocked in the collective."""

        def watch() -> None:
            while not self._stopped.wait(_SECONDS_BETWEEN_LOOKS):
                if self.have_run():
                    callback()
                    return

        if self._before:
            threading.Thread(target=watch, name="opcache-collectives", daemon=True).start()


def _counts() -> dict[Any, int]:
    """Return how many collectives each process group has started."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    counts = {}
    for group in list(world.pg_map) if world else ():
        for device in getattr(group, "_device_types", ()):  # one group may use gloo for the CPU and NCCL for a GPU
            with suppress(RuntimeError, AttributeError):  # a backend that does not count
                counts[group, device.type] = group._get_backend(device)._get_sequence_number_for_group()
    return counts
