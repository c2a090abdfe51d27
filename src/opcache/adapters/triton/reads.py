"""Find all that a kernel reads besides its arguments. Each release of Triton leaves some of this out of its hash."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from opcache.adapters.triton import compile_time, names
from opcache.adapters.triton.ownership import is_jit, is_tritons
from opcache.model.errors import Uncacheable
from opcache.model.request import digest_of

_ABSENT = object()


def reads_of(kernel: Any, constants: Mapping[str, Any]) -> dict[str, str]:
    """Return the key's fields for the globals of a kernel, of what it calls, and of functions among its constants."""
    values: set[str] = set()
    passed = [leaf for constant in constants.values() for leaf in leaves(constant) if is_jit(leaf)]
    functions = {id(one): one for one in (kernel, *passed)}
    queue = list(functions.values())
    for function in queue:  # the loop appends the functions that it finds
        owner = "" if function is kernel else f"{function.fn.__name__}:"
        cells = dict(zip(function.fn.__code__.co_freevars, function.fn.__closure__ or ()))
        for first, *rest in names.in_source(function.src):
            start = cells[first].cell_contents if first in cells else function.fn.__globals__.get(first, _ABSENT)
            value = _followed(start, rest)
            for leaf in leaves(value):
                if is_jit(leaf) and id(leaf) not in functions:
                    queue.append(functions.setdefault(id(leaf), leaf))
            if value is not _ABSENT and not is_jit(value):
                name = ".".join([first, *rest])
                values.add(f"{owner}{name}={_text(name, value)}")
    called = digest_of("\0".join(function.src for function in queue[1:]).encode()) if queue[1:] else ""
    helpers = compile_time.digest(queue, constants)
    return {"globals": " ".join(sorted(values)), "called functions": called, "helpers": helpers}


def _followed(value: Any, attributes: list[str]) -> Any:
    """Return a chain's last value, or the first one that its `repr` describes fully. Return _ABSENT for Triton's."""
    for attribute in attributes:
        if isinstance(value, ModuleType) and is_tritons(value.__name__):
            return _ABSENT
        if not isinstance(value, (ModuleType, type)) and " at 0x" not in repr(value):
            break
        value = getattr(value, attribute, _ABSENT)
    is_code = callable(value) and not isinstance(value, sys.modules["triton.language"].constexpr)
    if isinstance(value, ModuleType) or (is_code and is_tritons(getattr(value, "__module__", None))):
        return _ABSENT
    return value


def _text(name: str, value: Any) -> str:
    if hasattr(value, "__qualname__") and callable(value):
        return f"{getattr(value, '__module__', None)}.{value.__qualname__}"
    if " at 0x" in repr(value):
        raise Uncacheable(f"it reads {name}, whose value cannot be written down")
    return repr(value)


def leaves(value: Any) -> Iterator[Any]:
    """Yield the values inside any constexprs, tuples and lists."""
    if isinstance(value, sys.modules["triton.language"].constexpr):
        yield from leaves(value.value)
    elif isinstance(value, (tuple, list)):
        yield from (leaf for item in value for leaf in leaves(item))
    else:
        yield value
