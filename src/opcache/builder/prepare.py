"""Turn what is lacking into jobs: choose a toolchain, have a worker ask upstream for the commands, and aim them."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from opcache.adapters import request_half
from opcache.adapters.protocol import Commands
from opcache.adapters.torch.gpus import compiled_for
from opcache.adapters.triton.installed import cuda_header
from opcache.builder import audit, failure, worker
from opcache.builder.aim import Aim
from opcache.builder.compilation import Compilation, label_of
from opcache.builder.features import Features
from opcache.builder.report import FAILED, SKIPPED, Progress, Report, Result
from opcache.environment.torch import Torch
from opcache.host import cpu, features, gpu, process
from opcache.model.errors import BuildError
from opcache.model.goal import LOADED, BuildGoal
from opcache.model.request import TORCH_EXTENSION, TRITON_MODULE, Request
from opcache.model.target import Target, split_gpus
from opcache.settings import Settings
from opcache.toolchain.choose import Chooser
from opcache.toolchain.demands import demands_of, versioned_with_torch
from opcache.toolchain.parts import Toolchain
from opcache.toolchain.retarget import depends_on_cpu


class _Task(NamedTuple):
    goal: BuildGoal
    result: Result
    folder: str
    target: Target  # the result's, made exact
    compiled_for: str | None  # the GPUs that the device compiler is told of


def compilations_for(
    reports: Sequence[Report], torch: Torch, settings: Settings, node_folder: str, scratch: str, progress: Progress
) -> list[Compilation]:
    """What gets no job is marked in its result as failed or skipped."""

    def give_up(task: _Task, error: str, log: str = "", status: str = FAILED) -> None:
        label = label_of(task.goal.request, task.result.target)
        hint = status == FAILED and task.goal.request.uses_gpu and gpu.order_hint(split_gpus(task.result.target.gpu))
        task.result.status, task.result.error = status, f"{error}\n{hint}" if hint else error
        task.result.log = failure.keep_log(label, log, node_folder) if log and status == FAILED else None

    chooser = Chooser(demands_of(torch), settings, node_folder)
    groups: dict[tuple[Toolchain, str, bool], list[_Task]] = {}
    no_toolkit: dict[str | None, BuildError | None] = {}
    for report in reports:
        request = report.goal.request
        for result in report.lacking():
            target, folder = _exact(report.goal, result.target), tempfile.mkdtemp(dir=scratch)
            task = _Task(report.goal, result, folder, target, compiled_for(request, target, torch))
            try:
                if request.kind == TRITON_MODULE:
                    toolchain = chooser.c_toolchain(cuda_header())
                else:
                    toolchain = chooser.toolchain(request.uses_gpu, task.compiled_for)
            except BuildError as error:
                give_up(task, str(error))
                continue
            no_toolkit[task.compiled_for] = toolchain.no_toolkit or no_toolkit.get(task.compiled_for)
            progress.chose(toolchain)
            groups.setdefault((toolchain, request.kind, request.uses_gpu), []).append(task)

    jobs: dict[tuple[object, Target], Compilation] = {}
    for (toolchain, *_), tasks in groups.items():
        environment = {**toolchain.environment(process.clean_environment()), "TMPDIR": scratch}
        output = _run_worker(tasks, environment, settings.build_timeout)
        for task in tasks:
            answer, log = _answer(task.folder, output)
            if "error" in answer:
                skip = task.goal.optional and answer["unbuildable"]
                # torch refuses a GPU that it does not know before it could turn out that no toolkit knows it either.
                hint = None if answer["unbuildable"] or toolchain.toolkit else no_toolkit[task.compiled_for]
                give_up(task, answer["error"] + (f"\n{hint}" if hint else ""), log, SKIPPED if skip else FAILED)
                continue
            commands = Commands.from_json(answer["commands"])
            if toolchain.toolkit is None and any(step.device for step in commands.compiles):
                if task.goal.optional:
                    give_up(task, f"needs {'hipcc' if torch.hip else 'nvcc'}; name it to see why", status=SKIPPED)
                else:
                    give_up(task, str(no_toolkit[task.compiled_for]))
                continue
            try:
                work = _compilation(task, commands, toolchain, environment, torch, chooser)
            except BuildError as error:
                give_up(task, str(error))
                continue
            # Targets that differ only in what the code does not depend on share one build.
            shared = work.target._replace(cpu=work.target.cpu and task.target.cpu)
            jobs.setdefault((work.request.variant, shared), work).results.append(task.result)
    return list(jobs.values())


def _exact(goal: BuildGoal, target: Target) -> Target:
    """Return the target with the GPU whose code is to run on it. A job's own CPU leaves no feature open."""
    is_own = goal.why == LOADED and target.cpu == cpu.levels()[-1]
    return target._replace(cpu=features.this_cpu() if is_own else target.cpu).within(goal.request.gpu_list)


