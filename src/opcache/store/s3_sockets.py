"""Keep boto3 away from descriptors that the job has closed and reused.

boto3 keeps idle connections open, and would later close or write to their numbers, even if those are the job's files.
"""

from __future__ import annotations

import os
from typing import Any


def guard_connections(client: Any) -> None:
    session = getattr(getattr(client, "_endpoint", None), "http_session", None)
    pools = getattr(session, "_pool_classes_by_scheme", {})
    for scheme, pool in pools.items():
        connection = type(pool.ConnectionCls.__name__, (_GuardedConnection, pool.ConnectionCls), {})
        pools[scheme] = type(pool.__name__, (pool,), {"ConnectionCls": connection})


class _GuardedConnection:
    """A connection that forgets its socket once the job has closed it. urllib3 then opens another."""

    _socket: Any = None

    @property
    def sock(self) -> Any:
        self._forget_if_closed()
        return self._socket

    @sock.setter
    def sock(self, socket: Any) -> None:
        self._socket, self._identity = socket, socket and _identity(socket.fileno())

    def _forget_if_closed(self) -> None:
        socket = self._socket
        if socket and socket.fileno() >= 0 and _identity(socket.fileno()) != self._identity:
            socket.detach()
            self._socket = None

    __del__ = _forget_if_closed


def _identity(number: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(number)
    except OSError:
        return None
    return status.st_dev, status.st_ino
