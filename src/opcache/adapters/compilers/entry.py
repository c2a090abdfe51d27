"""A run as a recipe holds it. What the job generated goes into the recipe, since it may be gone after the job."""

from __future__ import annotations

import base64
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from opcache.adapters import tables
from opcache.environment.torch import torch_if_any
from opcache.host.folder import replace_file
from opcache.host.memo import read_bytes
from opcache.host.programs import operands
from opcache.model.build import can_be_unpacked
from opcache.model.errors import Uncacheable
from opcache.model.request import Request, digest_of
from opcache.native import runs
from opcache.native.folders import in_toolkit
from opcache.toolchain import homes

# Marks for the folder that a recipe's own files are written to, and for a CUDA home.
GENERATED, CUDA = "<generated>", "<cuda>"


def entry_of(request: Request, node_folder: str | None) -> dict[str, Any]:
    spec, paths = request.spec, list(request.paths.values())
    commands = {output: _real(words) for output, words in spec["steps"].items()}
    named = [*runs.folders_in(commands), *(one for name in runs.SEARCHED for one in spec["environment"].get(name, ()))]
    named += [spec["folder"]] if spec["in_build_directory"] else []
    is_passing = _passing_test(spec, node_folder)
    began = spec.get("recording_began", float("inf"))
    paths = [path for path in paths if not in_toolkit(os.path.dirname(path))]  # such as nccl.h, in an offered home
    generated = {path for path in paths if is_passing(path) or os.stat(path).st_mtime >= began}

    # A file moves with the innermost of these folders, so that the includes between neighbours still lead the same way.
    bases = sorted({*named, *map(os.path.dirname, generated)}, key=len, reverse=True)
    base_of = {path: next((one for one in bases if path.startswith(f"{one}/")), None) for path in paths}
    headers = generated.difference(*commands.values())  # an outer folder may lead to these
    moving = {one for one in bases if any(path.startswith(f"{one}/") for path in headers)}
    moving.update(map(os.path.dirname, generated))
    moved = [path for path in paths if base_of[path] in moving]
    root_of = {path: min((one for one in moving if path.startswith(f"{one}/")), key=len) for path in moved}
    roots = list(dict.fromkeys(root_of.values()))

    def renamed(path: str) -> str:
        root = next(root for root in roots if f"{path}/".startswith(f"{root}/"))
        return f"{GENERATED}/{roots.index(root)}{path[len(root) :]}"

    places = {
        folder: f"{GENERATED}/empty" for folder in named if is_passing(f"{folder}/") and folder not in base_of.values()
    }
    places.update({folder: f"{CUDA}/{rest}" for folder in named if (rest := in_toolkit(folder))})
    places.update({path: renamed(path) for path in (*moved, *moving)})
    if not spec.get("has_lasting_names"):
        inputs = (words[place] for words in commands.values() for place in operands(words) if words[place] in root_of)
        for number, path in enumerate(dict.fromkeys(inputs)):
            places[path] = f"{os.path.dirname(places[path])}/input-{number}{os.path.splitext(path)[1]}"
    pattern = re.compile(rf"""(?:{"|".join(map(re.escape, places)) or "(?!)"})(?=$|[,">])""")

    def move(text: str) -> str:
        return text if text.startswith("-D") else pattern.sub(lambda found: places[found[0]], text)

    entry = {name: spec[name] for name in ("name", "results", "environment")}
    entry = tables.rewritten(
        {**entry, "steps": commands, "folder": spec["folder"] * bool(spec["in_build_directory"])}, move
    )
    texts, others = dict[str, str](), dict[str, str]()
    for path in moved:
        name, data = places[path].removeprefix(f"{GENERATED}/"), read_bytes(path)
        if (text := data.decode(errors="replace")).encode() == data and "\0" not in text and GENERATED not in text:
            texts[name] = re.sub(r"(?m)^[ \t]*#[ \t]*(include|line)\b.*", lambda line: move(line[0]), text)
        else:
            others[name] = base64.b64encode(data).decode()
    return {**entry, "generated": texts, "generated_base64": others}


def spec_of(entry: Mapping[str, Any], here: str, node_folder: str | None) -> dict[str, Any]:
    """Return the spec of a recipe's entry, having written its files. `here` is the recipe's folder."""
    texts, others = entry["generated"], entry["generated_base64"]
    if node_folder is None or not can_be_unpacked([*texts, *others]):
        raise Uncacheable("there is no folder to write its files in, or their names lead out of it")
    written = f"{node_folder}/generated/{digest_of(json.dumps([texts, others]).encode())[:32]}"
    files = {name: text.encode().replace(GENERATED.encode(), os.fsencode(written)) for name, text in texts.items()}
    for name, data in {**files, **{name: base64.b64decode(text) for name, text in others.items()}}.items():
        if not os.path.exists(f"{written}/{name}") or read_bytes(f"{written}/{name}") != data:
            replace_file(f"{written}/{name}", data)

    def placed(text: str) -> str:
        if CUDA in text:  # as a node with no toolkit is offered it
            text = text.replace(CUDA, homes.cuda_home(None, torch_if_any(node_folder).cuda_major, None, node_folder))
        return text.replace(GENERATED, written)

    spec = {name: entry[name] for name in ("name", "steps", "results", "environment", "folder")}
    spec = tables.rewritten(spec, lambda text: text if text.startswith("-D") else placed(text))
    return {**spec, "folder": spec["folder"] and os.path.join(here, spec["folder"])}


def _real(words: list[str]) -> list[str]:
    """Return a step's words with its folders' links resolved, as they are in the paths that the scan has found."""
    words = runs.with_folders(words, lambda folder: folder if in_toolkit(folder) else os.path.realpath(folder))
    for place in (place for place in operands(words) if words[place].startswith("/") and ".so" not in words[place]):
        words[place] = os.path.join(os.path.realpath(os.path.dirname(words[place])), os.path.basename(words[place]))
    return words


def _passing_test(spec: Mapping[str, Any], node_folder: str | None) -> Callable[[str], bool]:
    """Return a function that tells a path in a cache or a temporary folder from one in a project or a package."""
    caches = (node_folder, os.environ.get("XDG_CACHE_HOME"), os.path.expanduser("~/.cache"))
    passing = [one for one in (*caches, tempfile.gettempdir(), "/tmp", "/dev/shm") if one]
    lasting = [one for one in (spec.get("job_folder"), *sys.path) if one and os.path.isabs(one)]
    known = {f"{os.path.realpath(one)}/": one in passing for one in (*lasting, *passing)}
    return lambda path: next(
        (known[one] for one in sorted(known, key=len, reverse=True) if path.startswith(one)), False
    )
