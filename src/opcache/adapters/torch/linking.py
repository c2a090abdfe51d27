"""Which libraries of the user's an extension's flags make the linker choose."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from opcache.adapters.torch.flags import Flags
from opcache.adapters.torch.folders import is_system, is_users_file
from opcache.host.memo import FileMemo, read_bytes
from opcache.model.errors import Uncacheable

# These come with the compiler or the GPU's driver, and each has one name wherever the linker finds it.
_RUNTIMES = frozenset("c m dl rt pthread util atomic gcc_s stdc++ gomp cuda nvidia-ml".split())
_MAX_SCRIPT_BYTES = 2**16


class Libraries:
    """What `-l` and the paths among the linker's flags resolve to."""

    def __init__(self, lists: Sequence[Flags], library_path: str, node_folder: str | None) -> None:
        self.choices: list[str] = []  # for the key: the interface of each shared library that is linked
        self.files: list[str] = []  # for the key too: linker scripts that stand in for a library, and what they link in
        self.shared: list[str] = []
        self._node_folder = node_folder
        self._named = [folder for flags in lists for folder in flags.folders["-L"]]
        self._folders = [*self._named, *filter(None, library_path.split(":"))]
        for flags in lists:
            for name, may_be_shared in flags.libraries:
                self._choose(name, may_be_shared)
            for path in filter(is_users_file, flags.shared_libraries):
                self._add_shared(path, "")

    def static(self, flags: Flags) -> Iterator[str]:
        """Yield the archives in the user's folders that these flags' `-l` may link in."""
        for library, _ in flags.libraries:
            name = library[1:] if library.startswith(":") else f"lib{library}.a"
            if ".so" not in name:
                yield from [path for folder in self._folders if is_users_file(path := f"{folder}/{name}")][:1]

    def _choose(self, library: str, may_be_shared: bool) -> str | None:
        endings = (".so", ".a") if may_be_shared else (".a",)
        names = [library[1:]] if library.startswith(":") else [f"lib{library}{ending}" for ending in endings]
        found = [(folder, name) for folder in self._folders for name in names if os.path.isfile(f"{folder}/{name}")]
        users = [pair for pair in found if is_users_file("/".join(pair))]
        if not users or library in _RUNTIMES:
            return None
        folder, name = users[0]
        if is_system(found[0][0]):
            self.choices.append(f"{name} behind the one in {found[0][0]}")
        if ".so" not in name:
            return f"{folder}/{name}"
        # The compiler's own folders may come before those of LIBRARY_PATH.
        self._add_shared(f"{folder}/{name}", "" if folder in self._named else " on LIBRARY_PATH")
        return None

    def _add_shared(self, path: str, remark: str) -> None:
        """Only its interface is in the key: the code is read at run time, so rebuilding the library is no miss."""
        from opcache.host.elf import interface

        if path in self.files or path in self.shared:
            return
        with FileMemo(self._node_folder, f"interface 1 {path}") as memo:
            found = memo.fact(path, interface)
        if found:
            self.shared.append(path)
            self.choices.append(f"{os.path.basename(path)}{remark} ({found})")
        else:
            self._add_script(path)

    def _add_script(self, path: str) -> None:
        """A `.so` file may be a script such as `INPUT(libdep.so.2 -lmore)`."""
        if os.path.getsize(path) > _MAX_SCRIPT_BYTES:
            raise Uncacheable(f"it links {path}, which is no shared library that opcache can read")
        self.files.append(path)
        for word in re.findall(r"""[^\s(),"]+""", os.fsdecode(read_bytes(path))):
            if word.startswith("-l"):
                self.files += filter(None, [self._choose(word[2:], may_be_shared=True)])
                continue
            paths = (os.path.join(folder, word) for folder in (os.path.dirname(path), *self._folders))
            for found in [one for one in paths if is_users_file(one)][:1]:
                self._add_shared(found, "") if ".so" in os.path.basename(found) else self.files.append(found)
