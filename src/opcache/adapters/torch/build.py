"""Have torch write its ninja file for a target, and read the commands out of it."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opcache.adapters.protocol import Commands, Compile
from opcache.adapters.torch import gpus
from opcache.adapters.torch.request import FLAG_LISTS
from opcache.model.errors import BuildError
from opcache.model.request import Request
from opcache.model.target import Target


class _Written(BaseException):
    """Ends upstream's flow where it would run ninja. Nothing of upstream's catches it."""


def prepare(spec: Mapping[str, Any]) -> None:
    import torch.utils.cpp_extension  # noqa: F401


def commands(request: Request, target: Target, folder: str) -> Commands:
    spec = request.spec
    arguments = {name: spec[name] for name in ("name", "sources", "extra_include_paths", "with_cuda", "is_standalone")}
    arguments.update({name: [shlex.quote(word) for word in spec[name]] for name in FLAG_LISTS})
    return gpus.commands_for(
        request, target, lambda: written_by_torch({**arguments, "is_python_module": False}, request, folder)
    )


def written_by_torch(arguments: Mapping[str, Any], request: Request, folder: str) -> Commands:
    """The commands for `cpp_extension.load(**arguments)`."""
    import torch
    from torch.utils import cpp_extension

    def stop(*_: Any, **__: Any) -> None:
        raise _Written

    if not hasattr(cpp_extension, "_run_ninja_build"):
        raise BuildError(f"torch {torch.__version__} builds extensions in a way that this opcache does not recognise")
    cpp_extension._run_ninja_build = stop
    if torch.version.hip and request.uses_gpu:
        arguments = _on_a_copy(arguments, request, f"{folder}/sources")
    with suppress(_Written):
        cpp_extension.load(**{**arguments, "build_directory": folder, "verbose": False})
    listing = subprocess.run(["ninja", "-t", "compdb"], cwd=folder, capture_output=True, text=True, check=False)
    if listing.returncode:
        raise BuildError(listing.stderr.strip())
    *compiles, link = (edge for edge in json.loads(listing.stdout) if edge["command"])
    if not all(edge["output"].endswith(".o") for edge in compiles) or not link["output"].startswith(request.name):
        raise BuildError(f"torch {torch.__version__} wrote a ninja file that this opcache does not recognise")
    steps = [Compile(edge["command"], edge["output"], edge["output"].endswith(".cuda.o")) for edge in compiles]
    per_gpu = any(step.device for step in steps)
    return Commands(steps, link["command"], link["output"], dict(request.spec["variables"]), per_gpu, False)


def _on_a_copy(arguments: Mapping[str, Any], request: Request, root: str) -> dict[str, Any]:
    """hipify writes beside the files that it reads, which may be in site-packages or read-only."""
    for path in request.paths.values():
        os.makedirs(os.path.dirname(root + os.path.realpath(path)), exist_ok=True)
        shutil.copyfile(path, root + os.path.realpath(path))

    def moved(path: str) -> str:
        copy = root + os.path.realpath(path)
        return copy if os.path.exists(copy) else path

    return {**arguments, **{name: list(map(moved, arguments[name])) for name in ("sources", "extra_include_paths")}}
