"""What a failed build leaves behind: the compiler's own error, and a log."""

from __future__ import annotations

import os
import re
import time

from opcache.environment.torch import Torch
from opcache.faults.catalogue import command_for, recognise
from opcache.host.folder import replace_file
from opcache.toolchain.rejection import first_error

_LINES, _WIDTH = 12, 400


def summary(output: str, torch: Torch) -> str:
    """Return the first error with the lines that explain it, and the fix if the toolchain is at fault."""
    # The linker lists the files that it reads, for the audit.
    lines = [line for line in output.strip().splitlines() if not re.fullmatch(r"[^:]*\.(o|a|so[.\d]*)\)?", line)]
    start = first_error(lines)
    shown = [line[:_WIDTH] for line in (lines[-_LINES:] if start is None else lines[start : start + _LINES])]
    fault = recognise(output, amd=bool(torch.hip))
    if fault:
        command = command_for(fault[0], torch.cuda, torch.hip)
        shown.append(f"This looks like {fault[0]}. To mend it without root: {command}")
    return "\n".join(shown)


def keep_log(label: str, text: str, node_folder: str) -> str | None:
    name = re.sub(r"[^\w.+]+", "-", label, flags=re.ASCII)[:100]
    path = f"{node_folder}/logs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.log"
    try:
        replace_file(path, text.encode(errors="replace"))
    except OSError:
        return None
    return path
