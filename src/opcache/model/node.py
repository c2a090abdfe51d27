"""What a verdict asks of a node. Only type checkers import this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol


class Node(Protocol):
    """What a node offers. Each is asked for only when a build depends on it."""

    def cpu_levels(self) -> Sequence[str]:
        """The levels that it can run, lowest first."""

    def has_cpu_feature(self, name: str) -> bool | None:
        """Whether its CPU has a feature beyond the level; None if the node is a named one, and that was left open."""

    def gpus(self) -> Sequence[str] | None:
        """The kinds of GPU that a job could use; None if there are some but they cannot be identified."""

    def missing_versions(self, library: str, versions: Sequence[str], runpath: Sequence[str]) -> Sequence[str] | None:
        """Which of these symbol versions its copy of the library lacks; None if it has no copy."""
