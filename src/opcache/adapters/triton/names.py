"""Find the outside names that a function reads, as chains of a name and its attributes: ("tl", "math", "exp")."""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType

Chain = tuple[str, ...]
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")


def in_source(source: str, annotations: bool = True) -> list[Chain]:
    """Return the chains in a `@jit` function's source, with or without those that are only in its annotations."""
    return sorted({chain for chain, annotates in _chains(source) if annotations or not annotates})


@lru_cache(1024)
def _chains(source: str) -> set[tuple[Chain, bool]]:
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    defaults = [value for node in nodes if isinstance(node, ast.arguments) for value in node.defaults]
    outside = {id(node) for value in defaults for node in ast.walk(value)}
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute)}
    hints = [getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes]
    annotating = {id(node) for hint in hints if hint for node in ast.walk(hint)}
    found = set()
    for node in nodes:
        if id(node) not in inner:
            chain = []
            while isinstance(node, ast.Attribute):
                chain.append(node.attr)
                node = node.value
            if isinstance(node, ast.Name) and (node.id not in own or id(node) in outside):
                found.add(((node.id, *reversed(chain)), id(node) in annotating))
    return found


def in_code(code: CodeType) -> list[Chain]:
    """Return the chains in a Python function's bytecode."""
    found = set()
    for steps in _instructions(code):
        for at, step in enumerate(steps):
            if step.opname in _LOADS:
                after = takewhile(lambda one: one.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[at + 1 :])
                found.add((step.argval, *(one.argval for one in after)))
    return sorted(found)


def imports_in(code: CodeType) -> list[str]:
    """Return the modules that a Python function imports. A relative one starts with a dot."""
    return [
        "." * steps[at - 2].argval + step.argval
        for steps in _instructions(code)
        for at, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]


def _instructions(code: CodeType) -> Iterator[list[dis.Instruction]]:
    """Yield the instructions of the code, and then those of each function inside it."""
    yield [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
