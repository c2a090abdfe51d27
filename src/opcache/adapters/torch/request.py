"""The key of an extension: its path-free flags, its sources, and all of the user's that they may include."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from opcache.adapters.torch import architectures
from opcache.adapters.torch.flags import Flags, words_of
from opcache.adapters.torch.folders import holds_toolkit, may_hold_users
from opcache.adapters.torch.includes import Closure, SearchPath
from opcache.adapters.torch.installed import installed_torch
from opcache.host.memo import FileMemo
from opcache.model.errors import Uncacheable
from opcache.model.request import TORCH_EXTENSION, Inputs, Request, digest_of

FLAG_LISTS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
_SEARCH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
_DEVICE_SOURCES = (".cu", ".cuh", ".hip")
_UNKEYED = ("build_directory", "verbose", "keep_intermediates", "is_python_module", "extra_sycl_cflags", "with_sycl")


def has_device_code(sources: Sequence[str]) -> bool:
    return any(source.endswith(_DEVICE_SOURCES) for source in sources)


def spec_of(arguments: Mapping[str, Any], inline: bool = False) -> dict[str, Any]:
    """The arguments of `_jit_compile`, as JSON that means the same in any folder. `inline` is for `load_inline`."""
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
    }
    spec["generated"] = list(sources) if inline else []
    unknown = [name for name, value in arguments.items() if value and name not in spec and name not in _UNKEYED]
    if unknown:
        raise Uncacheable(f"it uses {unknown[0]}, an argument of torch's that this opcache does not know")
    if spec["with_cuda"]:
        spec.update(architectures.spec_entries())
    return spec


def request_for(spec: Mapping[str, Any], node_folder: str | None) -> Request:
    torch = installed_torch(node_folder)
    host, device, link = (Flags(spec[name]) for name in FLAG_LISTS)
    fields = {**torch.fields(), "extra_cflags": host.text, "extra_ldflags": link.text}
    system = Flags([f"-I{folder}" for folder in spec["extra_include_paths"]])
    if system.text:
        fields["extra_include_paths"] = system.text
    variables = {}
    if spec["with_cuda"]:
        variables = torch.device_variables()
        fields.update(variables, with_cuda="True", extra_cuda_cflags=device.text)
        fields.update(architectures.key_fields(spec))
    if spec["is_standalone"]:
        fields["a program that runs with the torch in"] = torch.folder  # torch gives it an rpath

    # load_inline's source is new in each process, and a memo for each would only fill the folder.
    lasting = [source for source in spec["sources"] if not (node_folder and source.startswith(node_folder))]
    with FileMemo(node_folder if lasting else None, f"includes 1 {spec['name']} {lasting}") as memo:
        closure, labels = Closure(memo), []
        for source in spec["sources"]:
            on_device = spec["with_cuda"] and source.endswith(_DEVICE_SOURCES)
            lists = [system, *([host] if torch.hip or not on_device else []), *([device] if on_device else [])]
            lists += [Flags(value.split()) for value in variables.values() if on_device]
            labels.append(closure.add_source(source, _search_path(lists), [h for one in lists for h in one.headers]))
        for flags in (host, device, link) if spec["with_cuda"] else (host, link):
            closure.edges += [[closure.add_file(file)] for file in (*flags.files, *flags.static_libraries())]
    fields["sources"] = " ".join(labels)
    fields["includes"] = digest_of(json.dumps(closure.edges).encode())

    inputs = Inputs(TORCH_EXTENSION, spec["name"], {k: v for k, v in fields.items() if v}, closure.digests)
    shaped_by = {name: os.environ[name] for name in _SEARCH_VARIABLES if os.environ.get(name)}
    spec = {**spec, "variables": variables, "shaped_by": shaped_by}
    return architectures.completed(Request(inputs, inputs.key(), spec, closure.paths, spec["with_cuda"]))


def owns(request: Request, path: str) -> bool:
    folder = os.path.dirname(path)
    while folder != "/":
        if not may_hold_users(folder) or holds_toolkit(folder):
            return False
        folder = os.path.dirname(folder)
    return True


def _search_path(lists: list[Flags]) -> SearchPath:
    def given(option: str, *variables: str) -> list[str]:
        from_environment = [folder for name in variables for folder in os.environ.get(name, "").split(":")]
        folders = [*(folder for flags in lists for folder in flags.folders[option]), *from_environment]
        return [os.path.realpath(folder) for folder in folders if folder.startswith("/")]

    system = [*given("-isystem", "CPLUS_INCLUDE_PATH"), *given("-idirafter")]
    # A compiler ignores -I for a folder that is also a system folder.
    angled = [*(folder for folder in given("-I", "CPATH") if folder not in system), *system]
    quoted, others = (tuple(filter(may_hold_users, dict.fromkeys(folders))) for folders in (given("-iquote"), angled))
    return SearchPath(quoted, others, tuple(filter(holds_toolkit, quoted + others)))
