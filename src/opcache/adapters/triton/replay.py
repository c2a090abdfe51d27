"""Make a recipe's kernels again: share them out among workers in the builder's pool, and collect the answers.

An answer has `skipped` or `error`. Or else it has `inputs`, and if the kernel was built, `files`, `main` and `seconds`.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from opcache.adapters.protocol import Made, Scope, Task
from opcache.host import process
from opcache.host.folder import scratch_folder
from opcache.model.request import Inputs, Request

if TYPE_CHECKING:
    from opcache.adapters.protocol import Done

BATCH, ANSWER = "batch.json", "answer.json"


class _Replay(NamedTuple):
    specs: Sequence[Mapping[str, Any]]  # each has a kernel's `entry`, and a `gpu`
    build: bool  # False if only the inputs of their keys are wanted
    scratch: str
    node_folder: str | None
    answered: Callable[[int, dict[str, Any]], None]

    def batches(self, slots: int) -> list[_Batch]:
        """Return a batch for each GPU, or several if that leaves slots free."""
        by_gpu: dict[str, list[int]] = {}
        for index, spec in enumerate(self.specs):
            by_gpu.setdefault(spec["gpu"], []).append(index)
        parts = -(-slots // max(len(by_gpu), 1))
        return [_Batch(self, some[part::parts]) for some in by_gpu.values() for part in range(min(parts, len(some)))]

    def module_of(self, index: int) -> str:
        return str(self.specs[index]["entry"]["name"].partition(":")[0])


def inputs_of(specs: Sequence[Mapping[str, Any]], scope: Scope) -> list[dict[str, Any]]:
    """Return each spec's answer, with nothing built. The work is all importing, so each GPU gets only one worker."""
    answers: dict[int, dict[str, Any]] = {}
    with scratch_folder(scope.node_folder) as scratch:
        scope.run(_Replay(specs, False, scratch, scope.node_folder, answers.__setitem__).batches(1))
    return [answers[index] for index in range(len(specs))]


def tasks(requests: Sequence[Request], scratch: str, slots: int, node_folder: str, done: Done) -> Sequence[Task]:
    def answered(index: int, answer: dict[str, Any]) -> None:
        if "inputs" not in answer:
            done(index, answer.get("error") or answer["skipped"])
        elif Inputs(*answer["inputs"]) != requests[index].inputs:
            done(index, "not published: its hash is not the same from one run to the next")
        else:
            done(index, Made(answer["files"], answer["main"], answer["seconds"]))

    return _Replay([request.spec for request in requests], True, scratch, node_folder, answered).batches(slots)


class _Batch(Task):
    """One worker's kernels, all for one GPU. It answers the Nth of them in the folder N."""

    def __init__(self, replay: _Replay, indices: Sequence[int], torch_sees_gpu: bool = True) -> None:
        self._replay, self._left, self._torch_sees_gpu = replay, deque(enumerate(indices)), torch_sees_gpu
        self._not_imported: list[int] = []
        self.folder, self.alone = tempfile.mkdtemp(dir=replay.scratch), False

    def is_wanted(self) -> bool:
        return True

    def start(self, output: IO[bytes]) -> process.Child:
        replay, specs = self._replay, [self._replay.specs[index] for _, index in self._left]
        entries = [one["entry"] for one in specs]
        batch = [entries, specs[0]["gpu"], replay.node_folder, replay.build, self._torch_sees_gpu]
        Path(self.folder, BATCH).write_text(json.dumps(batch))
        # The user's own environment, which their modules may need. Triton's hash covers what of it changes the code.
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_CACHE_MANAGER"}
        environment.update(OPCACHE_DISABLE="1", CUDA_VISIBLE_DEVICES="", TRITON_CACHE_DIR=f"{self.folder}/cache")
        command = process.python_command(f"{__package__}.worker", self.folder)
        return process.Child(command, environment, os.getcwd(), output)

    def poll(self) -> bool:
        before = len(self._left)
        while self._left and (path := Path(self.folder, str(self._left[0][0]), ANSWER)).exists():
            files = {file.name: file.read_bytes() for file in path.parent.glob("files/*")}
            index, answer = self._left.popleft()[1], json.loads(path.read_bytes())
            if answer.pop("not imported", False) and self._torch_sees_gpu:
                self._not_imported.append(index)
            else:
                self._replay.answered(index, {**answer, "files": files})
        return len(self._left) < before

    def end(self, status: int | None, output: str, seconds: float) -> Sequence[Task]:
        self.poll()
        replay, by_module = self._replay, dict[str, list[int]]()
        for _, index in self._left:
            by_module.setdefault(replay.module_of(index), []).append(index)
        # A module that really uses the GPU when torch reports one may still import where torch reports none.
        again = [_Batch(replay, self._not_imported, torch_sees_gpu=False)] if self._not_imported else []
        if len(by_module) > 1:  # only one of them may be at fault
            return [*(_Batch(replay, some, self._torch_sees_gpu) for some in by_module.values()), *again]
        last_line = output.strip().rpartition("\n")[2] or "it was killed"
        what = f"gave no answer within {seconds:g} s" if status is None else f"died: {last_line}"
        for _, index in self._left:
            replay.answered(index, {"error": f"the process that imports {replay.module_of(index)} {what}"})
        return again
