"""Tell a job's code from Triton's and Python's own, which a kernel's key already covers."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

# Parts of the standard library whose results follow from their arguments.
_PURE = """
    abc bisect builtins collections contextlib copy copyreg dataclasses decimal enum fractions functools heapq inspect
    itertools logging math numbers operator re reprlib string struct textwrap types typing typing_extensions warnings
    _abc _bisect _collections _decimal _functools _heapq _operator _sre _struct _typing _warnings
""".split()
IMPURE_BUILTINS = ("open", "input", "eval", "exec", "globals", "__import__")


def is_tritons(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "triton"


def is_known(module: str | None) -> bool:
    """Return True for Triton and the pure standard modules. A key needs only the name of their code, not a digest."""
    top = (module or "").partition(".")[0]
    return top == "triton" or top in _PURE


def is_jit(value: Any) -> bool:
    """Return whether this is a `@jit` or a `@constexpr_function` function."""
    jit = sys.modules["triton.runtime.jit"]
    return isinstance(value, getattr(jit, "JITCallable", jit.JITFunction)) and hasattr(value, "fn")


def cells_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables that a function has captured."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # it was never assigned
            continue
    return found


def is_foreign(value: Any, depth: int = 4) -> bool:
    """Return whether this is a job's function or class, bare or inside a decorator such as `@builtin`."""
    if isinstance(value, FunctionType):
        # Use the globals to tell whose code this is, because `functools.wraps` copies `__module__`.
        if not is_known(value.__globals__.get("__name__")):
            return True
        return depth > 0 and any(is_foreign(inner, depth - 1) for inner in cells_of(value).values())
    if isinstance(value, type):
        return not is_known(value.__module__)
    inner = wrapped_by(value)
    return any(is_foreign(one, depth) for one in inner or ())


def wrapped_by(value: Any) -> list[Any] | None:
    """Return the functions inside a property or another decorator that is an object; None for anything else."""
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if is_jit(value):
        return [value.fn]
    if type(value).__module__ == "functools":
        return [getattr(value, name) for name in ("__wrapped__", "func") if hasattr(value, name)]
    return None
