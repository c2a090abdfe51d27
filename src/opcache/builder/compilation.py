"""One build in the making: its commands, and what came of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from opcache.builder.report import Result
from opcache.model.request import Request
from opcache.model.target import Target, level_of
from opcache.toolchain.parts import Toolchain


@dataclass(eq=False)
class Compilation:
    request: Request
    target: Target  # with None for what the code does not depend on
    exact_gpu: bool
    toolchain: Toolchain
    folder: str
    environment: dict[str, str]
    compiles: list[tuple[str, str]]  # each command, and the object file that it makes
    link: str
    output: str
    stamps: dict[str, int]  # each source's mtime before any compiler ran
    results: list[Result]  # all that this one build answers
    outputs: list[tuple[str, str]] = field(default_factory=list)  # each command that has run, and what it printed
    failed_output: str | None = None
    seconds: float = 0
    cpu_features: dict[str, bool] = field(default_factory=dict)
    ptx: list[str] | None = None
    # Called when it has linked, or failed with an error. Returns True if it has rewritten the commands.
    revise: Callable[[Compilation, str | None], bool] | None = None

    @property
    def label(self) -> str:
        """Its features are left out, since they may change while it is built."""
        return label_of(self.request, self.target._replace(cpu=self.target.cpu and level_of(self.target.cpu)))

    def transcript(self) -> str:
        return "".join(f"$ {command}\n{output}\n" for command, output in self.outputs)


def label_of(request: Request, target: Target) -> str:
    return request.name + (f" for {target.label()}" if any(target) else "")
