"""What a miss says: how each build differs, and the command that fills it."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Sequence

from opcache.adapters.triton.request import DRIVER_MODULES
from opcache.environment.torch import torch_if_any
from opcache.host import features
from opcache.host.gpu import order_hint
from opcache.loader.activation import job_command
from opcache.model.location import READ_ONLY
from opcache.model.node import Node
from opcache.model.request import DEEPSPEED_OP, TORCH_EXTENSION, TRITON_KERNEL, TRITON_MODULE, Request
from opcache.model.shell import joined, quoted
from opcache.model.target import Target, join_gpus
from opcache.model.text import printable
from opcache.model.verdict import GPU, LIBRARY, UNLOADABLE, Verdict
from opcache.settings import Settings
from opcache.store.search import Search

_SECRET = re.compile(r"(token|secret|password|passwd|api.?key|access.?key)$", re.IGNORECASE)


def message(
    search: Search,
    verdicts: Sequence[Verdict],
    node: Node,
    settings: Settings,
    node_folder: str | None,
    headline: str = "opcache: no build of {} fits this node, and compiling is off",
    selectors: Sequence[str] = (),
) -> str:
    """`selectors` are those for `warm`, with their targets, if the caller knows better ones than the request tells."""
    request, fill = search.request, "Fill it"
    reasons = [*search.failures, *(f"{verdict.build.short}  {verdict.reason}" for verdict in verdicts), *search.remarks]
    if search.failures:
        headline = "opcache: {} cannot be loaded, because a store cannot be read"
        fill = "Mend that first. If the build is then missing, fill it"
    causes = {verdict.cause for verdict in verdicts}
    where = "on any machine with a toolchain and this Python environment"
    if causes & {LIBRARY, UNLOADABLE}:
        where = "on a machine with a toolchain and this node's libraries, or give the node what it lacks"
    selector = selectors or _name_for_warm(request)
    if not selector and request.kind in (TRITON_MODULE, TRITON_KERNEL):
        where = "on a machine with a C compiler and this GPU (--save-recipe lets other machines build it after that)"
    words = [*_opcache(), "warm", *selector]
    words += [] if selectors else _target_flags(request, node, verdicts, torch_if_any(node_folder).has_gpu)
    words += ["--force"] if UNLOADABLE in causes else []
    words += [word for store in settings.store for word in ("--store", store.removeprefix(READ_ONLY))]
    words += ["--sign-key", settings.sign_key or "PRIVATE_KEY_FILE"] if settings.trusted_keys else []
    lines = [f"  {line}" for line in reasons or [f"there is no build of it in {', '.join(settings.store)}"]]
    if request.uses_gpu and (GPU in causes or not verdicts) and (hint := order_hint(node.gpus())):
        lines.append(f"  {hint}")
    command = _command(words, request, with_job=not selector)
    return printable("\n".join([headline.format(request.name), *lines, f"{fill} {where}:", f"  {command}"]))


def cpu_of(request: Request, node: Node, verdicts: Sequence[Verdict]) -> str:
    """Return the node's CPU for `--cpu`: its level, and whether it has each feature that the code may depend on."""
    level = node.cpu_levels()[-1]
    names = {name for one in verdicts if one.manifest for name in one.manifest.needs.cpu_features}
    names.update(name for one in verdicts for name in (Target.of_label(one.build.target).cpu or "").split("+"))
    if request.kind == DEEPSPEED_OP or any("=native" in value for value in request.inputs.fields.values()):
        names.update(name for name, _ in features.mentioned(request, request.paths.values(), level))
    return features.description(level, names, node.has_cpu_feature)


def _name_for_warm(request: Request) -> list[str]:
    """Nothing, if only the job's own code knows what to build."""
    if request.kind == TRITON_MODULE and request.name in DRIVER_MODULES:
        return ["triton"]
    return [request.name] if request.kind == DEEPSPEED_OP else []


def _target_flags(request: Request, node: Node, verdicts: Sequence[Verdict], gpu_torch: bool) -> list[str]:
    if request.kind not in (DEEPSPEED_OP, TORCH_EXTENSION):
        gpu = request.spec.get("gpu") or join_gpus(node.gpus() or ()) or ("gfx90a" if "hip" in request.name else None)
        return ["--gpu", gpu] if gpu else []
    gpu = join_gpus(node.gpus() or ()) if request.uses_gpu else None
    named = gpu or (request.kind == DEEPSPEED_OP and gpu_torch and not request.uses_gpu)
    return [*(["--gpu", gpu or "none"] if named else []), "--cpu", cpu_of(request, node, verdicts)]


def _command(words: list[str], request: Request, with_job: bool) -> str:
    variables = {**request.spec["variables"], **request.spec.get("shaped_by", {})}
    prefix = "".join(f"{name}={quoted(value)} " for name, value in variables.items())
    if not with_job:
        return prefix + joined(words)
    started = job_command()
    if started is None:
        return f"{prefix}{joined(words)} -- YOUR COMMAND"
    return f"cd {quoted(started[0])} && {prefix}{joined([*words, '--', *_without_secrets(started[1])])}"


def _opcache() -> list[str]:
    """A spelling that reaches this very environment."""
    found = shutil.which("opcache")
    ours = found is not None and os.path.dirname(found) == os.path.dirname(sys.executable)
    return ["opcache"] if ours else [sys.executable, "-m", "opcache"]


def _without_secrets(command: Sequence[str]) -> list[str]:
    """The message ends up in logs and bug reports."""
    words = []
    for previous, word in zip(["", *command], command):
        name, equals, _ = word.partition("=")
        if equals and _SECRET.search(name):
            words.append(f"{name}=HIDDEN")
        else:
            follows_option = previous.startswith("-") and "=" not in previous and not word.startswith("-")
            words.append("HIDDEN" if follows_option and _SECRET.search(previous) else word)
    return words
