"""Let `cpp_extension.CUDA_HOME` become the stand-in's, when a package reads it and the watch has a stand-in to offer.

torch sets it once, at import. To look then would have every job on a node without CUDA ask a store.
"""

from __future__ import annotations

import os
from functools import wraps
from types import ModuleType
from typing import Any

from opcache.host.programs import is_stand_in


def follow(module: ModuleType) -> None:
    names = vars(module)
    join = names.get("_join_cuda_home")
    if not (join and "CUDA_HOME" in names and names["torch"].version.cuda) or type(module) is not ModuleType:
        return

    def read(_: object = None) -> Any:
        offered = os.environ.get("CUDA_HOME")  # the watch takes this for the caller's look
        if offered and is_stand_in(offered) and not os.path.isfile(f"{names.get('CUDA_HOME')}/bin/nvcc"):
            names["CUDA_HOME"] = offered
        return names.get("CUDA_HOME")

    @wraps(join)
    def join_cuda_home(*paths: str) -> Any:
        read()
        return join(*paths)

    names["_join_cuda_home"] = join_cuda_home
    home = property(read, lambda _, value: names.update(CUDA_HOME=value), lambda _: names.update(CUDA_HOME=None))
    module.__class__ = type("module", (ModuleType,), {"CUDA_HOME": home})
