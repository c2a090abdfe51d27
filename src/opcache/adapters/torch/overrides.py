"""Flags that reach a build beside its arguments: from inside `CXX` and its like, or from a patched `cpp_extension`.

A spec holds them as lists of words under `overrides`, by the name of the variable, list or function.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

from opcache.adapters.torch import patches
from opcache.host.memo import FileMemo
from opcache.model.links import Link
from opcache.model.request import Digest
from opcache.native.flags import Flags, words_of
from opcache.native.folders import is_system, may_hold_users
from opcache.native.includes import Closure
from opcache.native.linker import Libraries
from opcache.native.search import Search

Overrides = Mapping[str, Sequence[str]]

# torch puts CXX at the start of the host's commands, and pastes the others into nvcc's.
HOST_VARIABLE, DEVICE_VARIABLES = "CXX", ("PYTORCH_NVCC", "CC")
ON_DEVICE = (*DEVICE_VARIABLES, *patches.DEVICE_LISTS, *patches.DEVICE_FUNCTIONS)
NAMES = (HOST_VARIABLE, *patches.HOST_FUNCTIONS, *ON_DEVICE)
_WRAPPERS = ("chrt", "env", "flock", "ionice", "nice", "numactl", "stdbuf", "taskset", "time", "timeout")
_COMPILER = r"(\w[\w.-]*-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|nvcc|hipcc)(-[\d.]+)?"


def of_variables(with_nvcc: bool, base: str) -> dict[str, list[str]]:
    """Return the flags in the variables that name a compiler. The compiler itself is the toolchain's affair."""
    names = (HOST_VARIABLE, *(DEVICE_VARIABLES if with_nvcc else ()))
    found = {name: _after_the_compiler(os.environ.get(name, ""), base) for name in names}
    return {name: words for name, words in found.items() if words}


def of_patches(answers: Overrides, base: str) -> dict[str, list[str]]:
    found = {name: words_of(value, base) for name, value in answers.items() if name != "include_paths"}
    if HOST_VARIABLE in answers:
        found[HOST_VARIABLE] = _after_the_compiler(answers[HOST_VARIABLE][0], base)
    return {**found, **{name: list(answers[name]) for name in answers.keys() & {"include_paths"}}}


def flags_of(overrides: Overrides) -> dict[str, Flags]:
    def words(name: str) -> Sequence[str]:
        folders = (folder for folder in overrides[name] if folder.startswith("/"))
        return [f"-isystem{folder}" for folder in folders] if name == "include_paths" else overrides[name]

    return {name: Flags(words(name)) for name in NAMES if name in overrides}


def key_fields(overrides: Overrides) -> dict[str, str]:
    fields = {}
    for name, flags in flags_of(overrides).items():
        if name == "include_paths":  # the order decides whose header a name leads to
            fields["the job's own include_paths"] = " ".join(filter(None, map(_path_free, overrides[name]))) or "[]"
        elif name in (HOST_VARIABLE, *DEVICE_VARIABLES):
            fields[f"flags in {name}"] = flags.text
        else:
            fields[f"the job's own {name}"] = flags.text or "[]"
    return {name: text for name, text in fields.items() if text}


class Addition(NamedTuple):
    fields: dict[str, str]
    sources: dict[str, Digest]
    paths: dict[str, str]
    spec: dict[str, Any]
    links: dict[str, Link]


def beside_an_op(device_variables: Mapping[str, str], with_nvcc: bool, node_folder: str | None) -> Addition:
    """Return what flags in variables add to the request of a library that builds its own sources through torch."""
    overridden = of_variables(with_nvcc, "")
    lists = [*flags_of(overridden).values(), *(Flags(text.split()) for text in device_variables.values())]
    libraries, fields = Libraries(lists, "", node_folder), key_fields(overridden)
    with FileMemo(node_folder, f"flags 1 {overridden} {device_variables}") as memo:
        closure = Closure(memo, node_folder)
        closure.add_folders(Search(lists, {}).path, [name for flags in lists for name in flags.headers])
        for file in [*(file for one in lists for file in (*one.files, *libraries.static(one))), *libraries.files]:
            closure.add_input(file)
    fields.update({"includes": closure.wiring()} if closure.paths else {})
    spec = {"overrides": overridden, "shaped_by": {name: os.environ[name] for name in overridden}}
    return Addition(fields, closure.digests, closure.paths, spec, libraries.links)


def _path_free(folder: str) -> str | None:
    if not folder.startswith("/") or is_system(folder):
        return folder
    return "<yours>" if may_hold_users(folder) else None


def _after_the_compiler(command: str, base: str) -> list[str]:
    if " -" not in command.replace("\t", " ") and " @" not in command:
        return []
    if os.path.isfile(command):
        return []
    words = words_of([command], base)
    # A wrapper before the compiler may have options of its own, as in `nice -n 5 g++`.
    if os.path.basename(words[0]) in _WRAPPERS:
        words = list(dropwhile(lambda word: not re.fullmatch(_COMPILER, os.path.basename(word)), words)) or words
    return list(dropwhile(lambda word: not word.startswith("-"), words))
