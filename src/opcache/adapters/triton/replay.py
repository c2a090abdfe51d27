"""Share a recipe's kernels out among processes that each run `replay`, and collect their answers."""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opcache.adapters.triton import worker
from opcache.host import process
from opcache.host.folder import scratch_folder

Task = tuple[Mapping[str, Any], str]  # a kernel's entry, and a GPU
Batch = tuple[list[int], bool]  # the indices of one process's tasks, and whether its torch is shown the GPU
_POLL_SECONDS = 0.02


def answers(
    tasks: Sequence[Task], slots: int, timeout: float, node_folder: str | None, build: bool
) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """Each task's index and answer, as they come. Closing the generator ends every process.

    An answer has `skipped` or `error`; or else `inputs`, and with `build` also `files`, `main` and `seconds`.
    """
    by_gpu: dict[str, list[int]] = {}
    for index, (_, gpu) in enumerate(tasks):
        by_gpu.setdefault(gpu, []).append(index)
    # Each process pays for importing the kernels' modules, which is all the work there is without `build`.
    parts = -(-slots // len(by_gpu)) if build and tasks else 1
    queue = deque((some[part::parts], True) for some in by_gpu.values() for part in range(min(parts, len(some))))
    running: list[_Share] = []
    with scratch_folder(node_folder) as scratch:
        try:
            while queue or running:
                while queue and len(running) < slots:
                    running.append(_Share(tasks, queue.popleft(), scratch, node_folder, build))
                for share in list(running):
                    yield from share.collect(timeout)
                    if share.done:
                        running.remove(share)
                        share.child.stop()
                        queue += share.retries
                time.sleep(_POLL_SECONDS)
        finally:
            for share in running:
                share.child.stop()


class _Share:
    def __init__(self, tasks: Sequence[Task], batch: Batch, scratch: str, node_folder: str | None, build: bool) -> None:
        indices, self._shown = batch
        self._left = deque(enumerate(indices))
        self._modules = {index: tasks[index][0]["name"].partition(":")[0] for index in indices}
        self._not_imported: list[int] = []
        self._apart: list[Batch] = []
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._since = time.monotonic()
        orders = [[tasks[index][0] for index in indices], tasks[indices[0]][1], node_folder, build, self._shown]
        (self._folder / worker.ORDERS).write_text(json.dumps(orders))
        # The user's own environment, which their modules may need. Triton's hash covers what of it changes the code.
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_CACHE_MANAGER"}
        environment.update(OPCACHE_DISABLE="1", CUDA_VISIBLE_DEVICES="", TRITON_CACHE_DIR=f"{self._folder}/cache")
        command = process.python_command(worker.__name__, str(self._folder))
        with (self._folder / "log").open("wb") as log:
            self.child = process.Child(command, environment, os.getcwd(), log)

    @property
    def done(self) -> bool:
        return not self._left

    @property
    def retries(self) -> list[Batch]:
        """A module that really uses the GPU when torch reports one may still import where torch reports none."""
        return [*self._apart, *([(self._not_imported, False)] if self._not_imported else [])]

    def collect(self, timeout: float) -> Generator[tuple[int, dict[str, Any]], None, None]:
        ended = self.child.process.poll() is not None
        while self._left and (own := self._folder / str(self._left[0][0]) / worker.ANSWER).exists():
            files = {path.name: path.read_bytes() for path in own.parent.glob("files/*")}
            index, answer = self._left.popleft()[1], json.loads(own.read_bytes())
            if answer.pop("not imported", False) and self._shown:
                self._not_imported.append(index)
            else:
                yield index, {**answer, "files": files}
            self._since = time.monotonic()
        if self._left and (ended or time.monotonic() - self._since > timeout):
            last_line = (self._folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            what = f"died: {last_line or 'it was killed'}" if ended else f"gave no answer within {timeout:g} s"
            left = [index for _, index in self._left]
            self._left.clear()
            modules = dict.fromkeys(self._modules[index] for index in left)
            if len(modules) > 1:  # only one of them may be at fault
                self._apart = [([i for i in left if self._modules[i] == module], self._shown) for module in modules]
            else:
                yield from ((i, {"error": f"the process that imports {self._modules[i]} {what}"}) for i in left)
