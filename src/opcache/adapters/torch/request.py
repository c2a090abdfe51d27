"""The key of an extension: its path-free flags, its sources, and all of the user's that they may include."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from opcache.adapters.torch import architectures, overrides, patches
from opcache.environment.torch import HIPCC_VARIABLES, NVCC_VARIABLES, installed_torch
from opcache.host.memo import FileMemo
from opcache.host.memory import name_of
from opcache.model.errors import Uncacheable
from opcache.model.request import Inputs, Request
from opcache.native.directives import assembled
from opcache.native.flags import Flags, words_of
from opcache.native.includes import Closure
from opcache.native.linker import Libraries
from opcache.native.search import Search, outranked_field

EXTENSION = "torch-extension"
FLAG_LISTS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
_DEVICE_SOURCES = (".cu", ".cuh", ".hip")
# The lists of flags that each program gets, in the order of its command line.
_COMMON = ("extra_include_paths", *patches.HOST_FUNCTIONS)
_HOST = ("CXX", *_COMMON, "extra_cflags", "COMMON_HIP_FLAGS")
_NVCC = (
    "PYTORCH_NVCC",
    "CC",
    *_COMMON,
    "COMMON_NVCC_FLAGS",
    "_get_cuda_arch_flags",
    "extra_cuda_cflags",
    *NVCC_VARIABLES,
)
_HIPCC = (*_HOST[1:], "COMMON_HIPCC_FLAGS", "_get_rocm_arch_flags", "extra_cuda_cflags", *HIPCC_VARIABLES)
_LINKER = ("CXX", "extra_ldflags")
_UNKEYED = ("verbose", "keep_intermediates", "is_python_module", "extra_sycl_cflags", "with_sycl")


def has_device_code(sources: Sequence[str]) -> bool:
    return any(name_of(source).endswith(_DEVICE_SOURCES) for source in sources)


def spec_of(arguments: Mapping[str, Any], inline: bool = False, own_folder: bool = False) -> dict[str, Any]:
    """Return the arguments of `_jit_compile` as JSON that means the same in any folder.

    `inline` is for `load_inline`. `own_folder` tells that opcache chose the build directory, not the caller.
    """
    sources = [os.path.abspath(source) for source in arguments["sources"]]
    if arguments.get("with_sycl") or any(source.endswith(".sycl") for source in sources):
        raise Uncacheable("it is a SYCL extension")
    base, with_cuda = os.path.abspath(arguments["build_directory"]), arguments["with_cuda"]
    spec = {
        "name": arguments["name"],
        "sources": sources,
        **{name: words_of(arguments[name], base) for name in FLAG_LISTS},
        "extra_include_paths": [os.path.abspath(str(path).strip()) for path in arguments["extra_include_paths"] or ()],
        "with_cuda": has_device_code(sources) if with_cuda is None else bool(with_cuda),
        "is_standalone": bool(arguments["is_standalone"]),
        "build_directory": "" if own_folder else base,
        "origin": base,
    }
    spec["generated"] = list(sources) if inline else []
    unknown = [name for name, value in arguments.items() if value and name not in spec and name not in _UNKEYED]
    if unknown:
        raise Uncacheable(f"it uses {unknown[0]}, an argument of torch's that this opcache does not know")
    answers = patches.current.overrides(arguments, spec["with_cuda"]) if patches.current else {}
    spec["overrides"] = overrides.of_patches(answers, base)
    if spec["with_cuda"]:
        spec.update(architectures.spec_entries())
    return spec


def request_for(spec: Mapping[str, Any], node_folder: str | None) -> Request:
    torch, with_cuda, base = installed_torch(node_folder), spec["with_cuda"], spec.get("build_directory", "")
    in_variables = overrides.of_variables(with_cuda and not torch.hip, base)
    overridden = {**in_variables, **spec.get("overrides", {})}
    variables = torch.device_variables() if with_cuda else {}
    flags = {
        "extra_include_paths": Flags([f"-I{folder}" for folder in spec["extra_include_paths"]]),
        **{name: Flags(spec[name]) for name in FLAG_LISTS if with_cuda or name != "extra_cuda_cflags"},
    }
    fields = {**torch.fields(), **{name: one.text for name, one in flags.items()}, **overrides.key_fields(overridden)}
    if with_cuda:
        fields.update({**variables, **architectures.key_fields(spec)}, with_cuda="True")
    if spec["is_standalone"]:
        fields["a program that runs with the torch in"] = torch.folder  # torch gives it an rpath
    if any(assembled(text.encode(errors="replace")) for text in fields.values()):
        raise Uncacheable("one of its flags has the assembler read a file")

    flags.update({**overrides.flags_of(overridden), **{name: Flags(text.split()) for name, text in variables.items()}})
    searched = {name: _anchored(os.environ.get(name, ""), base) for name in _SEARCH_VARIABLES}
    libraries = Libraries([flags[name] for name in _LINKER if name in flags], searched["LIBRARY_PATH"], node_folder)
    closure, found = _files(spec, flags, libraries, searched, bool(torch.hip), node_folder)
    fields.update(found)
    # A worker runs in another folder than the build directory, and without LD_RUN_PATH unless it is in the key.
    files = [*closure.paths.values(), *map(os.path.realpath, libraries.shared)]
    relative = {name: value for name, value in searched.items() if _leads_into_build_directory(name, base, files)}
    if libraries.shared and os.environ.get("LD_RUN_PATH"):
        fields["LD_RUN_PATH"] = variables["LD_RUN_PATH"] = os.environ["LD_RUN_PATH"]
    names_origin = any("ORIGIN" in fields.get(name, "") for name in ("extra_ldflags", "flags in CXX", "LD_RUN_PATH"))
    more = {
        "build_directory": base if relative or closure.in_build_directory or names_origin else "",
        "in_build_directory": closure.in_build_directory,
        "origin": spec.get("origin", base) if names_origin else "",
        "overrides": overridden,
        "variables": {**variables, **relative},
        "shaped_by": {name: os.environ[name] for name in (*_SEARCH_VARIABLES, *in_variables) if os.environ.get(name)},
    }
    inputs = Inputs(EXTENSION, spec["name"], {k: v for k, v in fields.items() if v}, closure.digests)
    request = Request(inputs, inputs.key(), {**spec, **more}, closure.paths, with_cuda, links=libraries.links)
    return architectures.completed(request)


def _files(
    spec: Mapping[str, Any],
    flags: Mapping[str, Flags],
    libraries: Libraries,
    searched: Mapping[str, str],
    hip: bool,
    node_folder: str | None,
) -> tuple[Closure, dict[str, str]]:
    """Return the user's files that the build may read, and the key's fields for how it comes to them."""
    # load_inline's source is new in each process, and a memo for each would only fill the folder.
    lasting = [source for source in spec["sources"] if not (node_folder and source.startswith(node_folder))]
    with FileMemo(node_folder if lasting else None, f"includes 2 {spec['name']} {lasting}") as memo:
        closure, labels = Closure(memo, node_folder, spec.get("build_directory", "")), []
        searches: dict[bool, Search] = {}
        for source in spec["sources"]:
            on_device = spec["with_cuda"] and name_of(source).endswith(_DEVICE_SOURCES)
            lists = [flags[name] for name in ((_HIPCC if hip else _NVCC) if on_device else _HOST) if name in flags]
            search = searches[on_device] = searches.get(on_device) or Search(lists, searched)
            labels.append(closure.add_source(source, search.path, [name for one in lists for name in one.headers]))
        for file in [
            *(file for one in flags.values() for file in (*one.files, *libraries.static(one))),
            *libraries.files,
        ]:
            closure.add_input(file)
    fields = {"sources": " ".join(labels), "includes": closure.wiring()}
    return closure, {**fields, **outranked_field(searches.values(), closure.paths)}


def _anchored(folders: str, base: str) -> str:
    """Return a search variable as it reads in the build directory, where an empty entry stands for that folder."""
    return ":".join(os.path.join(base, folder) for folder in folders.split(":")) if folders else ""


def _leads_into_build_directory(variable: str, base: str, files: Sequence[str]) -> bool:
    """Return True if one of the files lies under a relative entry of a search variable."""
    entries = os.environ[variable].split(":") if base and os.environ.get(variable) else []
    folders = tuple(os.path.realpath(os.path.join(base, one)) + "/" for one in entries if not one.startswith("/"))
    return bool(folders) and any(file.startswith(folders) for file in files)