def _run_worker(tasks: Sequence[_Task], environment: dict[str, str], seconds: float) -> str:
    task_file = Path(tasks[0].folder, "tasks.json")
    task_file.write_text(json.dumps([(task.goal.request, task.target, task.folder) for task in tasks]))
    command = process.python_command(worker.__name__, str(task_file))
    # torch would put ccache before the compiler, and a cached result would not be this toolchain's own.
    quiet = {"TORCH_NO_COMPILER_WRAPPER": "1", "PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": ""}
    return process.run(command, {**environment, **quiet}, seconds, tasks[0].folder).output


def _answer(folder: str, worker_output: str) -> tuple[dict[str, Any], str]:
    own = Path(folder, worker.LOG)
    log = worker_output + (own.read_text(errors="replace") if own.exists() else "")
    try:
        return json.loads(Path(folder, worker.ANSWER).read_bytes()), log
    except (OSError, ValueError):
        last_line = log.strip().rpartition("\n")[2] or "it was killed"
        return {"error": f"the worker that runs the library's build code died: {last_line}", "unbuildable": False}, log


def _include_variables(request: Request, environment: dict[str, str]) -> dict[str, str]:
    """CPATH outranks torch's and Python's headers, so those of its folders that are not in the key go after them."""
    folders = [folder for folder in environment.get("CPATH", "").split(":") if folder.startswith("/")]

    def is_keyed(folder: str) -> bool:
        top = f"{os.path.realpath(folder)}/"  # a conda prefix has files of the user's beside the toolkit's
        is_used = any(path.startswith(top) for path in request.paths.values())
        return is_used or request_half(request.kind).owns(request, f"{top}.")

    keyed = list(filter(is_keyed, folders))
    last = [folder for folder in folders if folder not in keyed]
    later = {name: [*last, environment.get(name, "")] for name in ("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")}
    return {name: ":".join(filter(None, some)) for name, some in {"CPATH": keyed, **later}.items()} if folders else {}


def _compilation(
    task: _Task, commands: Commands, toolchain: Toolchain, environment: dict[str, str], torch: Torch, chooser: Chooser
) -> Compilation:
    request, wanted = task.goal.request, task.target
    work = Compilation(
        request,
        Target(gpu=wanted.gpu if commands.per_gpu else None),
        commands.exact_gpu and commands.per_gpu,
        toolchain,
        task.folder,
        {**environment, **_include_variables(request, environment)},
        [],
        "",
        commands.output,
        audit.stamps(request),
        results=[],
        ptx=commands.ptx,
    )
    is_native = any(map(depends_on_cpu, commands.texts()))
    chosen = Features(request, wanted.cpu, toolchain, commands.tested) if wanted.cpu and is_native else None
    lacks_cuda = request.kind == TORCH_EXTENSION and torch.cuda and not request.uses_gpu
    with_cuda = partial(chooser.with_cuda_files, toolchain, versioned_with_torch) if lacks_cuda else None
    aim = Aim(commands, wanted._replace(gpu=task.compiled_for), not torch.hip, chosen, with_cuda)
    aim.apply(work)
    work.revise = aim.revise
    return work
