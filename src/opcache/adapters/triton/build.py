"""The producer of C modules: it has Triton's `_build` put its compiler command together, and stops it there."""

from __future__ import annotations

import inspect
import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opcache.adapters.protocol import Choice, Tools
from opcache.adapters.triton.compat import build_function, rebind
from opcache.adapters.triton.installed import cuda_header, triton_folder
from opcache.model.errors import BuildError
from opcache.model.request import Request
from opcache.model.target import Target
from opcache.native.commands import Commands
from opcache.toolchain.choose import Chooser


class _Asked(BaseException):
    """Carries the command out of `_build`."""


def tools(request: Request) -> Tools:
    return Tools("c", cuda_header=cuda_header())


def choose(request: Request, target: Target, chooser: Chooser, node_folder: str) -> Choice:
    return Choice(chooser.c_toolchain(cuda_header()), target.gpu)


def owns(request: Request, path: str) -> bool:
    return False


def prepare(spec: Mapping[str, Any]) -> None:
    import triton  # noqa: F401


def commands(request: Request, target: Target, folder: str) -> Commands:
    def capture(command: list[str], **_: Any) -> None:
        raise _Asked(command)

    build, spec = build_function(), request.spec
    if build is None:
        raise BuildError("this Triton builds its modules in a way that this opcache does not recognise")
    stub = [os.environ["TRITON_LIBCUDA_PATH"]] if "TRITON_LIBCUDA_PATH" in os.environ else []
    rebind("libcuda_dirs", build.__globals__.get("libcuda_dirs", build), lambda: stub)  # 2.x asks inside `_build`
    Path(folder, "main.c").write_bytes(spec["source"].encode(errors="surrogateescape"))
    arguments = {
        "name": request.name,
        "src": f"{folder}/main.c",
        "srcdir": folder,
        "library_dirs": stub,
        "include_dirs": [f"{triton_folder()}/{name}" for name in spec["include_dirs"]],
        "libraries": spec["libraries"],
        "ccflags": spec["ccflags"],
    }
    vars(subprocess)["check_call"] = capture
    try:
        build(**{name: value for name, value in arguments.items() if name in inspect.signature(build).parameters})
    except _Asked as asked:
        command = asked.args[0]
        return Commands([], shlex.join(command), [os.path.basename(command[command.index("-o") + 1])], {}, False, False)
    raise BuildError("this Triton builds its modules in a way that this opcache does not recognise")
