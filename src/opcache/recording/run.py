"""`opcache warm -- COMMAND`: run a real job, and keep all that it compiles."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from opcache.builder import plan
from opcache.builder.lines import Lines
from opcache.builder.report import FAILED, PLANNED
from opcache.builder.warm import Builder
from opcache.cli.run import cannot_start, inherited_environment
from opcache.cli.text import say
from opcache.environment import targets
from opcache.environment.torch import torch_if_any
from opcache.host.deadline import within
from opcache.loader.activation import job_environment
from opcache.model.errors import OpcacheError, StoreError, UsageError
from opcache.model.request import DEEPSPEED_OP
from opcache.model.text import some_of
from opcache.recipes.recipe import Recipe, write_recipe
from opcache.recipes.selection import Selectors, select
from opcache.recording import save
from opcache.recording.collect import Collected, collector
from opcache.recording.finish import finish
from opcache.recording.reports import ADVICE, Plan
from opcache.settings import Settings
from opcache.store import Store, open_stores
from opcache.store.bundles import groups
from opcache.store.signing import trusting_own_key, unfit_to_publish

T = TypeVar("T")
_GRACE_SECONDS = 30


class Recorded(NamedTuple):
    requests: list[dict[str, Any]]
    exit_status: int  # the job's
    reached: bool  # whether any of its processes was heard from
    ok: bool  # False if reports may be lost, or if the recipe was not saved where it was wanted


def record(arguments: Namespace, settings: Settings, node_folder: str | None) -> Recorded:
    cpus = targets.cpu_levels(arguments.cpu, this_node=True) if arguments.cpu else []
    torch = torch_if_any(node_folder)
    gpus = targets.gpus(arguments.gpu, torch, this_node=True, through_torch=False) if arguments.gpu else []
    path, seconds = arguments.save_recipe, settings.store_timeout
    if path:
        _touching_recipe(path, seconds, lambda: save.require_writable(path))
    if reason := unfit_to_publish(settings):
        raise UsageError(f"jobs would reject what is built: {reason}")
    settings = trusting_own_key(settings)
    all_stores = open_stores(settings, say)
    stores, failures = plan.writable(all_stores, Lines(say))
    if failures:
        raise StoreError(f"the command was not started: {'; '.join(failures)}")

    told = Plan(cpus, gpus, arguments.force, for_recipe=bool(path))
    with collector(told, arguments.shared_dir, _likely_shared(stores, path), node_folder, seconds, say) as reports:
        environment = {
            **inherited_environment(),
            **job_environment(settings._replace(compile="missing"), arguments.command),
            **reports.variables(),
        }
        environment.pop("OPCACHE_DISABLE", None)
        try:
            status = _run(arguments.command, environment, arguments.json)
        except KeyboardInterrupt:
            if path and (seen := reports.collect()).entries:
                _save(seen, path, "the recording was interrupted", seconds, node_folder)
            raise
        seen = reports.collect()
        for fault in seen.faults:
            say(f"some of the job's reports may be lost: {fault}")
        ok = not seen.faults
        if path and not seen.entries:
            unwritten = f"neither {path} nor {path}.partial is written" if status else f"{path} is left as it was"
            say(f"{unwritten}, because the recording saw {_why_nothing(seen, reports.shared)}")
            ok = False
        elif not seen.reached:
            say(f"warning: the recording saw {_why_nothing(seen, reports.shared)}")
        if path and seen.entries:
            unfinished = f"the command ended with status {status}" if status else None if ok else "reports may be lost"
            ok &= _save(seen, path, unfinished, seconds, node_folder)
        # While the folders last, since the job may have written sources into the cache folders that lie in them.
        builder = Builder(settings, all_stores, node_folder, Lines(say))
        requests = finish(seen.requests, seen.entries, seen.specs, builder, arguments.force)

    if any(gpus) and any(r["kind"] == DEEPSPEED_OP and not r["targets"][0]["gpu"] for r in requests):
        say("warning: the job ran on DeepSpeed's CPU accelerator, so --gpu did not apply to its ops; name them instead")
    recipe = save.recipe_of(seen.entries.values())
    if "triton" in recipe.ops:
        known = {request["key"] for request in requests}
        more = _finish_triton(recipe, [gpu for gpu in gpus if gpu], settings, node_folder)
        requests += [request for request in more if request["key"] not in known]
    groups.bundle(requests, stores, Lines(say).warn)
    return Recorded(requests, status, seen.reached, ok)


def _likely_shared(stores: Sequence[Store], recipe_path: str | None) -> list[str]:
    """Return the folder stores, the recipe's folder and the working folder."""
    folders = [one.location for one in stores if os.path.isabs(one.location)]
    with suppress(OSError):  # the working folder has been removed
        folders += [os.path.dirname(os.path.abspath(recipe_path))] if recipe_path else []
        folders.append(os.getcwd())
    return folders


