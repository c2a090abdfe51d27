"""Read the list of files that a compiler writes for `-MD`."""

from __future__ import annotations

import os
import re


def names_in(depfile: bytes) -> list[str]:
    text = os.fsdecode(depfile).replace("\\\n", " ")
    names = re.findall(r"(?:\\[ #]|\S)+", text.partition("\n")[0].partition(": ")[2])
    return [re.sub(r"\\([ #:])", r"\1", name).replace("$$", "$") for name in names]
