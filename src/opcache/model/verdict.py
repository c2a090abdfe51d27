"""One build held against a node. The only matching rules: a choice and its explanation both come from here."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opcache.model.build import Build, Manifest, Needs
from opcache.model.errors import Damaged, NewerFormat, Untrusted
from opcache.model.links import relinked
from opcache.model.request import Request
from opcache.model.target import (
    MORE_FEATURES,
    PTX,
    Target,
    code_for,
    gpu_distance,
    gpu_label,
    is_amd,
    level_of,
    split_gpus,
)

if TYPE_CHECKING:
    from opcache.model.difference import Wording
    from opcache.model.node import Node

# Why a build was rejected.
INPUTS, CPU, GPU, LIBRARY, UNLOADABLE, UNREADABLE = "inputs", "cpu", "gpu", "library", "unloadable", "unreadable"
DAMAGED, NEWER, UNTRUSTED = Damaged.cause, NewerFormat.cause, Untrusted.cause

_UNIDENTIFIED_AMD = "through /dev/kfd: name the one kind in PYTORCH_ROCM_ARCH, or call torch.cuda.init() first"
DRIVER_LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")
_FAR = 100  # beyond any distance between minor versions


class Verdict(NamedTuple):
    build: Build
    manifest: Manifest | None
    cause: str | None = None  # None if accepted
    reason: str = ""
    rank: tuple[int, ...] = ()  # lower is better

    @property
    def accepted(self) -> bool:
        return self.cause is None

    def rejected(self, cause: str, reason: str) -> Verdict:
        return self._replace(cause=cause, reason=reason)

    def to_json(self) -> dict[str, str | None]:
        return {"build": self.build.digest, "cause": self.cause, "reason": self.reason}


def best_first(verdicts: Iterable[Verdict]) -> list[Verdict]:
    """Sort accepted builds first, by the closest GPU, CPU features, the highest CPU level and the lowest digest."""
    return sorted(verdicts, key=lambda verdict: (not verdict.accepted, verdict.rank, verdict.build.digest))


def judge(
    build: Build,
    manifest: Manifest,
    request: Request,
    node: Node,
    will_open: bool = False,
    wording: Wording | None = None,
) -> Verdict:
    """Judge a build by its inputs, hardware and libraries. With `will_open`, `dlopen` is left to check the last."""
    if manifest.inputs != request.inputs:
        from opcache.model.difference import differences

        found = differences(manifest.inputs, request, wording)
        return Verdict(build, manifest, INPUTS, "; ".join(found), (len(found),))

    verdict = judge_target(build, manifest, node, request.gpu_list)
    if not verdict.accepted:
        return verdict
    needs = manifest.needs
    reason = relinked(needs.links, needs.libraries, request.links)
    if reason or not (will_open and manifest.is_library):
        reason = lacking_library(needs, request, node) or reason
    return Verdict(build, manifest, LIBRARY, reason) if reason else verdict


def judge_name(build: Build, node: Node, has_gpu_list: bool = True) -> Verdict:
    """Judge a build by the target in its name. That ranks it as `judge` would, and saves fetching one that cannot fit.

    Only a job that has a list of GPUs can use a build for an older GPU alone.
    """
    verdict = judge_target(build, None, node)
    if verdict.cause == GPU and has_gpu_list and (gpus := node.gpus()):
        built = split_gpus(Target.of_label(build.target).gpu)
        with_ptx = [one + PTX for one in built if not is_amd(one)]
        if {code_for(gpu, with_ptx) for gpu in gpus} == set(built):
            return _judge_cpu(build, None, node, _FAR)
    return verdict


def judge_target(build: Build, manifest: Manifest | None, node: Node, gpu_list: Sequence[str] = ()) -> Verdict:
    """Judge a build by the hardware alone. With no manifest, what only a manifest tells is taken to fit."""
    target, distance = manifest.needs.target if manifest else Target.of_label(build.target), 0
    if target.gpu:
        gpus, built = node.gpus(), split_gpus(target.gpu)
        built_for = f"built for {gpu_label(target.gpu)}"
        if gpus is None:
            how = _UNIDENTIFIED_AMD if target.gpu.startswith("gfx") else "through NVML"
            return Verdict(build, manifest, GPU, f"{built_for}; this node's GPUs could not be identified {how}")
        fit = _fit_by_manifest(built, gpus, manifest, gpu_list) if manifest else _gpu_fit(built, gpus, False, True)
        if fit is None:
            reason = f"{built_for}; this node has {' and '.join(map(gpu_label, gpus))}"
            listed = f", and the job has it compiled for {' '.join(gpu_list)}" if gpu_list else ""
            return Verdict(build, manifest, GPU, reason + listed)
        distance = fit
    return _judge_cpu(build, manifest, node, distance)


def _judge_cpu(build: Build, manifest: Manifest | None, node: Node, distance: int) -> Verdict:
    """Judge a build whose GPU fits, at this distance."""
    target, level = manifest.needs.target if manifest else Target.of_label(build.target), -1
    if target.cpu:
        levels = node.cpu_levels()
        if level_of(target.cpu) not in levels:
            return Verdict(build, manifest, CPU, f"built for {target.cpu}; this node's CPU is {levels[-1]}")
        if misfit := _feature_misfit(target.cpu, manifest, node):
            return Verdict(build, manifest, CPU, misfit)
        level = levels.index(level_of(target.cpu))
    return Verdict(build, manifest, rank=(distance, "+" not in (target.cpu or ""), -level))


def _feature_misfit(cpu: str, manifest: Manifest | None, node: Node) -> str | None:
    """Return why `-march=native` would give other code on this node, if its features say so."""
    features = {name: True for name in cpu.split("+")[1:] if name != MORE_FEATURES}
    features.update(manifest.needs.cpu_features if manifest else {})
    differing = [name for name, used in features.items() if node.has_cpu_feature(name) not in (used, None)]
    if lacking := [name for name in differing if features[name]]:
        return f"built for {cpu}; this node's CPU lacks {', '.join(lacking)}"
    if differing:
        return f"built without {', '.join(differing)}, which its code tests for and this node's CPU has"
    return None


def _fit_by_manifest(
    built: Sequence[str], present: Sequence[str], manifest: Manifest, gpu_list: Sequence[str]
) -> int | None:
    ptx = manifest.needs.ptx
    if gpu_list and ptx is not None:
        codes = {gpu: code_for(gpu, gpu_list) for gpu in present}
        lacks_ptx = any(gpu_distance(code, gpu, False) is None and code not in ptx for gpu, code in codes.items())
        # Without a list, a GPU that is newer than torch gets the code of torch's newest.
        clamped = not set(ptx) <= set(built) and any({one, one + PTX} & set(gpu_list) for one in built[-1:])
        if present and (lacks_ptx or clamped):
            return None
        present = list(codes.values())
    # From CUDA 13.2 on, as in `2.14.1+cu132`.
    cuda = manifest.inputs.fields.get("torch", "").partition("+cu")[2]
    return _gpu_fit(built, present, manifest.needs.exact_gpu, cuda.isdecimal() and len(cuda) == 3 and cuda >= "132")


def lacking_library(needs: Needs, request: Request, node: Node) -> str | None:
    """Return why a build's libraries do not fit the node, or None.

    A request has `library_folders` if the job opens the build itself. By then it may have opened libraries from there,
    and it may never open a build that needs the GPU's driver.
    """
    own = request.spec.get("library_folders")
    folders = [*request.expanded(needs.runpath), *(own or ())]
    for library, versions in needs.libraries.items():
        missing = (
            [] if own is not None and library in DRIVER_LIBRARIES else node.missing_versions(library, versions, folders)
        )
        if missing is None:
            return f"needs {library}, which this node lacks"
        if missing:
            return f"needs {', '.join(missing)} from {library}; this node's is older"
    return None


def _gpu_fit(built: Collection[str], present: Collection[str], exact: bool, unified: bool) -> int | None:
    if not present:
        return 0  # no device code will run
    distances = {(one, gpu): gpu_distance(one, gpu, exact, unified) for one in built for gpu in present}
    fits = {pair: distance for pair, distance in distances.items() if distance is not None}
    # Each target must find a GPU too: a build that also covers an older GPU has lost bf16 for all of them.
    if {gpu for _, gpu in fits} != set(present) or {one for one, _ in fits} != set(built):
        return None
    return sum(min(distance for (_, to), distance in fits.items() if to == gpu) for gpu in present)
