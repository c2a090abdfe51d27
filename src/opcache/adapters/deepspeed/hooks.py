"""Answer `OpBuilder.jit_load`: a hook in torch would come too late, after DeepSpeed has looked for ninja and nvcc.

`load` stays DeepSpeed's own, and with it prebuilt ops, the order of pin_memory and async_io, and every wrapper.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import lru_cache, wraps
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from opcache.adapters.deepspeed import probes
from opcache.adapters.deepspeed.request import ACCELERATORS, deepspeed_folder, request_for, spec_of
from opcache.host.extension import import_extension
from opcache.model.request import Request

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache

_BESIDE = ("load", "is_compatible")  # they have no say in what is compiled
_ENTRIES = ("load", "_jit_compile")  # of cpp_extension; a job's wrapper around one may add flags


def patch(module: ModuleType, execute: Callable[[], None], cache: Cache) -> None:
    if module.__name__.endswith(".matmul_ext"):
        probes.import_without_df(module, execute)
        return
    execute()
    if module.__name__.endswith(".multinode_runner"):
        _forward_settings(module, cache)
    elif hasattr(getattr(module, "OpBuilder", None), "jit_load"):
        _patch_builders(module, cache)
    elif module.__name__.startswith("deepspeed."):
        cache.warn("this DeepSpeed's op builders are not recognised, so they look for a toolchain as they always do")


def _forward_settings(runners: ModuleType, cache: Cache) -> None:
    """Have the multi-node launcher pass on `OPCACHE*`. Its own list is out of reach when it runs as `__main__`."""
    base: Any = getattr(runners, "MultiNodeRunner", None)
    if not hasattr(base, "add_export"):
        cache.warn("this DeepSpeed's launcher is not recognised, so put the OPCACHE variables in .deepspeed_env")
        return
    original = base.__init__

    @wraps(original)
    def initialise(runner: Any, *args: Any, **kwargs: Any) -> None:
        original(runner, *args, **kwargs)
        for name, value in os.environ.items():
            if name.startswith("OPCACHE"):
                runner.add_export(name, value)

    base.__init__ = initialise


def _patch_builders(base: ModuleType, cache: Cache) -> None:
    original = base.OpBuilder.jit_load

    def request_of(builder: Any) -> Request | None:
        accelerators = sys.modules.get("deepspeed.accelerator")
        accelerator = accelerators.get_accelerator() if accelerators else None
        if accelerator is None or accelerator._name not in ACCELERATORS or not _is_stock(builder, accelerator):
            return None
        if _torch_is_patched(builder):
            return None
        return request_for(spec_of(builder.name, accelerator._name), cache.node_folder)

    @wraps(original)
    def jit_load(builder: Any, *args: Any, **kwargs: Any) -> Any:
        request = request_of(builder)
        if request is None:
            return _through_torch(lambda: original(builder, *args, **kwargs))
        module = import_extension(builder.name, cache.require(request).path)
        getattr(base.OpBuilder, "_loaded_ops", {})[builder.name] = module
        return module

    def cached(builder: Any) -> bool:
        request = request_of(builder)
        return request is not None and cache.has(request)

    base.OpBuilder.jit_load = jit_load
    probes.answer_cuda_version(base)
    probes.answer_cpu_info(base)
    probes.answer_compatibility(base, cached)
    if not cache.may_compile:
        probes.answer_link_test(base)


def _is_stock(builder: Any, accelerator: Any) -> bool:
    """Return True if the op's name and DeepSpeed's own files say all that this builder will do.

    They do not for a subclass, for a builder patched in the job, or for another accelerator's of the same name.
    """
    kind = type(builder)
    if builder.name != getattr(builder, "NAME", None) or any(map(callable, vars(builder).values())):
        return False
    usual = accelerator.get_op_builder(kind.__name__)
    if usual is None or _file_of(usual) != _file_of(kind):
        return False
    homes = (os.path.realpath(f"{deepspeed_folder()}/ops/op_builder") + "/", os.path.dirname(_file_of(patch)) + "/")
    for owner in kind.__mro__:
        if owner.__module__ not in ("abc", "builtins"):
            members = [getattr(one, "__func__", one) for name, one in vars(owner).items() if name not in _BESIDE]
            if not all(_file_of(code).startswith(homes) for code in (owner, *filter(callable, members))):
                return False
    return True


def _torch_is_patched(builder: Any) -> bool:
    """Return True if the job has changed a part of cpp_extension that this op's build goes through."""
    patches = getattr(sys.modules.get("opcache.adapters.torch.patches"), "current", None)
    if patches is None or not patches.changed(with_device=True, also=_ENTRIES):
        return False
    from opcache.adapters.torch.request import has_device_code

    try:
        return bool(patches.changed(has_device_code(builder.sources()), also=_ENTRIES))
    except Exception:  # some builders ask the GPU which sources they need
        return True


def _file_of(code: Any) -> str:
    """Return the file that defines a class or a function, or "" for any other callable, such as a mock."""
    if isinstance(code, type):
        return _real(getattr(sys.modules.get(code.__module__), "__file__", None))
    if hasattr(code, "cache_info"):
        code = getattr(code, "__wrapped__", None)
    return _real(code.__globals__.get("__file__")) if isinstance(code, FunctionType) else ""


@lru_cache(None)
def _real(path: str | None) -> str:
    return os.path.realpath(path) if path else ""


def _through_torch(load: Callable[[], Any]) -> Any:
    """Let a builder compute its own flags. It ends in torch's hook, which keys on those, and needs no ninja."""
    from torch.utils import cpp_extension

    check = cpp_extension.verify_ninja_availability
    cpp_extension.verify_ninja_availability = lambda: None
    try:
        return load()
    finally:
        cpp_extension.verify_ninja_availability = check