def _why_nothing(seen: Collected, shared: Sequence[str]) -> str:
    if seen.requests:
        return "nothing that can be cached"
    if seen.reached:
        return "nothing: the job imported torch or Triton, but asked for no op, extension or kernel"
    places = some_of([os.path.dirname(folder) for folder in shared]) if shared else "no folder"
    return (
        "nothing: no process that imported torch or Triton was heard from.\n"
        f"  If the job ran on other nodes, they could report through {places}. {ADVICE}\n"
        "  If the command only submits the job, make it wait, as with `sbatch --wait`.\n"
        "  If it sets PYTHONPATH, it must keep the old value, as in PYTHONPATH=.:$PYTHONPATH; "
        "or else run `opcache enable` first."
    )


def _finish_triton(
    recipe: Recipe, gpus: list[str], settings: Settings, node_folder: str | None
) -> list[dict[str, Any]]:
    """The wide launcher, for signatures that this run did not meet; and its kernels for the other GPUs named."""
    kernels = recipe.tables["kernel"]
    own = [kernel["gpu"] for kernel in kernels]
    others = [gpu for gpu in gpus if gpu not in own]
    parts = [Selectors(gpus=gpus or own, recipes=[Recipe(ops=["triton"])])]
    parts += [Selectors(gpus=others, recipes=[Recipe.of(("kernel", kernel) for kernel in kernels)])] if others else []
    goals = [goal for part in parts for goal in select(part, node_folder, this_node=True, say=say)]
    return [
        report.to_json() for report in Builder(settings, open_stores(settings), node_folder, Lines(say)).warm(goals)
    ]


def _touching_recipe(path: str, seconds: float, call: Callable[[], T]) -> T:
    try:
        return within(seconds, call, lambda: say(f"waiting up to {seconds:g} s for {path}"))
    except OSError as error:
        raise OpcacheError(f"cannot write the recipe {path}: {str(error.strerror or error).lower()}") from None


def _save(seen: Collected, path: str, unfinished: str | None, seconds: float, node_folder: str | None) -> bool:
    """Write the recipe, elsewhere if need be. Return True if `path` now holds it."""
    recipe = save.recipe_of(seen.entries.values())
    unbuilt = [request["name"] for request in seen.requests if request["status"] in (FAILED, PLANNED)]
    doubt = f"the job did not build {some_of(unbuilt)}, and then asked for less" if unbuilt else None
    try:
        lines, saved = _touching_recipe(path, seconds, lambda: save.save(recipe, path, unfinished, doubt))
    except OpcacheError as error:
        spare = os.path.join(tempfile.mkdtemp(prefix="recipe-", dir=node_folder), os.path.basename(path))
        write_recipe(recipe, spare)
        lines, saved = [f"{error}\nIt is in {spare} instead."], False
    for line in lines:
        say(line)
    for kernel in recipe.tables["kernel"]:
        if kernel["skipped"]:
            say(f"warning: the recipe cannot rebuild {kernel['name']}: {kernel['skipped']}")
    return saved


def _run(command: list[str], environment: dict[str, str], keep_stdout: bool) -> int:
    try:
        job = subprocess.Popen(
            command, env=environment, stdout=(sys.stderr or subprocess.DEVNULL) if keep_stdout else None
        )
    except (OSError, ValueError) as error:
        raise cannot_start(command[0], error) from None
    try:
        status = job.wait()
    except KeyboardInterrupt as interruption:
        try:
            with suppress(subprocess.TimeoutExpired):
                job.wait(1)  # a terminal's Ctrl-C has reached it too
            job.send_signal(interruption.args[0] if interruption.args else signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                job.wait(_GRACE_SECONDS)
        finally:
            job.kill()
        raise
    return status if status >= 0 else 128 - status
