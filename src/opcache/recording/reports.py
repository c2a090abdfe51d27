"""A job's side of `opcache warm -- COMMAND`: it is told what to build for, and reports what it asks for and builds.

`warm` makes a folder on its own node, and one in each place that other nodes may share (`collecting.py`). A process
reports in the first of them that it can write to, in a file of its own, because NFS mixes the appends of two nodes.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from opcache.adapters.protocol import Entry
from opcache.builder.report import BUILT, CACHED, FAILED, PLANNED, Report, Result
from opcache.host.deadline import within
from opcache.host.folder import make_private
from opcache.host.stderr import say
from opcache.model.errors import OpcacheError
from opcache.model.goal import LOADED, BuildGoal
from opcache.model.request import DEEPSPEED_OP, TRITON_MODULE, Request, digest_of
from opcache.model.target import Target
from opcache.store.archive import Archive

PLAN = "OPCACHE_RECORDING_PLAN"
# Commit 71ab61f reads its options from the first, and reports in the second. The job or `warm` may be of that release.
OPTIONS_FILE, COMMON_FILE = "options.json", "requests.jsonl"
MOST_SECONDS = 30  # for one touch of a shared folder
ADVICE = "Name a folder that all nodes share with --shared-dir."


class Plan(NamedTuple):
    """What `warm` tells each process of the job."""

    cpus: Sequence[str | None] = ()
    gpus: Sequence[str | None] = ()
    force: bool = False
    shared: Sequence[str] = ()  # the folders for other nodes to report in
    for_recipe: bool = False

    def as_variable(self) -> str:
        """Return it in hex, because DeepSpeed's launcher pastes the variables that it forwards into a shell line."""
        return json.dumps(self).encode().hex()


