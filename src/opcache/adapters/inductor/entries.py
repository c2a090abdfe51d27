"""Pass a cache entry, which is a pickle, to and from torch, by standing in for its remote cache for one call."""

from __future__ import annotations

import base64
from typing import Any

PICKLE = "entry.pickle"  # its name in a build


class OneEntry:
    """Gives torch one entry that has been verified, or takes one. What it takes also goes to the job's own `remote`."""

    def __init__(self, content: bytes = b"", remote: Any = None) -> None:
        self.content, self._remote = content, remote

    def get(self, key: str) -> dict[str, bytes]:
        return {"data": base64.b64encode(self.content)}

    def put(self, key: str, value: dict[str, Any]) -> None:
        self.content = base64.b64decode(value["data"])
        if self._remote:
            self._remote.put(key, value)
