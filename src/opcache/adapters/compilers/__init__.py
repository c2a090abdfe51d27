"""Any other library: the runs of ninja and of compilers that `loader/watch` sees, and those tools' answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opcache.adapters.protocol import Adapter, Cache, Kind

# These libraries start no tool for what their own caches hold, which would hide it from a recording.
_OWN_CACHES = {"SGLANG_JIT_CACHE_DIR": "sglang", "TILELANG_CACHE_DIR": "tilelang", "DG_JIT_CACHE_DIR": "deep_gemm"}


class _Compilers:
    title = ""
    is_imported_by_doctor = False

    def version(self) -> None:
        return None

    def cache_folders(self, is_recording: bool) -> Mapping[str, str]:
        return _OWN_CACHES if is_recording else {}

    def cache_stamp(self) -> str:
        return ""

    def patch(self, module: ModuleType, execute: Callable[[], None], cache: Cache) -> None:
        execute()

    def kinds(self) -> Sequence[Kind]:
        from opcache.adapters.compilers.kinds import Run, ToolAnswers

        return [Run(), ToolAnswers()]

    def selector(self) -> None:
        return None


ADAPTER: Adapter = _Compilers()
