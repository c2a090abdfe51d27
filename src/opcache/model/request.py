"""What a job would compile, and the key that it is stored under."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NewType

from opcache.model.links import Link

Key = NewType("Key", str)  # of a request's inputs
Digest = NewType("Digest", str)  # of some bytes


def digest_of(data: bytes) -> Digest:
    return Digest(hashlib.sha256(data).hexdigest())


class Inputs(NamedTuple):
    """All that decides what a build contains, other than its target. It holds no path, host, time or compiler."""

    kind: str
    name: str
    fields: Mapping[str, str]
    sources: Mapping[str, Digest]  # by a label that survives a move

    def key(self) -> Key:
        canonical = json.dumps([self.kind, self.name, self.fields, self.sources], sort_keys=True, separators=(",", ":"))
        return Key(digest_of(canonical.encode()))


class Request(NamedTuple):
    """Inputs, with what only this machine knows of them."""

    inputs: Inputs
    key: Key
    spec: Mapping[str, Any]  # from which its kind can make this request again, and build it
    paths: Mapping[str, str]  # where each source is here, by its label
    uses_gpu: bool  # False if it certainly has no device code
    gpu_list: Sequence[str] = ()  # the only GPUs that the job has it compiled for, as in `8.0` or `9.0+PTX`
    links: Mapping[str, Link] = {}  # what its `-l` flags resolve to here

    @property
    def kind(self) -> str:
        return self.inputs.kind

    @property
    def name(self) -> str:
        return self.inputs.name

    @property
    def shown(self) -> str:
        """Return its name for people. That may be a temporary file's, and so is not in the key."""
        return str(self.spec.get("shown", self.name))

    @property
    def variant(self) -> tuple[object, ...]:
        """Return what two requests must share for one build to answer both."""
        return (self.key, *self.links.items())

    @property
    def variables(self) -> dict[str, str]:
        """Return the environment variables that another process must have set, to get this key."""
        return {**self.spec.get("variables", {}), **self.spec.get("shaped_by", {})}

    @property
    def origin(self) -> str:
        """Return the folder that `$ORIGIN` stands for in its runpath, or "" if its flags do not name that."""
        return str(self.spec.get("origin", ""))

    def expanded(self, runpath: Iterable[str]) -> tuple[str, ...]:
        """Return the absolute folders that a build's runpath means for this request."""
        token = self.origin or "$ORIGIN"
        folders = (folder.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", token) for folder in runpath)
        return tuple(folder for folder in folders if folder.startswith("/"))
