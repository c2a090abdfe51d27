"""A C++ kernel's compiler commands, without torch's paths, and the key that they and its source give."""

from __future__ import annotations

import os
import re
import shlex
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from opcache.adapters.inductor import level
from opcache.adapters.inductor.request import KERNEL, request_of
from opcache.environment.torch import installed_torch
from opcache.host import cpu
from opcache.host.memo import read_bytes
from opcache.host.programs import without_launcher
from opcache.model.request import digest_of
from opcache.native.folders import holds_toolkit, is_system, is_toolkit

HEADER_MARK = "precompiled:"  # follows `-include`, before the name of a header that the source starts with anyway
_PRECOMPILING = "TORCH_INDUCTOR_PRECOMPILE_HEADERS"  # follows `-D`
_STRICT_MATH = {"-fno-unsafe-math-optimizations", "-ffp-contract=off"}  # as by default
# torch 2.5 writes its header into its cache folder, under the hash of its content, and includes it by that path.
PREFIX_HEADER = re.compile(r'/[^"\n]*/(c[a-z2-7]{51}\.h)')
# torch passes these to one family of compilers only.
ONLY_FOR = {
    "gcc": ("-fno-tree-loop-vectorize", "-fexcess-precision=fast"),
    "clang": ("-Werror=ignored-optimization-argument",),
}


class Commands:
    def __init__(self, builders: Sequence[Any], node_folder: str | None) -> None:
        """`builders` are torch's: one that makes the library, or some for objects and one that links those."""
        self.sources: dict[str, bytes] = {}
        self.steps: list[list[str]] = []  # the arguments of each command, to run in a folder that holds the sources
        names: dict[str, str] = {}
        for number, builder in enumerate(builders):
            output, source = builder.get_target_file_path(), builder._sources_args
            names[output] = self.output = f"output{number}{os.path.splitext(output)[1]}"
            if os.path.isfile(source) and source not in names:
                names[source] = f"kernel{number}.cpp"
                self.sources[names[source]] = read_bytes(source)
            line, compiler = builder.get_command_line(), builder._compiler
            for path in sorted(names, key=len, reverse=True):  # before it is split, as torch quotes none of them
                line = line.replace(path, names[path])
            self.steps.append(shlex.split(line.removeprefix(compiler)))
        self.compiler: str = compiler if os.path.exists(compiler) else without_launcher(shlex.split(compiler))[0]
        if not os.path.exists(compiler):  # CXX may hold flags too
            self.steps = [[*without_launcher(shlex.split(compiler))[1:], *step] for step in self.steps]

        torch = installed_torch(node_folder)
        flags = [word for step in self.steps for word in _keyed(step, torch.folder)]
        texts = (PREFIX_HEADER.sub(r"\1", data.decode(errors="replace")) for data in self.sources.values())
        self.cpu = level.current(with_avx2=any(word.endswith("CPU_CAPABILITY_AVX2") for word in flags))
        fields = {"cpu": self.cpu, "flags": " ".join(flags), "C++ source": digest_of("\0".join(texts).encode())}
        # Where the compiler may reorder or fuse arithmetic, it does so by the CPU's model, and the bits differ.
        self.is_native = "-march=native" in flags and not set(flags) >= _STRICT_MATH
        if self.is_native:
            fields["cpu model"] = f"{level.model()} ({digest_of(' '.join(sorted(cpu.features())).encode())[:8]})"
        self.request = request_of(KERNEL, "cpp", {**torch.fields(), **fields})
        foreign = next((word for word in flags if "/" in word and not is_system(word[word.index("/") :])), None)
        self.unfaithful = foreign and f"it is built with {foreign}, unlike Inductor's own kernels"


def _keyed(step: Sequence[str], torch_folder: str) -> Iterator[str]:
    """Yield the words that decide the code. The versions of torch and Python stand for their own folders."""
    for word, following in zip(step, [*step[1:], ""]):
        is_header = any(one.startswith((HEADER_MARK, _PRECOMPILING)) for one in (word, following))
        is_folder = word.startswith(("-I/", "-L/")) and _is_installations(word[2:], torch_folder)
        if not (is_header or is_folder or any(word in some for some in ONLY_FOR.values())):
            yield word


@cache
def _is_installations(folder: str, torch_folder: str) -> bool:
    """Return True for a folder of torch's, of Python's or of a GPU toolkit's."""
    pythons = [sysconfig.get_path("include", scheme) for scheme in sysconfig.get_scheme_names() if "posix" in scheme]
    pythons += [sysconfig.get_path("include"), sysconfig.get_config_var("LIBDIR")]
    is_torchs = f"{os.path.normpath(folder)}/".startswith((f"{torch_folder}/", f"{os.path.realpath(torch_folder)}/"))
    return is_torchs or folder in pythons or is_toolkit(folder) or holds_toolkit(folder)
