"""Digest Python code and all that it can read. The digest is the same in every process and at any path."""

from __future__ import annotations

import copyreg
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from opcache.adapters.triton import names
from opcache.adapters.triton.ownership import IMPURE_BUILTINS, cells_of, is_foreign, is_jit, is_known, wrapped_by
from opcache.host.memo import file_digest
from opcache.model.errors import Uncacheable
from opcache.model.request import digest_of

_MOST_VALUES = 100_000
_CODE = "code consts names varnames freevars cellvars argcount posonlyargcount kwonlyargcount flags exceptiontable"


def fingerprint(name: str, value: Any) -> str:
    """Return a value's digest. Raise Uncacheable if it can reach something that no digest covers, such as a file."""
    try:
        return digest_of(f"{sys.implementation.cache_tag} {_Description().of(value)}".encode())
    except Uncacheable as error:
        raise Uncacheable(f"its helper {name} {error}") from None
    except Exception as error:  # the job's own `__reduce__` or `__getattr__` may raise anything
        raise Uncacheable(f"its helper {name} uses a value that cannot be written down ({error})") from None


def require_self_contained(function: FunctionType) -> None:
    """Raise Uncacheable if a Python function gets values by other means than its globals and captured variables."""
    for module in names.imports_in(function.__code__):
        if not is_known(module):
            raise Uncacheable(f"imports {module} while it runs; import it at the top of the file")
    for first, *_ in names.in_code(function.__code__):
        own = first in function.__globals__ or first in (*function.__code__.co_freevars, *function.__code__.co_cellvars)
        if first in IMPURE_BUILTINS and not own:
            raise Uncacheable(f"calls {first}")


def read_by(function: FunctionType, chain: names.Chain) -> Any:
    """Return what a chain means in this function, following only the attributes of modules. None if it is unset."""
    cells = cells_of(function)
    value = cells[chain[0]] if chain[0] in cells else function.__globals__.get(chain[0])
    for attribute in chain[1:]:
        if not isinstance(value, ModuleType):
            break
        value = getattr(value, attribute, None)
    return value


class _Description:
    def __init__(self) -> None:
        self._open: list[int] = []  # the values that are being described, to end a cycle
        self._done: dict[int, tuple[Any, str]] = {}
        self._count = 0

    def of(self, value: Any) -> str:
        self._count += 1
        if self._count > _MOST_VALUES:
            raise Uncacheable(f"reaches more than {_MOST_VALUES} values")
        if type(value) is str and value.endswith((".bc", ".ll")) and os.path.isfile(value):
            return f"library {file_digest(value)}"  # Triton 2 links the file that `extern_elementwise` names
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if id(value) in self._open:
            return f"cycle {self._open.index(id(value))}"
        if id(value) in self._done:
            return self._done[id(value)][1]
        self._open.append(id(value))
        text = digest_of(f"{type(value).__qualname__}({', '.join(self._parts(value))})".encode())
        self._open.pop()
        if isinstance(value, (FunctionType, type)):
            self._done[id(value)] = value, text
        return text

    def _parts(self, value: Any) -> list[str]:
        if type(value) in (set, frozenset):
            return sorted(map(self.of, value))
        return [self.of(part) for part in _parts_of(value)]


def _parts_of(value: Any) -> list[Any]:
    """Return the values that together decide how this one behaves."""
    language = sys.modules["triton.language"]
    if type(value) in (tuple, list):
        return list(value)
    if type(value) is dict or type(value).__name__ == "mappingproxy":
        return [part for pair in value.items() for part in pair]
    if isinstance(value, language.constexpr):
        return [value.value]
    if isinstance(value, language.dtype):
        return [str(value)]
    if isinstance(value, CodeType):
        return [getattr(value, f"co_{part}", None) for part in _CODE.split()]
    if isinstance(value, ModuleType):
        if not is_known(value.__name__):
            raise Uncacheable(f"uses the module {value.__name__} as a value")
        return [value.__name__]
    if isinstance(value, (FunctionType, type)) and not is_foreign(value):
        return [value.__module__, value.__qualname__]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        members = {name: member for name, member in vars(value).items() if _is_behaviour(name, member)}
        return [value.__qualname__, type(value), value.__bases__, members]
    if is_jit(value) and hasattr(value, "run") and is_foreign(value):  # Triton compiles its source
        read = {chain: read_by(value.fn, chain) for chain in names.in_source(value.src, annotations=False)}
        return [value.src, getattr(value, "noinline", None), read]
    inner = wrapped_by(value)
    if inner is not None:
        return [*inner, *(getattr(value, name, None) for name in ("args", "keywords"))]
    return _object_parts(value)


def _function_parts(function: FunctionType) -> list[Any]:
    if is_known(function.__globals__.get("__name__")):  # a decorator's wrapper
        return [function.__qualname__, cells_of(function)]
    require_self_contained(function)
    read = {chain: read_by(function, chain) for chain in names.in_code(function.__code__)}
    attributes = {name: value for name, value in vars(function).items() if not name.startswith("__")}
    return [function.__code__, function.__defaults__, function.__kwdefaults__, read, attributes]


def _is_behaviour(name: str, member: Any) -> bool:
    """Return False for the bookkeeping that Python adds to a class."""
    if name.startswith("__") and name.endswith("__"):
        return name == "__annotations__" or is_foreign(member)
    return name != "_abc_impl"


def _object_parts(value: Any) -> list[Any]:
    """Return what `pickle` would save of an object."""
    kind = type(value)
    if kind.__module__.startswith("triton.") and hasattr(kind, "__members__"):  # such as PropagateNan.NONE
        return [kind, repr(value)]
    if kind.__module__.startswith("triton.") and ".language" not in kind.__module__:
        raise Uncacheable(f"reads Triton's {kind.__name__}, whose state is in no key")
    if value is os.environ:
        raise Uncacheable("reads the environment; read it into a global when the module is imported")
    reducer: Any = copyreg.dispatch_table.get(kind)
    saved = reducer(value) if reducer else value.__reduce_ex__(4)
    if not isinstance(saved, str):
        return [kind, *(list(part) if isinstance(part, Iterator) else part for part in saved)]
    module = getattr(value, "__module__", None) or kind.__module__
    if callable(value) and (not is_known(module) or saved in IMPURE_BUILTINS):
        raise Uncacheable(f"calls {module}.{saved}, whose result may depend on more than its arguments")
    return [module, saved]
