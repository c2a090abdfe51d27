"""The spec of a run of ninja or of a compiler. The watch writes it, and `adapters/compilers` makes a request of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opcache.host.programs import LINKED, NVCC, role_of
from opcache.native.steps import Steps, links

KIND, PRINTED = "compiler-run", "printed.txt"
# Variables that bear on the code. Those in SEARCHED are lists of folders, and the others go into a key as they are.
SEARCHED = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
_OF_ANY = ("LD_RUN_PATH", "SOURCE_DATE_EPOCH", "CCC_OVERRIDE_OPTIONS")
_OF_NVCC = ("PTXAS_FLAGS", "CUDAFE_FLAGS", "NVVM_FLAGS", "OPENCC_FLAGS", "INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES")
VARIABLES = (*SEARCHED, *_OF_ANY, *_OF_NVCC)


def spec_of(run: Steps, name: str | None, environment: Mapping[str, str]) -> dict[str, Any]:
    """Return the steps with a role for each program and a number for each output, whose own name may be random.

    With no `name`, it is named after what it makes, for the same reason.
    """
    names = {step.output: _output_name(number, step.output) for number, step in enumerate(run.steps)}
    steps = {
        names[step.output]: [str(role_of(step.program)), *(names.get(word, word) for word in step.words)]
        for step in run.steps
    }
    has_nvcc = any(words[0] == NVCC for words in steps.values())
    read = [name for name in VARIABLES if environment.get(name) and (has_nvcc or name not in _OF_NVCC)]
    variables = {name: [environment[name]] for name in read}
    for variable in set(read).intersection(SEARCHED):  # where an empty entry stands for the working folder
        variables[variable] = [os.path.join(run.folder, one).rstrip("/") for one in environment[variable].split(":")]
    return {
        "name": name or _product(run.steps[-1].words),
        "steps": steps,
        "results": [names[path] for path in run.results],
        "environment": variables,
        "folder": run.folder,
        "shaped_by": {name: environment[name] for name in read},
    }


def with_folders(words: Sequence[str], change: Callable[[str], str]) -> list[str]:
    """Return a step's words with each folder of headers or libraries changed."""
    return [
        change(word)
        if before in ("-isystem", "-iquote", "-idirafter")
        else word[:2] + change(word[2:])
        if word.startswith(("-I/", "-L/", "-I<", "-L<"))
        else word
        for before, word in zip(["", *words], words)
    ]


def folders_in(steps: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the folders of headers and libraries that the steps name."""
    found: dict[str, str] = {}
    for words in steps.values():
        with_folders(words, lambda folder: found.setdefault(folder, folder))
    return list(found)


def _output_name(number: int, path: str) -> str:
    # None ends in .so, because the loader would then open it, and it may need symbols that only the job has.
    return f"output-{number:04}" + (os.path.splitext(path)[1] if path.endswith(LINKED) else "")


def _product(words: Sequence[str]) -> str:
    if links(words):
        return "library" if {"-shared", "--shared"}.intersection(words) else "program"
    return next(
        (name for name in ("cubin", "fatbin", "ptx") if {f"-{name}", f"--{name}"}.intersection(words)), "object"
    )
