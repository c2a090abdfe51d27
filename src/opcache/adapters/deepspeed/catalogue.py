"""The ops of the installed DeepSpeed, as DeepSpeed itself lists them."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from opcache.adapters.deepspeed.request import deepspeed_folder
from opcache.adapters.torch.request import has_device_code
from opcache.environment.torch import installed_torch
from opcache.host import process
from opcache.model.errors import OpcacheError


class Op(NamedTuple):
    loads_first: list[str]  # other ops that loading this one asks for
    prebuilt: bool  # compiled when DeepSpeed was installed, so no job asks for it
    has_device_code: bool


@cache
def ops_of(accelerator: str) -> dict[str, Op]:
    deepspeed_folder()
    # Listing needs only torch's version, and importing it takes longer than all else that a full store asks of `warm`.
    try:
        listed = process.ask(__name__, accelerator, installed_torch(None).version)
    except process.NoAnswer:
        try:
            listed = process.ask(__name__, accelerator, "")
        except process.NoAnswer as error:
            raise OpcacheError(f"cannot list the ops of the DeepSpeed in {deepspeed_folder()}: {error}") from None
    return {name: Op(*listed[name]) for name in sorted(listed)}


def import_builders(accelerator: str) -> dict[str, Any]:
    """Return an instance of each op's builder, by the op's name. For child processes only.

    This imports them without the rest of DeepSpeed, as its own setup.py does. `import deepspeed` takes seconds, probes
    every op, and can fail where there is no GPU, no nvcc or no HOME.
    """
    root = deepspeed_folder()
    os.environ["DS_ACCELERATOR"] = accelerator
    package, ops = ModuleType("deepspeed"), ModuleType("deepspeed.ops")
    package.__path__, ops.__path__ = [root], [f"{root}/ops"]
    vars(package)["ops"] = ops
    # DeepSpeed does without each of these if importing it fails. A user's `op_builder` would replace its own.
    absent: dict[str, Any] = dict.fromkeys(("deepspeed.utils", "op_builder", "accelerator", "pynvml"))
    sys.modules.update({"deepspeed": package, "deepspeed.ops": ops, **absent})

    from deepspeed.ops.op_builder.all_ops import ALL_OPS

    return {name: builder for name, builder in ALL_OPS.items() if name != "deepspeed_not_implemented"}


def main(accelerator: str, torch_version: str) -> None:
    if torch_version:
        from unittest.mock import MagicMock

        torch = MagicMock(__version__=torch_version)
        sys.modules.update({"torch": torch, "torch.cuda": torch.cuda})
    builders = import_builders(accelerator)

    from deepspeed.ops.op_builder.builder import OpBuilder

    prebuilt: dict[str, bool] = {}
    with suppress(ImportError):
        from deepspeed import git_version_info_installed as installed

        if getattr(installed, "accelerator_name", accelerator) == accelerator:
            prebuilt = installed.installed_ops

    asked: list[str] = []

    def note(builder: Any, *_: Any, **__: Any) -> None:
        asked.append(builder.name)

    OpBuilder.load = note
    listed = {}
    for name, builder in builders.items():
        asked.clear()
        with suppress(Exception):  # an override may go on to use the module, which `note` does not give it
            builder.load()
        sources = [".cu"] if accelerator == "cuda" else []
        with suppress(Exception):  # some builders ask the GPU which sources they need
            sources = builder.sources()
        first = [other for other in asked if other != name and other in builders]
        listed[name] = Op(first, bool(prebuilt.get(name)), has_device_code(sources))
    process.answer(listed)
