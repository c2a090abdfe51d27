"""Messages on stderr that cannot change how the process ends.

Text that a write fails to deliver stays in `sys.stderr`'s buffer, and Python then exits with 120. So messages go
straight to the descriptor, and are dropped if it does not take them.
"""

from __future__ import annotations

import io
import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from opcache.model.text import printable

_SECONDS = 5  # for a pipe that nobody reads


def say(text: str) -> None:
    """Write a job's message, with opcache's name before it."""
    write(printable(text if text.startswith("opcache: ") else f"opcache: {text}") + "\n", _SECONDS)


def write(text: str, seconds: float | None = None) -> None:
    """Write to stderr if it can be written. `seconds` limits each wait for its reader."""
    stream = sys.stderr
    with suppress(OSError, ValueError), without_sigpipe():
        binary = stream.buffer if isinstance(stream, io.TextIOWrapper) else None
        if isinstance(stream, io.StringIO) or isinstance(binary, io.BytesIO):
            stream.write(text)
            stream.flush()
        elif stream is not None:
            # Any other object of the job's, such as a tee, may keep the text in a buffer that is out of reach.
            file = stream if isinstance(getattr(binary, "raw", binary), io.FileIO) else sys.__stderr__
            if file is not None and not is_reused(file.fileno()):
                _send(file.fileno(), text.encode(file.encoding, "backslashreplace"), seconds)


@contextmanager
def without_sigpipe() -> Iterator[None]:
    """Turn a broken pipe into an error, even in a job that has asked to be killed by one."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
    try:
        yield
    except BrokenPipeError:
        signal.sigtimedwait({signal.SIGPIPE}, 0)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def is_reused(descriptor: int) -> bool:
    """Return True if a standard stream was closed, and a file has its number now. A redirection is inheritable."""
    return descriptor <= 2 and not os.get_inheritable(descriptor)


def _send(descriptor: int, data: bytes, seconds: float | None) -> None:
    room = select.poll()
    room.register(descriptor, select.POLLOUT)
    while data and room.poll(seconds and seconds * 1000):
        data = data[os.write(descriptor, data[: select.PIPE_BUF]) :]
