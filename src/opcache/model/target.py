"""The hardware that a build is made for.

A CPU level is `x86-64-v3`, or archspec's generic name elsewhere (`armv8.2a`). Features may follow it: `x86-64-v3+aes`.
A GPU is a compute capability (`9.0`, `9.0a`) or an AMD architecture (`gfx90a`). A node with several kinds of GPU joins
them: `8.0+9.0`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

PTX = "+PTX"
MORE_FEATURES = "etc"  # ends a list of features that is too long for a file's name
_LONGEST_CPU = 120
# Jetson's and DRIVE's GPUs. They run no code of an earlier minor version, and no later one runs theirs.
_INTEGRATED = ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1))
_UNIFIED = ((7, 2), (8, 7))  # from CUDA 13.2 on, these do run an earlier minor version's


class Target(NamedTuple):
    """A CPU and a GPU. In a build, None stands for "any": the code does not depend on that part of the hardware."""

    cpu: str | None = None
    gpu: str | None = None

    def label(self) -> str:
        parts = [self.cpu] if self.cpu else []
        if self.gpu:
            parts.append(gpu_label(self.gpu))
        return "_".join(parts) or "any"

    @classmethod
    def of_label(cls, label: str) -> Target:
        """Parse the result of `label`. A label that names no GPU is taken for a CPU level."""
        cpu, _, last = label.replace("sm_", "sm").rpartition("_")
        gpus = [name if is_amd(name) else _dotted(name.removeprefix("sm")) for name in last.split("+")]
        if all(map(is_gpu, gpus)) and last.startswith(("sm", "gfx")):
            return cls(cpu or None, "+".join(gpus))
        return cls(None if label == "any" else label)

    def serves(self, wanted: Target) -> bool:
        """Return True if this target has exactly the level and GPU of `wanted`. Features are left to the verdict."""
        same_level = self.cpu is None or level_of(self.cpu) == level_of(wanted.cpu or "")
        return same_level and self.gpu in (None, wanted.gpu)

    def within(self, gpu_list: Sequence[str]) -> Target:
        """Return the target whose code runs on this one, when only the listed GPUs are compiled for."""
        if not gpu_list:
            return self
        return self._replace(gpu=join_gpus(code_for(gpu, gpu_list) for gpu in split_gpus(self.gpu)))


def level_of(cpu: str) -> str:
    return cpu.partition("+")[0]


def cpu_label(level: str, features: Iterable[str]) -> str:
    """Return the CPU label of a build that uses these features, such as `x86-64-v3+aes`.

    An opcache that knows no features reads the label as a level that no node has, and so never loads the build.
    """
    label = "+".join([level, *sorted(features)])
    return label if len(label) <= _LONGEST_CPU else f"{label[:_LONGEST_CPU].rpartition('+')[0]}+{MORE_FEATURES}"


def _dotted(number: str) -> str:
    minor = 2 if number.endswith("a") else 1
    return f"{number[:-minor]}.{number[-minor:]}"


def join_gpus(gpus: Iterable[str]) -> str | None:
    return "+".join(sorted(set(gpus))) or None


def split_gpus(gpu: str | None) -> list[str]:
    return gpu.split("+") if gpu else []


def is_amd(gpu: str) -> bool:
    return gpu.startswith("gfx")


def wavefront_size(amd_gpu: str) -> int:
    """Return an AMD GPU's wavefront size: 64 before gfx10, and 32 from then on."""
    return 64 if len(amd_gpu) == len("gfx90a") else 32


def capability(gpu: str) -> tuple[int, int]:
    major, minor = gpu.rstrip("a").split(".")
    return int(major), int(minor)


def gpu_label(gpu: str) -> str:
    return "+".join(one if is_amd(one) else "sm_" + one.replace(".", "") for one in split_gpus(gpu))


def is_gpu(text: str) -> bool:
    if not text.isascii():
        return False
    if is_amd(text):
        return text[3:5].isdigit() and text.isalnum() and len(text) in (6, 7)
    major, _, minor = text.removesuffix("a").partition(".")
    return major.isdigit() and len(major) <= 2 and major[0] != "0" and minor.isdigit() and len(minor) == 1


def gpu_distance(built: str, present: str, exact: bool, unified: bool = False) -> int | None:
    """Return how many minor versions newer the present GPU is than the build's, or None if it cannot run the build.

    `unified` says that CUDA is 13.2 or later.
    """
    if is_amd(built) or is_amd(present):
        return 0 if built == present else None
    if present.endswith("a") and built != present:
        return None
    (major, minor), (has_major, has_minor) = capability(built), capability(present)
    if major != has_major or minor > has_minor:
        return None
    apart = (major, has_minor) in _INTEGRATED and not (unified and (major, has_minor) in _UNIFIED)
    if minor < has_minor and (exact or built.endswith("a") or apart or (major, minor) in _INTEGRATED):
        return None
    return has_minor - minor


def code_for(gpu: str, gpu_list: Sequence[str]) -> str:
    """Return the listed GPU whose code runs on this one, or this one if there is none.

    The driver takes the closest machine code, or else compiles the closest PTX.
    """
    if not gpu_list or is_amd(gpu):
        return gpu
    listed = [one.removesuffix(PTX) for one in gpu_list]
    machine_code = [one for one in listed if gpu_distance(one, gpu, exact=False) is not None]
    with_ptx = [one for one in listed if one + PTX in gpu_list and one[-1].isdigit() and gpu[-1].isdigit()]
    fitting = machine_code or [one for one in with_ptx if capability(one) < capability(gpu)]
    closest = max(map(capability, fitting), default=capability(gpu))
    return gpu if closest == capability(gpu) else f"{closest[0]}.{closest[1]}"
