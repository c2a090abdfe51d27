"""`opcache disable`."""

from __future__ import annotations

from argparse import Namespace

from opcache.cli.status import DONE
from opcache.cli.text import show
from opcache.loader import pth


def run(arguments: Namespace) -> int:
    path = pth.disable()
    show(f"The loader is off; removed {path}" if path else "The loader was not enabled in this environment")
    return DONE
