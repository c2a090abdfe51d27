"""DeepSpeed's op builders, and the training configs that decide which ops a job loads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opcache.adapters.protocol import Adapter, Cache, Kind, Selector


class _DeepSpeed:
    title = "DeepSpeed"
    is_imported_by_doctor = True

    def version(self) -> str | None:
        from opcache.adapters.deepspeed.request import deepspeed_version, installed_folder

        return (folder := installed_folder()) and deepspeed_version(folder)

    def cache_folders(self, is_recording: bool) -> Mapping[str, str]:
        return {}  # it builds in torch's

    def cache_stamp(self) -> str:
        return ""

    def patch(self, module: ModuleType, execute: Callable[[], None], cache: Cache) -> None:
        from opcache.adapters.deepspeed.hooks import patch

        patch(module, execute, cache)

    def kinds(self) -> Sequence[Kind]:
        from opcache.adapters.deepspeed.kind import Op

        return [Op()]

    def selector(self) -> Selector:
        from opcache.adapters.deepspeed import selection

        return selection


ADAPTER: Adapter = _DeepSpeed()
