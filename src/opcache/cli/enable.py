"""`opcache enable`."""

from __future__ import annotations

import sys
from argparse import Namespace

from opcache import settings
from opcache.cli.parser import given_settings
from opcache.cli.status import DONE
from opcache.cli.text import show
from opcache.loader import pth


def run(arguments: Namespace) -> int:
    chosen = settings.chosen(given_settings(arguments))
    path = pth.enable(chosen)
    show(f"The loader is on for every Python of {sys.prefix}, through {path}")
    for name, value in chosen.items():
        show(f"  {name}: {', '.join(value) if isinstance(value, tuple) else value}")
    return DONE
