"""Find the libraries that an extension's flags make the linker choose."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from opcache.host.memo import FileMemo, read_bytes
from opcache.model.errors import Uncacheable
from opcache.model.links import STATIC, SYSTEM, Link
from opcache.native.flags import Flags
from opcache.native.folders import is_system, is_users_file

# Libraries to skip: they come with the compiler or the GPU's driver, and have one name wherever the linker finds them.
_RUNTIMES = frozenset("c m dl rt pthread util atomic gcc_s stdc++ gomp cuda nvidia-ml".split())
_LINKERS_OWN = (f"/usr/lib/{os.uname().machine}-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib")
_MAX_SCRIPT_BYTES = 2**16


class Libraries:
    """What `-l` and the paths among the linker's flags resolve to."""

    def __init__(self, lists: Sequence[Flags], library_path: str, node_folder: str | None) -> None:
        self.links: dict[str, Link] = {}  # by the shared library's name that the linker looks for
        self.files: list[str] = []  # for the key: linker scripts that stand in for a library, and what they link in
        self.shared: list[str] = []
        self._node_folder = node_folder
        self._named = [folder for flags in lists for folder in flags.folders["-L"]]
        self._folders = [*self._named, *filter(None, library_path.split(":"))]
        self._symbols: dict[str, str] = {}
        for flags in lists:
            for name, may_be_shared in flags.libraries:
                self._choose(name, may_be_shared)
            for path in filter(is_users_file, flags.shared_libraries):
                self._add_shared(path, path, "")
        # If several inputs could define a symbol, add each library's exports, since they decide where it comes from.
        if self.files or sum(link.choice != SYSTEM for link in self.links.values()) > 1 or any(f.files for f in lists):
            for name, symbols in self._symbols.items():
                self.links[name] = self.links[name]._replace(detail=f"{self.links[name].detail} {symbols}")

    def static(self, flags: Flags) -> Iterator[str]:
        """Yield the archives in the user's folders that these flags' `-l` may link in."""
        for library, _ in flags.libraries:
            name = library[1:] if library.startswith(":") else f"lib{library}.a"
            if ".so" not in name:
                yield from [path for folder in self._folders if is_users_file(path := f"{folder}/{name}")][:1]

    def _choose(self, library: str, may_be_shared: bool) -> str | None:
        """Note what `-l` resolves to. Return its path if it is an archive of the user's."""
        if library in _RUNTIMES:
            return None
        endings = (".so", ".a") if may_be_shared else (".a",)
        names = [library[1:]] if library.startswith(":") else [f"lib{library}{ending}" for ending in endings]
        found = [(folder, name) for folder in self._folders for name in names if os.path.isfile(f"{folder}/{name}")]
        users = [pair for pair in found if is_users_file("/".join(pair))]
        if not users or is_system(found[0][0]):
            paths = (f"{folder}/{name}" for folder in (*self._folders, *_LINKERS_OWN) for name in names)
            if path := next(filter(os.path.isfile, paths), None):
                self.links[names[0]] = Link(SYSTEM, os.path.basename(os.path.realpath(path)))
            return None
        folder, name = users[0]
        if ".so" in name:
            # Note if it was found through LIBRARY_PATH, because the compiler's own folders may come before that.
            self._add_shared(f"{folder}/{name}", name, "" if folder in self._named else "LIBRARY_PATH")
        else:
            self.links[names[0]] = Link(STATIC)
        return None if ".so" in name else f"{folder}/{name}"

    def _add_shared(self, path: str, spelled: str, route: str) -> None:
        """Note only the library's interface. Its code is loaded at run time, so rebuilding it causes no miss."""
        from opcache.host.elf import interface

        if path in self.files or path in self.shared:
            return
        with FileMemo(self._node_folder, f"interface 2 {path}") as memo:
            found = memo.fact(path, interface)
        if found:
            soname, outdated, versioned, self._symbols[spelled] = found
            self.shared.append(path)
            self.links[spelled] = Link(soname or spelled, f"{route} {versioned}".strip(), tuple(outdated))
        else:
            self._add_script(path)

    def _add_script(self, path: str) -> None:
        """Add a `.so` file that is a linker script, such as `INPUT(libdep.so.2 -lmore)`, and the files it names."""
        if os.path.getsize(path) > _MAX_SCRIPT_BYTES:
            raise Uncacheable(f"it links {path}, which is no shared library that opcache can read")
        self.files.append(path)
        for word in re.findall(r"""[^\s(),"]+""", os.fsdecode(read_bytes(path))):
            if word.startswith("-l"):
                self.files += filter(None, [self._choose(word[2:], may_be_shared=True)])
                continue
            paths = (os.path.join(folder, word) for folder in (os.path.dirname(path), *self._folders))
            for found in [one for one in paths if is_users_file(one)][:1]:
                self._add_shared(found, word, "") if ".so" in os.path.basename(found) else self.files.append(found)
