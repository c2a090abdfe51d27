"""What a graph takes from Python code that is not torch's. torch's keys hold such code by its name at most."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from opcache.host.memo import file_digest
from opcache.model.errors import Uncacheable
from opcache.model.request import digest_of

# The namespaces of torch's own operators.
_TORCHS = frozenset(
    "aten prim prims rngprims inductor inductor_prims higher_order c10d c10d_functional _c10d_functional "
    "_c10d_functional_autograd _dtensor fsdp symm_mem quantized quantized_decomposed _quantized mkl mkldnn onednn "
    "profiler streams".split()
)
_TABLES = {"torch._inductor.lowering": "lowerings", "torch._inductor.decomposition": "decompositions"}


def fields(nodes: Sequence[Any], tensors: Sequence[Any], config: Mapping[str, Any], is_trace: bool) -> dict[str, str]:
    """Return fields for a key. Raise Uncacheable if the graph depends on code that no field can stand for."""
    custom = [node for node in nodes if _is_custom(node.target)]
    if is_trace:
        # Tracing runs an operator's backward formula and decomposition, and a subclass's dispatch, into the graphs.
        foreign = [*(node.target for node in custom), *(type(one) for one in tensors if not is_torchs(type(one)))]
        if foreign:
            raise Uncacheable(f"it traces through {foreign[0]}")
    tables = (getattr(sys.modules.get(module), name, {}) for module, name in _TABLES.items())
    given = [one for value in config.values() for one in (value if isinstance(value, (list, tuple)) else [value])]
    added = [one for one in (*(one for table in tables for one in table.values()), *given) if _is_foreign(one)]
    return {
        "custom operators": _digest(map(_signature, custom)),
        "custom lowerings": _digest(sorted({_source_digest(_source_file(one)) for one in added})),
    }


def is_torchs(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] == "torch"


def _is_custom(target: Any) -> bool:
    ops = sys.modules["torch"]._ops
    if isinstance(target, ops.OpOverload):
        target = target.overloadpacket
    return isinstance(target, ops.OpOverloadPacket) and target._qualified_op_name.partition(":")[0] not in _TORCHS


def _signature(node: Any) -> str:
    """Return all that lowering takes from a custom operator. Its body is called by name, so that may change freely."""

    def layout(value: Any) -> object:
        if isinstance(value, (list, tuple)):
            return list(map(layout, value))
        is_dense = isinstance(value, sys.modules["torch"].Tensor) and not value.is_sparse
        return (value.dtype, value.device, value.shape, value.stride()) if is_dense else type(value).__name__

    about = (getattr(node.target, name, None) for name in ("_schema", "tags"))
    return f"{' '.join(map(str, about))} {layout(node.meta.get('val'))}"


def _is_foreign(value: Any) -> bool:
    """Return True for a function, class or callable object of the job's or of another package's."""
    while isinstance(value, partial):
        value = value.func
    package = str(getattr(value, "__module__", None)).partition(".")[0]
    return callable(value) and package not in ("torch", "None", "builtins", "_operator", "functools", "math")


def _source_file(value: Any) -> str:
    while isinstance(value, partial):
        value = value.func
    value = inspect.unwrap(value)
    try:
        return inspect.getfile(value if inspect.isroutine(value) or inspect.isclass(value) else type(value))
    except (TypeError, OSError):
        raise Uncacheable(f"Inductor has been given {value!r}, whose source is not in a file") from None


@cache
def _source_digest(path: str) -> str:
    try:
        return file_digest(path)
    except OSError:
        raise Uncacheable(f"Inductor has been given code from {path}, which cannot be read") from None


def _digest(texts: Iterable[str]) -> str:
    joined = "\n".join(texts)
    return joined and digest_of(joined.encode())[:16]
