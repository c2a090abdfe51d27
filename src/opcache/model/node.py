"""The facts about a node that a verdict needs. Only type checkers import this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol


class Node(Protocol):
    """A node's hardware and libraries. Each method is called only when a build depends on its answer."""

    def cpu_levels(self) -> Sequence[str]:
        """Return the CPU levels that the node can run, lowest first."""

    def has_cpu_feature(self, name: str) -> bool | None:
        """Return whether its CPU has a feature beyond the level; None for a named target that does not say."""

    def gpus(self) -> Sequence[str] | None:
        """Return the kinds of GPU that a job could use; None if there are some but they cannot be identified."""

    def missing_versions(self, library: str, versions: Sequence[str], runpath: Sequence[str]) -> Sequence[str] | None:
        """Return which of these symbol versions its copy of the library lacks; None if it has no copy."""
