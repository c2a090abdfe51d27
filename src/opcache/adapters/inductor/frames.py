"""Follow the frame that Dynamo is compiling: to name its graphs, and to get a miss out past Dynamo's handlers."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from opcache.model.errors import OpcacheError

_LONGEST_NAME = 80


class Function(NamedTuple):
    name: str  # which holds no path or line number
    place: str


class _Thread(threading.local):
    code: CodeType | None = None
    at_end: ExitStack | None = None  # of the frame's compilation
    errors: list[OpcacheError] | None = None


_thread = _Thread()
_functions: WeakKeyDictionary[Any, Function] = WeakKeyDictionary()  # by tracing context, which a backward pass restores


def patch(module: ModuleType) -> bool:
    wrapper: Any = vars(module).get("CatchErrorsWrapper")
    if wrapper is None:
        return False
    original = wrapper.__call__

    @wraps(original)
    def call(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        outer = _thread.code, _thread.at_end
        try:
            with raising_misses(), ExitStack() as at_end:
                _thread.code, _thread.at_end = frame.f_code, at_end
                return original(self, frame, *args, **kwargs)
        finally:
            _thread.code, _thread.at_end = outer

    wrapper.__call__ = call
    return True


@contextmanager
def raising_misses() -> Iterator[None]:
    """Raise the first of opcache's errors in the block, whatever torch has made of it.

    torch wraps each error in one of its own, and with `suppress_errors` it runs the function uncompiled instead.
    """
    outer, errors = _thread.errors, list[OpcacheError]()
    _thread.errors = errors
    try:
        yield
    except Exception:
        if not errors:
            raise
    finally:
        _thread.errors = outer
    if errors:
        (outer if outer is not None else []).append(errors[0])
        raise errors[0] from None


@contextmanager
def keeping_misses() -> Iterator[None]:
    """Note an error of opcache's that leaves the block, for `raising_misses`."""
    try:
        yield
    except OpcacheError as error:
        if _thread.errors is not None:
            _thread.errors.append(error)
        raise


def at_end() -> ExitStack | None:
    """Return a stack that is closed when Dynamo is done with the current frame, or None outside Dynamo."""
    return _thread.at_end


def function() -> Function:
    """Return the function that the current graph comes from."""
    context = sys.modules["torch._guards"].TracingContext.try_get()
    if context is not None and context in _functions:
        return _functions[context]
    if (code := _thread.code) is None:
        return Function("graph", "")
    name = getattr(code, "co_qualname", code.co_name).replace("<locals>.", "")
    name = re.sub(r"torch_dynamo_resume_in_(\w+)_at_\d+", r"\1.resumed", name)  # after a graph break
    found = Function(re.sub(r"[^\w.]", "_", name, flags=re.ASCII)[-_LONGEST_NAME:], _place(code))
    if context is not None:
        _functions[context] = found
    return found


def _place(code: CodeType) -> str:
    return f"{code.co_filename}, line {code.co_firstlineno}"
