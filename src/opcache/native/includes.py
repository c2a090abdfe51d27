"""Find the user's files that a source may include, as a compiler would, but without running one.

Conditions are not evaluated, so this finds too much rather than too little. The compiler's own list of what it read
audits the result before a build is published.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache

from opcache.host.memo import FileMemo
from opcache.host.memory import name_of
from opcache.model.errors import Uncacheable
from opcache.model.request import Digest, digest_of
from opcache.native import directives
from opcache.native.search import SearchPath
from opcache.native.trees import MAX_FILES, MAX_PAIRS, code_under, large_tree

__all__ = ["Closure", "SearchPath"]

# What the toolchain's own headers include. A user's folder comes first in the search, so it can supply these too.
_TOOLCHAIN_NAMES = frozenset(
    "ATen c10 caffe2 torch pybind11 fmt thrust cub cuda nv crt hip bits sys Python.h assert.h complex.h ctype.h "
    "endian.h errno.h features.h float.h limits.h locale.h math.h memory.h omp.h pthread.h sched.h signal.h stddef.h "
    "stdint.h stdio.h stdlib.h string.h strings.h time.h unistd.h wchar.h version cuda.h cuda_runtime.h".split()
)
# More such headers. They are added only if no include has reached them, so that stored keys do not change.
_STANDARD_HEADERS = (
    "algorithm any array atomic bit bitset cassert cctype cerrno cfenv cfloat charconv chrono cinttypes ciso646 "
    "climits clocale cmath compare complex concepts condition_variable csignal cstdarg cstddef cstdint cstdio cstdlib "
    "cstring ctime cwchar cwctype deque exception filesystem forward_list fstream functional future initializer_list "
    "iomanip ios iosfwd iostream istream iterator limits list locale map memory mutex new numbers numeric optional "
    "ostream queue random ranges ratio set shared_mutex span sstream stack stdexcept stop_token streambuf string "
    "string_view system_error thread tuple type_traits typeindex typeinfo unordered_map unordered_set utility "
    "variant vector "
    "alloca.h cxxabi.h features-time64.h fenv.h frameobject.h immintrin.h inttypes.h libintl.h mm_malloc.h pythread.h "
    "semaphore.h stdarg.h stdbool.h stdc-predef.h structseq.h syscall.h wctype.h asm/errno.h asm/types.h asm/unistd.h "
    "debug/assertions.h debug/debug.h ext/aligned_buffer.h ext/alloc_traits.h ext/atomicity.h ext/concurrence.h "
    "ext/numeric_traits.h ext/string_conversions.h ext/type_traits.h gnu/stubs.h linux/errno.h linux/limits.h "
    "linux/types.h"
)


class Closure:
    """The files of one build, each under a label that survives a move, and the includes that lead between them."""

    def __init__(self, memo: FileMemo, node_folder: str | None = None, build_directory: str = "") -> None:
        self.digests: dict[str, Digest] = {}  # by label
        self.paths: dict[str, str] = {}
        self.in_build_directory: dict[str, str] = {}  # what the assembler finds there, by the name that it is given
        self._node_folder, self._build_directory = node_folder, build_directory
        self._scan = cache(lambda path: memo.fact(path, directives.scan))
        # Which file each include led to, since the same files can be wired differently. A tuple is a computed include,
        # with the index of one folder's listing.
        self._edges: list[list[str] | tuple[str, int]] = []
        self._listings: list[list[list[str]]] = []
        self._listed: dict[tuple[str, SearchPath], int] = {}
        self._compared: set[SearchPath] = set()
        self._large: dict[tuple[str, SearchPath], bool] = {}
        self._large_labels: dict[str, str] = {}
        self._in_large_trees: set[str] = set()
        self._labels: dict[tuple[int, int, str], str] = {}
        self._copies: dict[str, int] = {}
        self._seen: set[tuple[str, SearchPath]] = set()
        self._queue: deque[str] = deque()
        self._folder = cache(_identified)

    def add_input(self, path: str, label: str | None = None) -> str:
        """Add a file that a flag names, such as an object file, and return its label. It is not followed."""
        self._edges.append([label := self._add_file(path, label)])
        return label

    def add_source(self, path: str, search: SearchPath, forced: Sequence[str] = (), label: str | None = None) -> str:
        """Add a source and all that it may include, and return its label. `forced` headers come before it."""
        source = self._add_file(path, label)
        self._queue.append(source)
        named = [*search.quoted, *search.angled]
        for header in forced:
            self._reach(source, header, search.matches(header, named), search)
        for folder in search.own(search.angled):
            for name in sorted(_TOOLCHAIN_NAMES.intersection(os.listdir(folder))):
                self._reach_all(source, folder, name, search)
        self._follow(search)

        for folder in search.own(search.angled):
            present = set(os.listdir(folder))
            for name in _STANDARD_HEADERS.split():
                is_there = name.partition("/")[0] in present and os.path.isfile(path := f"{folder}/{name}")
                if is_there and self._place(path) not in self._labels:
                    self._reach(source, name, [path], search)
        # gcc takes a precompiled header, however stale, in place of a source's first include.
        first = [name for _, name in self._scan(self.paths[source])[1][:1] if name]
        for name in (*forced, *first):
            precompiled = search.matches(f"{name}.gch", [os.path.dirname(self.paths[source]), *named], every=True)
            self._reach(source, f"{name}.gch", precompiled, search)
        self._follow(search)
        return source

    def add_folders(self, search: SearchPath, forced: Sequence[str]) -> None:
        """Add every file in the search path that a source could include, for a source whose text is not known."""
        for header in forced:
            self._reach("", header, search.matches(header, [*search.quoted, *search.angled]), search)
        self._reach_computed("", [], search)
        self._follow(search)

    def with_absolute_includes(self) -> list[str]:
        """Return the labels of the files that include another by its absolute path."""
        followed = sorted({label for label, _ in self._seen})
        return [label for label in followed if any(name[:1] == "/" for _, name in self._scan(self.paths[label])[1])]

    def wiring(self) -> Digest:
        """Return a digest of which file each include led to."""
        if sum(len(self._listings[edge[1]]) for edge in self._edges if isinstance(edge, tuple)) > MAX_PAIRS:
            return digest_of(json.dumps([self._edges, self._listings]).encode())
        # The digest of one JSON list with an entry for each pair. Joining ready-made text spares building that list.
        tails = [[json.dumps(file)[1:] for file in listing] for listing in self._listings]
        digest, separator = hashlib.sha256(b"["), ""
        for edge in self._edges:
            if isinstance(edge, list) or tails[edge[1]]:
                start = f"[{json.dumps(edge[0])}, "
                text = json.dumps(edge) if isinstance(edge, list) else start + f", {start}".join(tails[edge[1]])
                digest.update((separator + text).encode())
                separator = ", "
        digest.update(b"]")
        return Digest(digest.hexdigest())

    def _follow(self, search: SearchPath) -> None:
        while self._queue:
            label = self._queue.popleft()
            path = self.paths[label]
            if (label, search) not in self._seen and path not in self._in_large_trees:
                self._seen.add((label, search))
                for style, name in self._scan(path)[1]:
                    self._include(label, os.path.dirname(path), style, name, search)

    def _include(self, origin: str, beside: str, style: str, name: str, search: SearchPath) -> None:
        if style == directives.COMPUTED:
            self._reach_computed(origin, [beside], search)
        elif style == directives.TESTED:
            self._note_roles(beside, search)
        elif style == directives.ASSEMBLED:
            self._reach_assembled(origin, beside, name, search)
        else:
            folders = search.angled if style == directives.ANGLED else [beside, *search.quoted, *search.angled]
            self._reach(origin, name, search.matches(name, folders, every=style == directives.NEXT), search)

    def _reach(self, origin: str, spelled: str, files: Iterable[str], search: SearchPath) -> None:
        self._edges += [[origin, *self._queued(file, spelled)] for file in files if search.is_users(file)]

    def _reach_all(self, origin: str, folder: str, name: str, search: SearchPath) -> None:
        """Add a file, or all the code under a folder, of this name."""
        path = f"{folder}/{name}"
        if os.path.isfile(path):
            self._reach(origin, name, [path], search)
        elif search.is_users(path):
            for file in code_under(path):
                self._reach(origin, f"{name}/{file}", [f"{path}/{file}"], search)

    def _reach_computed(self, origin: str, beside: list[str], search: SearchPath) -> None:
        named = search.own([*search.quoted, *search.angled])
        large = tuple(f"{folder}/" for folder in named if self._is_large(folder, search))
        for folder in (*beside, *named):
            is_named = f"{folder}/".startswith(tuple(f"{one}/" for one in named))
            if f"{folder}/".startswith(large) or (not is_named and self._is_large(folder, search)):
                continue
            if (folder, search) not in self._listed:
                files = [(f"{folder}/{name}", name) for name in code_under(folder)]
                self._listed[folder, search] = len(self._listings)
                self._listings.append([self._queued(path, name) for path, name in files if search.is_users(path)])
            self._edges.append((origin, self._listed[folder, search]))
        if search.quoted and search not in self._compared:
            self._compared.add(search)
            quoted, angled = (self._names_in(folders, search) for folders in (search.quoted, search.angled))
            if quoted & angled:
                self._note_roles("", search)

    def _note_roles(self, beside: str, search: SearchPath) -> None:
        """Note which listings a computed <name> can reach. That matters if the file may be absent, or exists twice."""
        for folders in ([beside], search.quoted, search.angled):
            indices = [self._listed[folder, search] for folder in folders if (folder, search) in self._listed]
            self._edges.append(["listings", *(str(len(self._listings[index])) for index in indices)])

    def _names_in(self, folders: Iterable[str], search: SearchPath) -> set[str]:
        indices = (self._listed[folder, search] for folder in folders if (folder, search) in self._listed)
        return {name for index in indices for name, _ in self._listings[index]}

    def _is_large(self, folder: str, search: SearchPath) -> bool:
        """Return True for a folder so large that all of its code goes into the key. The first call adds its files."""
        if (folder, search) not in self._large:
            tree = large_tree(self._node_folder, folder)
            self._large[folder, search] = tree is not None
            if tree:
                label = self._large_labels.get(folder) or self._add_tree(folder, tree.digests, search)
                # Add the folder's position in the search, because that decides which file a name resolves to.
                named = search.own([*search.quoted, *search.angled])
                self._edges.append([label, f"{named.index(folder)}/{len(search.quoted)}" if folder in named else ""])
                for parent, style, name in tree.outside:
                    if style != directives.ASSEMBLED or any(search.matches(name, search.assembler)):
                        self._include(f"{label}/{parent}", f"{folder}/{parent}", style, name, search)
        return self._large[folder, search]

    def _add_tree(self, folder: str, digests: dict[str, Digest], search: SearchPath) -> str:
        label = self._large_labels[folder] = f"<folder {len(self._large_labels) + 1}>"
        if search.with_toolkit:
            is_users = cache(lambda top: search.is_users(f"{folder}/{top}"))
            digests = {name: digest for name, digest in digests.items() if is_users(name.partition("/")[0])}
        labels, paths = [f"{label}/{name}" for name in digests], [f"{folder}/{name}" for name in digests]
        self.digests.update(zip(labels, digests.values()))
        self.paths.update(zip(labels, paths))
        self._in_large_trees.update(paths)
        self._require_few_files()
        return label

    def _reach_assembled(self, origin: str, beside: str, name: str, search: SearchPath) -> None:
        """Add a file that the assembler reads. It searches its working folder, then -I's, but not the source's."""
        if not name:
            raise Uncacheable(f"{self.paths[origin]} has the assembler read a file whose name comes from a macro")
        path = next(search.matches(name, [*filter(None, [self._build_directory]), *search.assembler]), None)
        if path is None:
            raise Uncacheable(f"{origin} has the assembler read {name}, which is not in a folder that it searches")
        is_local = not name.startswith("/") and path == os.path.join(self._build_directory, name)
        if is_local and ".." in name.split("/"):
            raise Uncacheable(f"{origin} has the assembler read {name}, which lies outside the build directory")
        self.in_build_directory.update({name: path} if is_local else {})
        scanned = self._scan(self.paths[origin])[1] if origin in self.paths else []
        as_header = search.matches(name, [beside, *search.quoted, *search.angled])
        if is_local or next(as_header, None) != path or [directives.QUOTED, name] not in map(list, scanned):
            self._edges.append([origin, "the assembler", *self._queued(path, name)])

    def _queued(self, path: str, spelled: str) -> list[str]:
        self._queue.append(label := self._add_file(path, spelled))
        return [os.path.basename(spelled), label]

    def _add_file(self, path: str, spelled: str | None = None) -> str:
        place = self._place(path)
        if place not in self._labels:
            real = os.path.join(self._folder(os.path.dirname(path))[2], place[2])
            stem = name_of(path) if spelled is None or spelled.startswith("/") else spelled
            label = stem
            while label in self.paths:
                self._copies[stem] = self._copies.get(stem, 1) + 1
                label = f"{stem} ({self._copies[stem]})"
            self._labels[place], self.paths[label] = label, real
            self.digests[label] = self._scan(real)[0]
            self._require_few_files()
        return self._labels[place]

    def _require_few_files(self) -> None:
        if len(self.paths) > MAX_FILES:
            raise Uncacheable(f"it may include more than {MAX_FILES:,} files")

    def _place(self, path: str) -> tuple[int, int, str]:
        folder, base = os.path.split(path)
        device, inode, _ = self._folder(folder)
        return device, inode, base


def _identified(folder: str) -> tuple[int, int, str]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino, os.path.realpath(folder)
