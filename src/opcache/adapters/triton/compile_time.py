"""Find the job's Python code that runs while Triton compiles a kernel. Triton's hash leaves it out.

That is a `@builtin` or `@extern` function, an aggregate, a method of a constant, or a function that any of them calls.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import MethodType, ModuleType
from typing import Any

from opcache.adapters.triton import names
from opcache.adapters.triton.fingerprint import fingerprint, read_by, require_self_contained
from opcache.adapters.triton.ownership import is_foreign, is_jit, is_known
from opcache.model.errors import Uncacheable
from opcache.model.request import digest_of

# Special methods that do not count as operators, because Triton makes, prints and compares every constant.
_NOT_OPERATORS = re.compile("__(init|post_init|new|repr|str|format|hash|eq|setattr|delattr|[gs]etstate|replace)__")


def digest(functions: Sequence[Any], constants: Mapping[str, Any]) -> str:
    """Return a digest of the compile-time code, or "" if there is none. The key has the source of `functions`."""
    search = _Search(functions)
    starts = list(constants.items())
    for function in functions:
        chains = names.in_source(function.src, annotations=False)
        starts += [(".".join(chain), _reached(function.fn, chain)) for chain in chains]
        if not hasattr(function, "run") and is_foreign(function):  # a constexpr function, which Python runs
            try:
                require_self_contained(function.fn)
            except Uncacheable as error:
                raise Uncacheable(f"its helper {function.fn.__name__} {error}") from None
    members = vars(sys.modules["triton.language"].tensor).items()  # a job can add methods to tensors
    starts += [(f"tensor.{name}", member) for name, member in members if search.may_use(name) and is_foreign(member)]
    found = [f"{name}={fingerprint(name, code)}" for name, start in starts for code in search.code_in(start, set())]
    return digest_of(" ".join(sorted(set(found))).encode()) if found else ""


def _reached(function: Any, chain: names.Chain) -> Any:
    """Return the value that a chain ends in, or the object on the way whose method or property it uses."""
    value = read_by(function, chain[:1])
    for attribute in chain[1:]:
        if isinstance(value, sys.modules["triton.language"].constexpr):
            value = value.value
            if attribute == "value":
                continue
        if not isinstance(value, (ModuleType, type)):
            member = inspect.getattr_static(type(value), attribute, None)
            if callable(member) or is_foreign(member):
                break
        value = getattr(value, attribute, None)
    return value


class _Search:
    def __init__(self, functions: Sequence[Any]) -> None:
        self._in_key = set(map(id, functions))
        self._attributes = {name for function in functions for name in re.findall(r"\w+", function.src)}

    def may_use(self, attribute: str) -> bool:
        is_operator = attribute.startswith("__") and not _NOT_OPERATORS.fullmatch(attribute)
        return is_operator or attribute in self._attributes

    def code_in(self, value: Any, seen: set[int]) -> Iterator[Any]:
        """Yield the value if it is the job's code or has methods that the kernel may call; else search its parts."""
        if id(value) in seen or id(value) in self._in_key or type(value) in (bool, int, float, str, type(None)):
            return
        seen.add(id(value))
        if self._is_code(value) or self._has_methods(value):
            yield value
        elif not isinstance(value, (ModuleType, type)) and not is_jit(value):
            for part in self._parts(value):
                yield from self.code_in(part, seen)

    def _is_code(self, value: Any) -> bool:
        if isinstance(value, ModuleType):  # the kernel can get any of its attributes
            return not is_known(value.__name__)
        if isinstance(value, MethodType):
            return is_foreign(value.__func__)
        is_compiled = type(value).__name__ == "builtin_function_or_method"
        return is_foreign(value) or (is_compiled and not is_known(value.__module__ or "builtins"))

    def _has_methods(self, value: Any) -> bool:
        classes = [kind for kind in type(value).__mro__ if is_foreign(kind)]
        members = (member for kind in classes for name, member in vars(kind).items() if self.may_use(name))
        return any(is_foreign(member) and not isinstance(member, type) for member in members)

    def _parts(self, value: Any) -> list[Any]:
        language = sys.modules["triton.language"]
        if isinstance(value, language.constexpr):
            return [value.value]
        sequences: Any = (tuple, list, getattr(language, "tuple", tuple))
        if isinstance(value, sequences):
            return list(value)
        if isinstance(value, dict):
            return list(value.values())
        if type(value).__module__.startswith("triton."):
            return []
        own = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
        return [getattr(value, name, None) for name in own if name in self._attributes]
