"""`opcache keygen`."""

from __future__ import annotations

import os
from argparse import Namespace

from opcache.cli.status import DONE
from opcache.cli.text import say, show, show_json
from opcache.host.deadline import on_path
from opcache.store.signing import generate


def run(arguments: Namespace) -> int:
    path = os.path.abspath(os.path.expanduser(arguments.file))
    public = on_path(path, lambda: generate(path))
    if arguments.json:
        show_json({"public_key": public, "private_key_file": path, "public_key_file": f"{path}.pub"})
    else:
        say(f"wrote {path}, for `warm --sign-key`. Keep it secret, and out of the store")
        say(f"wrote {path}.pub, for `--trusted-key`")
        show(public)
    return DONE
