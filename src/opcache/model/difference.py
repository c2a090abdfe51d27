"""How a build's inputs differ from a request's, in the user's words."""

from __future__ import annotations

from opcache.model.request import Inputs, Request
from opcache.model.text import some_of

# A change in the field on the right always brings one in the field on the left, which then adds nothing.
_FOLLOWS = {"torch build": "torch"}
# These change with any other field.
_SUMS = ("triton hash", "C source")
# Digests mean nothing to a reader.
_OPAQUE = {
    "torch build": "built against another build of the same torch version",
    "triton hash": "built from another source, or with other options or alignments",
    "called functions": "built from another version of a function that it calls",
    "helpers": "built from another version of a Python helper that it calls, or under another Python",
    "linked libraries": "built with another version of a library in extern_libs",
    "C source": "built from another source, or for another signature",
    "includes": "its #include lines led to other files",
}


def differences(built: Inputs, request: Request) -> list[str]:
    wanted = request.inputs
    changed = [name for name in {**wanted.fields, **built.fields} if built.fields.get(name) != wanted.fields.get(name)]
    sources = [] if "deepspeed" in changed else _source_differences(built, request)
    found = []
    for name in changed:
        if _FOLLOWS.get(name) in changed or (name == "includes" and sources) or (name in _SUMS and len(changed) > 1):
            continue
        old, new = built.fields.get(name) or "(none)", wanted.fields.get(name) or "(none)"
        found.append(_OPAQUE.get(name) or f"built for {name} {old}; this is {new}")
    return found + sources or [f"built as {built.name}"]


def _source_differences(built: Inputs, request: Request) -> list[str]:
    old, new = built.sources, request.inputs.sources
    groups = {
        "built from another version of": [
            request.paths[label] for label in new if old.get(label, new[label]) != new[label]
        ],
        "built without": [request.paths[label] for label in new if label not in old],
        "built with the now absent": [label for label in old if label not in new],
    }
    return [f"{words} {some_of(files)}" for words, files in groups.items() if files]
