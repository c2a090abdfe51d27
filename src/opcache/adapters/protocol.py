"""What an adapter offers, and what the loader offers it. A hit does not import this module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from opcache.model.request import Request
from opcache.model.target import Target

Entry = Callable[[], dict[str, Any]]  # how to make a kernel again; asked for only by a recording


class Products(Protocol):
    """The loader's part in what a job makes with no host compiler."""

    def turn(self, request: Request) -> AbstractContextManager[None]:
        """Wait until no other process of the node is fetching or making it."""

    def reuse(self, request: Request) -> bool:
        """Whether the copy in upstream's own folder will do. If so, that is reported as a hit."""

    def fetch(self, request: Request, entry: Entry | None) -> Mapping[str, bytes] | None:
        """Its files, if a store has them."""

    def decline(self, kind: str, name: str, reason: str) -> None:
        """Report something that cannot be cached. Returns if the job may compile it, else raises CacheMiss."""

    def keep(
        self, request: Request, files: Mapping[str, bytes], main: str, seconds: float, entry: Entry | None
    ) -> None:
        """Report what the job has made, and publish it. Raises CacheMiss for a kernel if compiling is off.

        That comes so late because an autotuner expects the error of a config that does not compile, which no store has.
        """


class Resolver(Protocol):
    """The loader, as a hook sees it."""

    node_folder: str | None
    recording: str | None  # set under `opcache warm -- COMMAND`

    @property
    def may_compile(self) -> bool: ...

    @property
    def products(self) -> Products: ...

    def resolve(self, request: Request, remark: str | None = None) -> str:
        """The path of a fitting binary, already opened if it is a library. Raises CacheMiss or BuildError.

        `remark` is added to the explanation of a miss.
        """

    def find(self, request: Request) -> str | None:
        """The same if it is a hit. Otherwise nothing is built or reported."""

    def holds(self, request: Request) -> bool:
        """Whether `resolve` would find a build without compiling."""

    def decline(self, kind: str, name: str, reason: str) -> None:
        """Report a build that cannot be cached. Returns if upstream may compile it, else raises CacheMiss."""

    def scratch(self) -> str:
        """A folder of this process's own."""

    def warn(self, message: str) -> None: ...


class HooksHalf(Protocol):
    def patch(self, module: ModuleType, execute: Callable[[], None], resolver: Resolver) -> None:
        """Call `execute`, which runs the module's own code if that has not run yet, and hook the module."""


class RequestHalf(Protocol):
    def request_for(self, spec: Mapping[str, Any], node_folder: str | None) -> Request:
        """Needs no toolchain, imports no library and starts no process."""

    def owns(self, request: Request, path: str) -> bool:
        """Whether a file outside the toolchain must be in the key, if a compiler reads it."""


class Compile(NamedTuple):
    command: str  # for a shell, in the build folder
    output: str
    device: bool


class Commands(NamedTuple):
    """What upstream would run."""

    compiles: list[Compile]
    link: str  # with no compiles, it does the whole build
    output: str
    variables: dict[str, str]  # that the compilers read, and that are in the key
    per_gpu: bool  # whether the result depends on the GPU
    exact_gpu: bool  # whether it fits no later minor version
    ptx: list[str] | None = None  # the GPUs for which it holds PTX, if a job's list of GPUs bears on it
    tested: Sequence[str] = ()  # the CPU features by which upstream chose its flags

    def texts(self) -> list[str]:
        """Return all that may hold a flag."""
        return [*(step.command for step in self.compiles), self.link, *self.variables.values()]

    @classmethod
    def from_json(cls, raw: list[Any]) -> Commands:
        return cls([Compile(*entry) for entry in raw[0]], *raw[1:])


class Unbuildable(Exception):
    """Upstream itself says that this cannot be built here; the message says what it needs."""


class BuildHalf(Protocol):
    """Runs only in a worker, and may change that process as it likes."""

    def prepare(self, spec: Mapping[str, Any]) -> None:
        """Import what `commands` needs. Called once, before a child is forked for each build."""

    def commands(self, request: Request, target: Target, folder: str) -> Commands:
        """Run upstream's build code in `folder`, up to the point at which it would start compilers."""
