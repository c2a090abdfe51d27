"""Sort a partition's nodes into kinds, each of which is likely to have one CPU level and the same GPUs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

# Memory within this ratio counts as equal. Firmware and kernel vary it a little; the next module is a third larger.
_SAME_MEMORY = 1.15
# Features to ignore: those of a node's place, network, disks, memory, software or owner. Features are free text, so any
# other may name its CPU or GPU, and counts: a needless kind costs a short Slurm job, and a missed one costs a build.
_NOT_A_PROCESSOR = re.compile(
    r"(rack|cabinet|chassis|switch|leaf|spine|island|enclosure|building|owner|infiniband|scratch).*"
    r"|(row|room|aisle|cab|pod|cell|zone|az|dc|site|block|group|slot|unit|su|sw|tor|pdu"
    r"|ib|eth|net|fabric|opa|roce|[efhnqx]dr|ssd|hdd|nvme|disk|localdisk|tmp|mem|ram|(big|high|hi|large|low)mem"
    r"|os|el|rhel|centos|rocky|alma|ubuntu|sles|kernel|driver|bios|fw)([-_:=.].*|\d+([-_.a-z]\d*)?)?"
    r"|r\d\d?([a-z]\d\d?)*"  # a rack, and perhaps a place in it; `r650` is a model of server
)


class Node(NamedTuple):
    name: str
    cpus: int
    megabytes: int
    gpus: tuple[str, ...]  # as in `gpu:a100`
    features: str
    in_service: bool


def kinds_of(nodes: Iterable[Node]) -> list[list[Node]]:
    """Group the nodes that have the same CPU count, GPUs and processor features, and about the same memory."""
    groups: dict[object, list[list[Node]]] = {}
    for node in sorted(nodes, key=lambda node: node.megabytes):
        sizes = groups.setdefault((node.cpus, frozenset(node.gpus), _processor_features(node)), [])
        if not sizes or node.megabytes > sizes[-1][0].megabytes * _SAME_MEMORY:
            sizes.append([])
        sizes[-1].append(node)
    return sorted(sorted(kind) for sizes in groups.values() for kind in sizes)


def _processor_features(node: Node) -> frozenset[str]:
    features = set(node.features.lower().split(",")) - {"(null)", "", node.name.lower()}
    return frozenset(feature for feature in features if not _NOT_A_PROCESSOR.fullmatch(feature))
