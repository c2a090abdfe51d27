"""What a recording's tools said when they were asked, and under which names a store keeps that."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opcache.environment.packages import python_fields
from opcache.environment.torch import torch_if_any
from opcache.host.programs import role_of
from opcache.model.request import digest_of

KIND, TABLE, FILE = "tool-answers", "tools", "answers.json"


class Answer(NamedTuple):
    status: int
    out: str
    err: str


class Answers(NamedTuple):
    tools: Sequence[str] = ()  # the names of those that the job ran, or looked for and found
    given: Mapping[str, Answer] = {}  # by the question: a tool's name and its arguments, as a shell would take them

    def to(self, question: str) -> Answer | None:
        """Return the answer of that very tool, or else of one that differs only in its name, as `c++` from `g++`."""
        alike = (answer for asked, answer in self.given.items() if _meaning(asked) == _meaning(question))
        return self.given.get(question) or next(alike, None)

    def agrees_with(self, other: Answers) -> bool:
        return all(other.given.get(question, answer) == answer for question, answer in self.given.items())

    def to_json(self) -> dict[str, Any]:
        return {"tools": sorted(self.tools), "given": {name: list(one) for name, one in sorted(self.given.items())}}

    @classmethod
    def from_json(cls, raw: Any) -> Answers:
        """Raise ValueError unless it is what `to_json` returns. A tool's name becomes a file's, so it must be one."""
        try:
            answers = cls(list(raw["tools"]), {name: Answer(*one) for name, one in raw["given"].items()})
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{type(error).__name__}: {error}") from None
        if not all(
            isinstance(tool, str) and "/" not in tool and "\0" not in tool and role_of(tool) for tool in raw["tools"]
        ):
            raise ValueError("tools must be names such as nvcc, ninja or g++")
        if not all(list(map(type, one)) == [int, str, str] and 0 <= one.status < 256 for one in answers.given.values()):
            raise ValueError("an answer must be an exit status, what went to stdout and what went to stderr")
        return answers


def merged(some: Iterable[Answers]) -> Answers:
    """Join the answers of several recordings. One that disagrees with an earlier one adds only its tools."""
    joined = Answers()
    for one in some:
        given = {**one.given, **joined.given} if one.agrees_with(joined) else joined.given
        joined = Answers(sorted({*joined.tools, *one.tools}), given)
    return joined


def question_of(tool: str, arguments: Sequence[str]) -> str:
    return shlex.join([os.path.basename(tool), *arguments])


def jobs_of(command: Sequence[str]) -> dict[str, str]:
    """Return two path-free labels of a job: a digest of its `command`, and the name of its `script`."""
    words = [os.path.basename(word.rstrip("/")) for word in command[1:]]
    named = (word for before, word in zip(["", *words], words) if before == "-m" or word.endswith((".py", ".sh")))
    script = next((word for word in named if not word.startswith("torch.distributed")), None)
    digest = digest_of(os.fsencode("\0".join(words)))[:16]
    return {
        "command": digest,
        "script": (script or os.path.basename([*command, ""][0])).encode(errors="replace").decode(),
    }


def names_for(jobs: Mapping[str, str], node_folder: str | None) -> dict[str, str]:
    """Return the store's names for this environment's answers, the most exact first, each with whom it is for.

    Builders with different compilers may share a store, and a job must get the answers that it was recorded with.
    """
    torch = torch_if_any(node_folder)
    start = "tools-" + digest_of(repr([python_fields(), torch.version, torch.build]).encode())[:8]
    whom = {"command": "this command", "script": jobs.get("script", "")}
    names = {f"{start}-{digest_of(f'{kind} {jobs[kind]}'.encode())[:8]}": whom[kind] for kind in whom if jobs.get(kind)}
    return {**names, start: "any job"}


def _meaning(question: str) -> tuple[object, ...]:
    tool, _, arguments = question.partition(" ")
    return role_of(tool), "clang" in tool, arguments
