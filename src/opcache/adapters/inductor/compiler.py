"""Compile a C++ kernel inside the job, with torch's flags, for the kernel's CPU in place of `native`."""

from __future__ import annotations

import os
import re
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from opcache.adapters.inductor import level
from opcache.adapters.inductor.commands import HEADER_MARK, ONLY_FOR, PREFIX_HEADER, Commands
from opcache.adapters.inductor.request import as_json
from opcache.host import features, process
from opcache.host.folder import folder_with_room, make_private, scratch_folder
from opcache.host.memo import identity
from opcache.model.request import digest_of
from opcache.model.target import Target, level_of
from opcache.native.depfiles import names_in
from opcache.native.folders import lies_in_users
from opcache.toolchain.march import knows
from opcache.toolchain.parts import Compiler, Toolchain
from opcache.toolchain.retarget import retarget

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache

_INCLUDE = re.compile(rb'(?m)^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)')
_WITHOUT_HEADER = 2  # precompiling takes about as long as this many kernels, and many functions have no more
_SECONDS_TO_PRECOMPILE = 600
_compiled = count()


def compile_kernel(commands: Commands, toolchain: Toolchain, cache: Cache) -> tuple[bytes, str | None]:
    """Return the library, and a header of the user's that it includes, if any. Raise torch's own CppCompileError."""
    compiler, environment = toolchain.compiler, toolchain.environment(process.clean_environment())
    is_worth_precompiling = next(_compiled) >= _WITHOUT_HEADER
    with scratch_folder(folder_with_room(cache.node_folder)) as folder:
        for name, data in commands.sources.items():
            Path(folder, name).write_bytes(data)
        read: list[str] = []
        for step in commands.steps:
            words = _for_compiler(step, commands.cpu, compiler, commands.is_native)
            for place in [place for place, word in enumerate(words) if word.startswith(HEADER_MARK)]:
                header = words[place].removeprefix(HEADER_MARK)
                del words[place - 1 : place + 1]
                flags = [compiler.cxx, *_compiling(words, commands)]
                words += _precompiled(header, flags, environment, cache, is_worth_precompiling)
            command = [compiler.cxx, *words, "-MD", "-MF", "read.d"]
            ran = process.run(command, {**environment, "TMPDIR": folder}, cache.seconds_to_build, folder)
            if not ran.ok:
                raise sys.modules["torch._inductor.exc"].CppCompileError(command, ran.output)
            read += names_in(Path(folder, "read.d").read_bytes())
        return Path(folder, commands.output).read_bytes(), _users_header(commands, read, toolchain)


def _for_compiler(step: Sequence[str], cpu: str, compiler: Compiler, is_native: bool = False) -> list[str]:
    """Return the arguments with the CPU in place of `native`, and without those that this compiler would refuse."""
    has = [name for name in features.optional(level_of(cpu)) if name in level.FEATURES and features.of(cpu, name)]
    known = [name for name in has if knows(compiler, level_of(cpu), name)]
    refused = {f"-m{name}" for name in has if name not in known}
    refused.update(flag for family, flags in ONLY_FOR.items() if family != compiler.family for flag in flags)
    kept = [word for word in step if word not in refused]
    return kept if is_native else shlex.split(retarget(shlex.join(kept), Target(cpu), compiler, False, known))


def _compiling(words: Sequence[str], commands: Commands) -> list[str]:
    """Return the flags of a command, without its files and without those for the linker."""
    files = {*commands.sources, words[words.index("-o") + 1], "-o", "-c", "-shared"}
    return [word for word in words if word not in files and not word.startswith(("-l", "-L", "-Wl,"))]


def _precompiled(header: str, flags: Sequence[str], variables: dict[str, str], cache: Cache, make: bool) -> list[str]:
    """Return the arguments that use a precompiled copy of the header, or none. Nobody waits for another's copy."""
    if cache.libraries_folder is None:  # which is of one build of torch
        return []
    searched = [value for name, value in variables.items() if name.endswith(("CPATH", "INCLUDE_PATH"))]
    digest = digest_of(as_json([header, flags, identity(os.stat(flags[0])), searched]))
    path = Path(cache.libraries_folder, "inductor/headers", f"{digest[:32]}.h")
    compiled, unfinished = Path(f"{path}.gch"), Path(f"{path}.{os.urandom(6).hex()}.tmp")
    with suppress(OSError):
        if make and not compiled.exists() and _claim(path, f"#include <{header}>\n"):
            command = [*flags, "-x", "c++-header", str(path), "-o", str(unfinished)]
            try:
                if process.run(command, variables, _SECONDS_TO_PRECOMPILE).ok:
                    unfinished.replace(compiled)
            finally:
                unfinished.unlink(missing_ok=True)
    return ["-include", str(path)] if compiled.exists() and path.exists() else []


def _claim(path: Path, text: str) -> bool:
    """Write the file and return True, unless another thread has done so and may still be compiling it."""
    make_private(str(path.parent))
    with suppress(FileNotFoundError):
        if time.time() - path.stat().st_mtime > _SECONDS_TO_PRECOMPILE:
            path.unlink()
    with suppress(FileExistsError), path.open("x") as file:
        return bool(file.write(text))
    return False


def _users_header(commands: Commands, read: Sequence[str], toolchain: Toolchain) -> str | None:
    """Return a file that the kernel itself includes and that its key does not stand for, or None."""
    included = tuple(os.fsdecode(name) for data in commands.sources.values() for name in _INCLUDE.findall(data))
    own = tuple(f"{folder}/" for folder in toolchain.own_folders)
    paths = (os.path.realpath(name) for name in read if name.endswith(included) and not PREFIX_HEADER.fullmatch(name))
    return next((path for path in paths if not path.startswith(own) and lies_in_users(path)), None)
