"""The process that makes a recipe's kernels again, with a stand-in for the GPU. It imports the kernels' modules."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from opcache.adapters.triton import calls, kernels, stand_in, values
from opcache.adapters.triton.compat import lookup
from opcache.adapters.triton.hooks import remember_own_hash
from opcache.adapters.triton.replay import ANSWER, BATCH
from opcache.host.folder import replace_file
from opcache.model.errors import Uncacheable
from opcache.model.request import Request


class _Done(BaseException):
    """Ends `compile` before it loads anything onto a GPU."""


class _Capture:
    """A cache that always misses, and captures the compiled files. It has only the methods that `kernels` calls."""

    def __init__(self) -> None:
        self.folder: Path | None = None  # for the files; None if only the request is wanted

    def lock(self, request: Request) -> nullcontext[None]:
        return nullcontext()

    def look_up(self, request: Request) -> None:
        if self.folder is None:
            raise _Done({"inputs": request.inputs})

    def reuse(self, request: Request) -> bool:
        return False

    def decline(self, kind: str, name: str, reason: str) -> None:
        raise Uncacheable(reason)

    def publish(self, request: Request, files: Mapping[str, bytes], main: str, seconds: float) -> None:
        for name, content in files.items():
            replace_file(f"{self.folder}/files/{name}", content)
        raise _Done({"inputs": request.inputs, "main": main, "seconds": seconds})


def main(folder: str) -> None:
    """Answer the batch's Nth entry in `folder`/N."""
    entries, gpu, node_folder, build, show_to_torch = json.loads(Path(folder, BATCH).read_bytes())
    import triton

    # First, as a script's folder is in a job.
    sys.path[:0] = dict.fromkeys(entry["path"] for entry in entries if entry["path"] not in ("", *sys.path))
    capture: Any = _Capture()
    remember_own_hash("triton_key", node_folder)
    kernels.patch(capture)
    stand_in.show_to_triton(gpu)
    if show_to_torch:
        stand_in.show_to_torch(gpu)
    for entry in entries:  # once, and not in each child
        with suppress(Uncacheable):
            values.kernel_named(entry["name"])
    with suppress(Exception):
        lookup("triton_key", "triton.runtime.cache", "triton.compiler.compiler")()

    for index, entry in enumerate(entries):
        own = Path(folder, str(index))
        capture.folder = own if build else None
        os.environ["TRITON_CACHE_DIR"] = f"{own}/cache"
        _in_a_child(lambda entry=entry: _answer(entry, gpu, triton.compile), own / ANSWER)  # type: ignore[misc]
    os._exit(0)  # torch takes a second to shut down


def _in_a_child(work: Callable[[], object], answer: Path) -> None:
    """Work out an answer in a fork, because LLVM ends the process on some errors, and each kernel sets variables."""
    child = os.fork()
    if child == 0:
        try:
            replace_file(str(answer), json.dumps(work()).encode())
        finally:
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if not answer.exists():
        replace_file(str(answer), json.dumps({"error": f"Triton's compiler died with status {status}"}).encode())


def _answer(entry: Mapping[str, Any], gpu: str, compile_: Callable[..., Any]) -> dict[str, Any]:
    os.environ.update(entry["variables"])
    try:
        values.kernel_named(entry["name"])
    except Uncacheable as error:
        return {"skipped": str(error), "not imported": True}
    try:
        calls.repeat(entry, gpu, compile_)
    except _Done as done:
        return dict(done.args[0])
    except Uncacheable as error:
        return {"skipped": str(error)}
    except Exception as error:
        traceback.print_exc()
        cause = f"\n{error.__cause__}" if error.__cause__ else ""
        return {"error": f"{type(error).__name__}: {error}{cause}"}
    return {"error": "this Triton's kernel cache is not recognised"}