class Recording:
    def __init__(self, folder: str, node_folder: str | None, seconds: float) -> None:
        """`folder` is the one on `warm`'s node."""
        options = Path(folder, OPTIONS_FILE)
        self.on_another_node = not os.path.isfile(options)
        self._plan, self._id = Plan(), None
        if PLAN in os.environ:
            self._plan, self._id = Plan(*json.loads(bytes.fromhex(os.environ[PLAN]))), os.urandom(6).hex()
        elif not self.on_another_node:
            self._plan = Plan(*json.loads(options.read_bytes()))
        self._folders = [*([] if self.on_another_node else [folder]), *self._plan.shared]
        self._seconds, self._faults = min(seconds, MOST_SECONDS), dict[str, str]()
        self._done: set[str] = set()
        self._warned = False
        # This node's own folder for the recording, under a name that `opcache gc` clears.
        moved = self.on_another_node and node_folder
        self.local = f"{node_folder}/scratch/{os.path.basename(folder)}" if moved else folder

    def options(self) -> tuple[list[str | None], list[str | None], bool]:
        """Return the CPU levels and GPUs that were named, and whether to build again what is there."""
        return list(self._plan.cpus), list(self._plan.gpus), self._plan.force

    def arrive(self) -> None:
        """Tell `warm` that the loader has started on this node."""
        self._write(f"{digest_of(os.fsencode(os.uname().nodename))[:16]}.arrived", b"")

    def begin(self, request: Request, targets: Sequence[Target], entry: tuple[str, Any] | None) -> None:
        """Report a request before it is built, so that `warm` can finish the build if this process does not."""
        report = Report(BuildGoal(request, targets, LOADED), [Result(target, PLANNED) for target in targets])
        spec = request.spec if request.kind in (DEEPSPEED_OP, TRITON_MODULE) else None  # the others' entries will do
        if self._id:
            self._report({**report.to_json(), "entry": entry, "spec": spec})

    def withdraw(self, request: Request) -> None:
        """Take `begin` back, for a kernel that Triton refuses. An autotuner expects that of some configs."""
        if self._id:
            self._report({"withdrawn": request.key})

    def add(self, report: Report, entry: tuple[str, Any] | None) -> None:
        """Report how a request ended. `entry` is for a recipe, with the name of its table."""
        self._report({**report.to_json(), "entry": entry})
        if report.status != FAILED:
            key = report.goal.request.key
            self._done.update(names := {_mark(key, ()), _mark(key, report.goal.targets)})
            with suppress(OSError):  # then another rank looks in the stores again
                make_private(f"{self.local}/done")
                for name in names:
                    Path(self.local, "done", name).touch()

    def decline(self, kind: str, name: str, reason: str) -> None:
        goal = BuildGoal.without_request(kind, name, Target(), LOADED, reason)
        self.add(Report(goal, [Result(Target(), FAILED, error=f"it cannot be cached: {reason}")]), None)

    def product(
        self, request: Request, archive: Archive, entry: Entry | None, seconds: float | None, published: bool = True
    ) -> None:
        """Report a kernel, or with no `entry` an autotuner's timings. With no `seconds`, it came from a store."""
        target = Target(gpu=request.spec.get("gpu"))
        result = Result(target, CACHED if seconds is None else BUILT, archive.build, seconds)
        if not published:
            result = Result(target, FAILED, error="no store could be written to")
        if entry:
            self.add(Report(BuildGoal(request, [target], LOADED), [result]), ("kernel", entry()))
        else:
            timings = archive.files[archive.manifest.main].decode()
            written = {"name": request.name, "fields": request.inputs.fields, "timings": timings}
            self.add(
                Report(BuildGoal(request, [target], "the job measured its timings"), [result]), ("timings", written)
            )

    def has(self, key: str, targets: Sequence[Target] = ()) -> bool:
        """Return True if a process of this node has reported the key as built or cached, for these targets if named."""
        return _mark(key, targets) in self._done or os.path.exists(f"{self.local}/done/{_mark(key, targets)}")

    def _report(self, record: dict[str, Any]) -> None:
        name = f"{self._id}-{os.getpid()}.jsonl" if self._id else COMMON_FILE
        # The first line break ends a line that a full disk has cut short.
        if self._write(name, f"\n{json.dumps({**record, 'time': time.time()})}\n".encode()):
            return
        faults = "; ".join(f"{folder}: {fault}" for folder, fault in self._faults.items()) or "it has no folder here"
        problem = f"{os.uname().nodename} cannot report to `opcache warm` ({faults}). {ADVICE}"
        if not self._warned:
            self._warned = True
            say(f"warning: {problem}")
        if self._plan.for_recipe:  # only the job's failure can tell `warm` that the recipe would lack something
            raise OpcacheError(problem)

    def _write(self, name: str, data: bytes) -> bool:
        """Append to a file in the first folder that takes it. A folder that has failed is not tried again."""

        def append(path: str) -> None:
            with open(path, "ab") as file:
                file.write(data)

        for folder in [one for one in self._folders if one not in self._faults]:
            if fault := bounded(self._seconds, folder, partial(append, f"{folder}/{name}"), say):
                self._faults[folder] = fault
            else:
                return True
        return False


@cache
def recording_in(folder: str, node_folder: str | None, seconds: float) -> Recording:
    """Return this process's one `Recording`."""
    return Recording(folder, node_folder, seconds)


def bounded(seconds: float, path: str, touch: Callable[[], object], tell: Callable[[str], None]) -> str | None:
    """Call `touch`, which may hang on a dead mount. Return why it failed, or None."""

    def attempt() -> str | None:
        try:
            touch()
        except OSError as error:
            return str(error.strerror or error).lower()
        return None

    try:
        return within(seconds, attempt, lambda: tell(f"waiting up to {seconds:g} s for {path}"))
    except TimeoutError as error:
        if error.errno is None:  # the job's own alarm has raised it
            raise
        return error.strerror


def _mark(key: str, targets: Sequence[Target]) -> str:
    return digest_of(" ".join([key, *(target.label() for target in targets)]).encode())
