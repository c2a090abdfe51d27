"""The key of a run: each step's path-free flags, its sources, and all of the user's that they may include or link."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opcache.adapters.compilers.closure import HashingClosure
from opcache.environment.packages import python_fields
from opcache.environment.torch import torch_if_any
from opcache.host.memo import FileMemo, read_bytes
from opcache.host.programs import CXX, NVCC, operands
from opcache.model.errors import Uncacheable
from opcache.model.links import Link
from opcache.model.request import Digest, Inputs, Request, digest_of
from opcache.native import runs, steps
from opcache.native.directives import assembled
from opcache.native.flags import Flags
from opcache.native.folders import is_added_to_toolkit, is_toolkit, is_torchs, is_users_file
from opcache.native.includes import Closure
from opcache.native.linker import Libraries
from opcache.native.search import Search, outranked_field

FLAGS = "the flags of step"
OWN_PYTHON = f"python3.{sys.version_info.minor}{sys.abiflags}"
PYTHONS_FOLDER = re.compile(r"/.*include/(?:[\w-]+/)?(python3\.\d+[a-z]*)/?")
# These change how a compiler works, or which paths it writes for a debugger, and not the code.
_UNKEYED = re.compile(r"(--threads|-f(debug|file|macro)-prefix-map)=.*|-pipe|-f(no-)?(diagnostics-color|color-diag).*")
_FOLDER_IN_DIRECTIVE = rb"""(?m)^([ \t]*#[ \t]*(?:include|line[ \t]+\d+)[ \t]*["<])/[^">\n]*/"""


def request_for(spec: Mapping[str, Any], node_folder: str | None) -> Request:
    commands, variables = dict(sorted(spec["steps"].items())), spec["environment"]
    searched = {name: ":".join(variables.get(name, ())) for name in runs.SEARCHED}
    fields = {name: value[0] for name, value in variables.items() if name not in runs.SEARCHED}
    folders = [*runs.folders_in(commands), *(one for name in runs.SEARCHED for one in variables.get(name, ()))]
    fields.update(_versions(folders, node_folder), results=" ".join(spec["results"]), gpu=" ".join(gpus_in(commands)))

    flags = {output: Flags(list(_keyed(words[1:]))) for output, words in commands.items()}
    links: dict[str, Link] = {}
    searches, sources = [], []
    with FileMemo(node_folder, f"includes 2 {spec['name']} {[one.text for one in flags.values()]}") as memo:
        closure = HashingClosure(memo, node_folder, spec["folder"])
        for number, (output, (role, *words)) in enumerate(commands.items(), 1):
            own, place, labels = flags[output], steps.source_in(words), []
            if place is not None:
                as_c = words[place - 1 : place] == ["c"] or (words[place].endswith(".c") and role != CXX)
                as_c &= words[place - 1 : place] not in (["c++"], ["cu"])
                system = searched["C_INCLUDE_PATH" if as_c else "CPLUS_INCLUDE_PATH"]
                searches.append(Search([own], {"CPATH": searched["CPATH"], "CPLUS_INCLUDE_PATH": system}))
                sources.append(closure.add_source(words[place], searches[-1].path, own.headers, _label(words[place])))
                labels.append(sources[-1])
            labels += [closure.add_input(words[at], _label(words[at])) for at in _linked_files(words)]
            files = own.files
            if steps.links(words):
                libraries = Libraries([own], searched["LIBRARY_PATH"], node_folder)
                links.update(libraries.links)
                files = [*files, *libraries.static(own), *libraries.files]
            labels += map(closure.add_input, files)
            fields.update({f"{FLAGS} {number}": f"{role} {own.text}", f"the files of step {number}": ", ".join(labels)})
        with_paths = {*sources, *closure.with_absolute_includes()}
    if any(assembled(text.encode(errors="replace")) for text in fields.values()):
        raise Uncacheable("one of its flags has the assembler read a file")
    fields.update(outranked_field(searches, closure.paths), includes=closure.wiring())

    digests = {**closure.digests, **{label: _without_folders(closure, label) for label in with_paths}}
    inputs = Inputs(runs.KIND, spec["name"], {name: value for name, value in fields.items() if value}, digests)
    more = {
        "steps": commands,
        "in_build_directory": closure.in_build_directory,
        "digests": {label: closure.digests[label] for label in with_paths},
        "library_folders": [folder for one in flags.values() for folder in one.folders["-L"]],
    }
    return Request(inputs, inputs.key(), {**spec, **more}, closure.paths, uses_gpu=False, links=links)


def gpus_in(commands: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the GPUs that nvcc's flags name, as in `9.0a`. They are in the key, so the target has none."""
    text = " ".join(word for words in commands.values() if words[0] == NVCC for word in words if "/" not in word)
    found = re.findall(r"\b(?:sm|compute)_(\d+)(\d[af]?)\b", text)
    return list(dict.fromkeys(f"{major}.{minor}" for major, minor in found))


def _versions(folders: Sequence[str], node_folder: str | None) -> dict[str, str]:
    """Return the fields that stand for Python's and torch's headers, which are not in a key themselves."""
    pythons = {found[1] for found in map(PYTHONS_FOLDER.fullmatch, folders) if found} - {OWN_PYTHON}
    fields = {**python_fields(), "the headers of": " ".join(sorted(pythons))}
    torch = torch_if_any(node_folder)
    for folder in {one for named in folders for one in (named, os.path.realpath(named)) if is_torchs(f"{one}/")}:
        if os.path.realpath(re.sub(r"(-packages/torch)/.*", r"\1", folder)) != os.path.realpath(torch.folder):
            raise Uncacheable(f"it uses {folder}, which is not of the torch that the job's Python finds")
        fields.update(torch.fields())
    return fields


def _keyed(words: Sequence[str]) -> Iterator[str]:
    """Yield a step's words with a mark for each input, and without what differs between machines to no effect."""

    def unless_toolchains(folder: str) -> str:
        is_inner = is_toolkit(folder) and not is_toolkit(
            os.path.realpath(folder)
        )  # as `include/cccl` in a home's links
        is_toolchains = is_inner and not is_added_to_toolkit(os.path.basename(folder))
        return "toolchain" if is_toolchains or PYTHONS_FOLDER.fullmatch(folder) else folder

    inputs = {steps.source_in(words), *_linked_files(words)}
    for place, (before, word) in enumerate(zip(["", *words], runs.with_folders(words, unless_toolchains))):
        if place in inputs:
            yield _label(word)
        elif not (_UNKEYED.fullmatch(word) or {before, word} & {"--threads", "-t"}):
            yield word


def _linked_files(words: Sequence[str]) -> list[int]:
    """Return the places of the objects and archives that no step makes."""
    files = (place for place in operands(words) if words[place].startswith("/") and words[place].endswith((".o", ".a")))
    return [place for place in files if is_users_file(words[place])]


def _label(path: str) -> str:
    """Return an input's name in a key. Its own name may be random, and only its ending tells a compiler anything."""
    return f"input{os.path.splitext(path)[1]}"


def _without_folders(closure: Closure, label: str) -> Digest:
    """Return the digest of a file whose directives may name absolute paths. The scan has followed them already."""
    data = read_bytes(closure.paths[label])
    if digest_of(data) != closure.digests[label]:
        raise Uncacheable(f"{closure.paths[label]} changed while it was being read")
    return digest_of(re.sub(_FOLDER_IN_DIRECTIVE, rb"\1/", data))
