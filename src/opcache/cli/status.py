"""How a command ends: its exit status, or a signal."""

from __future__ import annotations

import signal
from typing import NoReturn

DONE, FAILED, BAD_USAGE, MISSED = 0, 1, 2, 3


def clean_up_on_signals() -> None:
    """Handle a time limit, or a lost terminal, like Ctrl-C."""

    def interrupt(number: int, _: object) -> NoReturn:
        raise KeyboardInterrupt(number)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, interrupt)
