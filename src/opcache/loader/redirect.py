"""Point the libraries' own caches at the node folder. The folders that the user had named are left as they are."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES

from opcache.adapters import every_adapter
from opcache.environment.torch import torch_if_any
from opcache.host.folder import folder_with_room, make_private, mark_in_use
from opcache.model.request import digest_of


def redirect(node_folder: str | None, sources: Sequence[str], recording_folder: str | None) -> str | None:
    """Set each library's variables, and return the folder that holds the caches.

    `sources` are the stores and the trusted keys. With a `recording_folder`, the caches go there instead.
    """
    if node_folder is None:
        return None
    # A library loads whatever it finds in these folders, so nothing that could not run here may share them.
    scope, caches = [EXTENSION_SUFFIXES[0], torch_if_any(node_folder).build, *sources], dict[str, str]()
    for adapter in every_adapter():
        scope += filter(None, [adapter.cache_stamp()])
        caches.update(adapter.cache_folders(is_recording=bool(recording_folder)))
    with suppress(ValueError, OSError):
        scope.append(str(os.confstr("CS_GNU_LIBC_VERSION")))
    parent = recording_folder or folder_with_room(node_folder)
    root = f"{parent}/upstream/{digest_of(os.fsencode(' '.join(scope)))[:16]}"
    if recording_folder:
        mark_in_use(recording_folder)
    mark_in_use(root)
    for variable, name in caches.items():
        with suppress(OSError):
            make_private(f"{root}/{name}")
            os.environ[variable] = f"{root}/{name}"
    return root
