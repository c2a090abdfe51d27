"""One launcher for every signature (NVIDIA, Triton 3.1 to 3.6).

The driver reads only the parameters that a kernel declares, at their declared sizes. So Triton's own launcher for
many pointers can launch any kernel, given each scalar's bits as a pointer's. What the exact launcher would do with
each argument is read from its C source, so that none of Triton's rules is repeated here.
"""

from __future__ import annotations

import ctypes
import inspect
import re
import struct
from collections.abc import Callable
from typing import Any

from opcache.adapters.triton.request import WIDE_MARK
from opcache.model.errors import Uncacheable

SLOTS = 64
# For each of PyArg_ParseTuple's codes: the C type that it fills, and struct's code for that type.
_CODES: dict[str, tuple[Any, str]] = {
    "b": (ctypes.c_uint8, "B"),
    "B": (ctypes.c_uint8, "B"),
    "h": (ctypes.c_int16, "h"),
    "H": (ctypes.c_uint16, "H"),
    "i": (ctypes.c_int32, "i"),
    "p": (ctypes.c_int32, "i"),
    "I": (ctypes.c_uint32, "I"),
    "l": (ctypes.c_int64, "q"),
    "L": (ctypes.c_int64, "q"),
    "K": (ctypes.c_uint64, "Q"),
    "f": (ctypes.c_float, "f"),
    "d": (ctypes.c_double, "d"),
    "O": (ctypes.py_object, ""),
}
_NARROWED = {"fp16": "e", "bf16": "f", "fp32": "f", "fp64": "d"}  # bf16 is the upper half of an fp32
_SHIM = """
def launch(*args):
    try:
        {nested} = args
        {packing}
    except Exception:
        pass
    else:
        args = None
    if args is not None:
        {flat} = parsed(args)
        {packing}
    try:
        return wide(*(({passed}) + padding))
    except ValueError as error:
        renumber(error)
        raise
"""


def source(make_launcher: Callable[..., str]) -> str:
    others = len(inspect.signature(make_launcher).parameters) - 2
    return make_launcher({}, dict.fromkeys(range(SLOTS), "*i8"), *[None] * others) + WIDE_MARK


class Signature:
    """How an exact launcher converts its arguments. Raises Uncacheable if the wide one cannot do the same."""

    def __init__(self, exact_source: str) -> None:
        parse = re.search(r'PyArg_ParseTuple\(args, "([\w()]*)",(.*?)\)\) \{', exact_source, re.DOTALL)
        params = re.search(r"void \*params\[\] = \{(.*?)\};", exact_source)
        if not parse or not params or parse[1].strip("()" + "".join(_CODES)):
            raise Uncacheable("its source is not recognised")
        if "getTmaDesc(_arg" in exact_source:
            raise Uncacheable("it passes a TMA descriptor by value, which fits no slot")
        self._format = parse[1]
        self._names = re.findall(r"&(\w+)", parse[2])  # the C variable of each argument
        self._codes = dict(zip(self._names, re.sub(r"[()]", "", self._format)))
        self._floats = dict(re.findall(r"(_arg\d+)_storage = pack_(\w+)\(", exact_source))
        self._leading = [name for name in self._names if not name.startswith("_arg")]
        self._scalars = [name for name in self._names[len(self._leading) :] if self._codes[name] != "O"]
        self._slots = [f"_{p}" if p.startswith("arg") else f"{p}_obj" for p in re.findall(r"&(\w+)", params[1])]
        # Give a slot to a pointer that the kernel takes as a constant too, since the exact launcher still checks it.
        pointers = re.findall(r"getPointer\((_arg\d+),", exact_source)
        self._slots += [name for name in pointers if name not in self._slots]
        if not set(self._slots) <= set(self._names):
            raise Uncacheable("its source is not recognised")
        if len(self._slots) > SLOTS:
            raise Uncacheable(f"it has {len(self._slots)} parameters, and there are {SLOTS} slots")

    def shim(self, wide: Callable[..., None]) -> Callable[..., None]:
        """Return a function to call in place of the exact launcher. It is generated, since a loop would be too slow."""
        codes = [_NARROWED.get(self._floats.get(name, "")) or _CODES[self._codes[name]][1] for name in self._scalars]
        # Require a real int for K, which is the only code that accepts nothing else.
        values = [f"int.__index__({name})" if self._codes[name] == "K" else name for name in self._scalars]
        bits = {name: f"bits{name}" + (" >> 16" if self._floats.get(name) == "bf16" else "") for name in self._scalars}
        names = iter(self._names)
        nested = re.sub(r"\w", lambda _: f"{next(names)},", self._format).replace(")", "),")
        passed = [*self._leading, *(bits.get(name, name) for name in self._slots)]
        code = _SHIM.format(
            nested=nested,
            flat=", ".join(self._names),
            packing=f"[{', '.join(f'bits{name}' for name in self._scalars)}] = unpack(pack({', '.join(values)}))",
            passed=", ".join(passed),
        )
        scope: dict[str, Any] = {
            "pack": struct.Struct("<" + "".join(f"{c}{8 - struct.calcsize('<' + c)}x" for c in codes)).pack,
            "unpack": struct.Struct(f"<{len(codes)}Q").unpack,
            "parsed": self._parsed,
            "renumber": self._renumber,
            "padding": (None,) * (SLOTS - len(self._slots)),
            "wide": wide,
        }
        exec(compile(code, "<opcache's wide launcher>", "exec"), scope)
        return scope["launch"]  # type: ignore[no-any-return]

    def _parsed(self, args: tuple[Any, ...]) -> list[Any]:
        """Convert arguments that struct refuses, or raise, with PyArg_ParseTuple, just as the exact launcher does."""
        cells = [_CODES[code][0]() for code in self._codes.values()]
        ctypes.pythonapi.PyArg_ParseTuple(ctypes.py_object(args), self._format.encode(), *map(ctypes.byref, cells))
        narrow = [self._floats.get(name) in ("fp32", "bf16") for name in self._names]
        return [ctypes.c_float(cell.value).value if cast else cell.value for cell, cast in zip(cells, narrow)]

    def _renumber(self, error: ValueError) -> None:
        """Rewrite an error to name a bad pointer by its argument's number. The wide launcher names it by its slot."""
        slot = re.match(r"Pointer argument \(at (\d+)\)", str(error))
        if slot:
            error.args = (str(error).replace(slot[1], self._slots[int(slot[1])].removeprefix("_arg"), 1),)
