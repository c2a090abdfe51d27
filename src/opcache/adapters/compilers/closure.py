"""The include scan for a run. It hashes a library's large folder of headers whole, in place of following each.

FlashInfer searches 9,000 files of 480 MB, which take longer to follow than its kernels to compile. The audit still
refuses a build that has read a file which this leaves out.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from opcache.host.memo import file_digest, tree_fact
from opcache.model.request import Digest
from opcache.native.includes import Closure
from opcache.native.search import SearchPath
from opcache.native.trees import code_under

_LEAST_FILES = 200  # a smaller folder is more likely a project's, in which a file with no ending is a program or a log


class HashingClosure(Closure):
    def _reach_all(self, origin: str, folder: str, name: str, search: SearchPath) -> None:
        """Add a copy of the toolchain's headers, such as Thrust's. As with the toolchain's own, nothing is followed."""
        path = f"{folder}/{name}"
        is_copy = os.path.isdir(path) and search.is_users(path)
        if is_copy and name == "nv":  # a few files with no ending, which the larger copies include
            for file in code_under(path, bare_names=True):
                self._reach(origin, f"{name}/{file}", [f"{path}/{file}"], search)
        elif not (is_copy and self._add_whole(path, folder, search)):
            super()._reach_all(origin, folder, name, search)

    def _is_large(self, folder: str, search: SearchPath) -> bool:
        """Add a folder that a computed #include may reach. Literal includes are still followed through it."""
        if (folder, search) not in self._large:
            unfollowed = set(self._in_large_trees)
            is_named = folder in (*search.quoted, *search.angled)
            self._large[folder, search] = is_named and self._add_whole(folder, folder, search)
            self._in_large_trees = unfollowed
        return self._large[folder, search]

    def _add_whole(self, root: str, searched: str, search: SearchPath) -> bool:
        """Add each file under `root`, which is the `searched` folder or one in it. Return False if they are few."""

        def digests_of(path_of: Callable[[str], str]) -> dict[str, Digest]:
            names = list(code_under(root, path_of, bare_names=True))
            is_large = sum("." in os.path.basename(name) for name in names) >= _LEAST_FILES
            return {name: file_digest(path_of(name)) for name in names} if is_large else {}

        if root not in self._large_labels:
            if not (digests := tree_fact(self._node_folder, "hashed tree 1", root, digests_of)):
                return False
            self._add_tree(root, digests, search)
        place = f"{search.own([*search.quoted, *search.angled]).index(searched)}/{len(search.quoted)}"
        self._edges.append([self._large_labels[root], root[len(searched) :], place])
        return True
