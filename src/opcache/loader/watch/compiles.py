"""Serve a run of ninja or of a compiler: make a request of it, and put the build's files where the tool would have."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from opcache import settings
from opcache.adapters import kind_named
from opcache.environment.torch import torch_if_any
from opcache.host.folder import replace_file
from opcache.host.memo import file_digest, read_bytes
from opcache.host.programs import CXX, NINJA, NVCC, SOURCES, is_question, operands, role_of
from opcache.loader.activation import job_command
from opcache.loader.watch import paths
from opcache.model.build import Served
from opcache.model.errors import BuildError, CacheMiss, Uncacheable
from opcache.model.events import BUILD, DECLINED, MISS, Event
from opcache.model.request import Request, digest_of
from opcache.native import runs, steps
from opcache.native.steps import Step, Steps

if TYPE_CHECKING:
    from opcache.loader.cache import Cache
    from opcache.loader.watch.call import Call
    from opcache.loader.watch.gate import Gate

_NATIVE_GPU = re.compile(r"(-arch|--gpu-architecture)=native")


def serve(call: Call, gate: Gate) -> int:
    cache, is_ninja = gate.cache, role_of(call.program) == NINJA
    if is_ninja and call.real and not cache.is_recording and _is_up_to_date(call):
        call.pass_on()
    shown = shown_name(call)
    try:
        run = steps.of_ninja(call.arguments, os.getcwd()) if is_ninja else _steps_of_compiler(call, cache)
        if not run.results:
            return 0
        shown = f"{call.name} {os.path.basename(run.results[0])}"
        whole = _with_makers(_completed(run, call, cache), call, cache)
        name = os.path.basename(run.results[0]).partition(".")[0] or "ninja" if is_ninja else None
        request = _request(whole, name, call, cache, shown)
        lacking = sorted(
            {step.program for step in whole.steps if not paths.real_tool(step.program, os.get_exec_path())}
        )
        remark = (
            f"this node has no {os.path.basename(lacking[0])}"
            if lacking and cache.settings.compile != "never"
            else None
        )
        served = cache.require(request, remark, has_tools=not lacking)
    except Uncacheable as error:
        return _declined(call, gate, shown, error)
    except FileNotFoundError as error:
        return _declined(call, gate, shown, Uncacheable(f"{error.filename} does not exist"))
    except (BuildError, ImportError) as error:  # the job's own tool has the last word, and its message is the usual one
        if call.real is None:
            cache.tell(Event(MISS, runs.KIND, shown, message=f"opcache: {error}"))
            raise BuildError(str(error)) from None
        cache.warn(f"{shown} is not cached, and is built as usual: {error}")
        run_counted(call, cache, shown, "build-failed")
    _deliver(run, whole, request, served, cache, is_ninja)
    return 0


def started_by_path(call: Call, gate: Gate) -> int:
    """Count a compile that has come here too late to be cached, or refuse it."""
    if is_question(CXX, call.arguments) and not call.name.startswith("cc1"):
        call.pass_on()
    reason = "a program other than Python started its compiler by a path or a versioned name. Have it use CC or CXX"
    return _declined(call, gate, shown_name(call), Uncacheable(reason, "started-by-path"))


def _declined(call: Call, gate: Gate, shown: str, error: Uncacheable) -> int:
    cache, reason = gate.cache, f"{error} ({error.cause})"
    proved = gate.proved(call.name, None) if call.real is None and role_of(call.program) else None
    if cache.settings.compile == "never" or not (call.real or proved):
        why_not = "compiling is off" if cache.settings.compile == "never" else f"this node has no {call.name}"
        message = f"opcache: {shown} cannot be cached, and {why_not}: {reason}"
        cache.tell(Event(MISS, runs.KIND, shown, message=message, cause=error.cause))
        raise CacheMiss(message)
    cache.tell(Event(DECLINED, runs.KIND, shown, message=reason))
    cache.summary.remark(reason, f"warning: {shown} cannot be cached, so it was built as usual: {reason}")
    run_counted(call, cache, shown, error.cause, proved and proved.program)


def run_counted(call: Call, cache: Cache, shown: str, cause: str, program: str | None = None) -> NoReturn:
    cache.tell(Event(BUILD, runs.KIND, shown, cause=cause))
    cache.summary.leave()
    call.pass_on(program)


def shown_name(call: Call) -> str:
    """Return the tool's name with that of its source or its folder, for a run whose steps are not known."""
    if role_of(call.program) == NINJA:
        folder = next((value for option, value in zip(call.arguments, call.arguments[1:]) if option == "-C"), ".")
        return f"{call.name} in {os.path.basename(os.path.abspath(folder))}"
    inputs = [call.arguments[place] for place in operands(call.arguments)]
    name = os.path.basename(call.environment.get("COLLECT_GCC", "gcc")) if call.name.startswith("cc1") else call.name
    return (
        f"{name} {os.path.basename(next((one for one in inputs if one.endswith(SOURCES)), [*inputs, ''][0]))}".strip()
    )


def _is_up_to_date(call: Call) -> bool:
    """Return True if the node's own ninja would compile nothing, as in a cache folder that the library has kept."""
    with suppress(OSError, subprocess.SubprocessError):
        environment = {**call.environment, "OPCACHE_DISABLE": "1"}
        planned = subprocess.check_output(
            [str(call.real), "-n", *call.arguments], env=environment, timeout=60, stderr=subprocess.DEVNULL
        )
        return planned.endswith(b"no work to do.\n")
    return False


def _steps_of_compiler(call: Call, cache: Cache) -> Steps:
    words = list(call.arguments)
    if (place := call.stdin_place) is not None:
        replace_file(path := f"{cache.scratch()}/stdin", call.stdin)
        words = ["-iquote", ".", *words[:place], path, *words[place + 1 :]]
    return steps.of_compiler([call.program, *words], os.getcwd())


def _completed(run: Steps, call: Call, cache: Cache) -> Steps:
    """Return the steps with what nvcc would add by itself: the flags in its variables, and the `native` GPUs."""

    def completed(step: Step) -> Step:
        before, after = (call.environment.get(f"NVCC_{end}_FLAGS", "") for end in ("PREPEND", "APPEND"))
        words = re.sub(r"(-arch|--gpu-architecture)\0native", r"\1=native", "\0".join(step.words)).split("\0")
        if before or after:
            command = [step.program, *before.split(), *words, *after.split(), "-o", step.output]
            words = steps.of_compiler(command, run.folder).steps[-1].words
        if any(map(_NATIVE_GPU.fullmatch, words)):
            if not (gpus := torch_if_any(cache.node_folder).node().gpus()):
                raise Uncacheable("it is compiled for the `native` GPU, and none is visible", "no-gpu")
            named = [
                f"-gencode=arch=compute_{gpu},code=sm_{gpu}" for gpu in sorted({one.replace(".", "") for one in gpus})
            ]
            words = [one for word in words for one in (named if _NATIVE_GPU.fullmatch(word) else [word])]
        return step._replace(words=words)

    return run._replace(steps=[completed(step) if role_of(step.program) == NVCC else step for step in run.steps])


def _request(run: Steps, name: str | None, call: Call, cache: Cache, shown: str = "") -> Request:
    named = [(str(role_of(program)), program) for step in run.steps for program in (step.host, step.program) if program]
    more: dict[str, Any] = {
        "shown": shown,
        "origin": os.path.dirname(run.results[0]),
        "programs": {role: paths.real_tool(program, os.get_exec_path()) for role, program in named},
        "has_lasting_names": name is not None,
        "job_folder": (job_command() or [None])[0],
        "recording_began": float(os.environ.get(settings.RECORDING_BEGAN, "inf")),
    }
    return kind_named(runs.KIND).request_for({**runs.spec_of(run, name, call.environment), **more}, cache.node_folder)


def _with_makers(run: Steps, call: Call, cache: Cache) -> Steps:
    """Put first the step that made each object that the run links, where an earlier run on this node was served it.

    The key then rests on sources. An object's bytes differ with the compiler, and say nothing of the CPU that it needs.
    """
    made, makers = {step.output for step in run.steps}, list[Step]()
    objects = (word for step in run.steps for word in step.words if word.endswith(".o") and word not in made)
    for path in dict.fromkeys(objects):
        with suppress(OSError, ValueError, TypeError, Uncacheable):
            key, folder, fields = json.loads(read_bytes(_note_of(cache, file_digest(path))))
            maker = Step(*fields)._replace(output=path, depfile="")
            makers += [maker] if _request(Steps([maker], [path], folder), None, call, cache).key == key else []
    return run._replace(steps=[*makers, *run.steps])


def _note_of(cache: Cache, object_digest: str) -> str:
    return f"{cache.node_folder or os.devnull}/memo/{digest_of(f'object {object_digest}'.encode())[:32]}.json"


def _deliver(run: Steps, whole: Steps, request: Request, served: Served, cache: Cache, is_ninja: bool) -> None:
    if is_ninja:
        with suppress(FileNotFoundError):  # or a later run without opcache would take these files for its own
            os.unlink(run.log)
    for path, name in zip(run.results, request.spec["results"]):
        data, step = read_bytes(served.paths[name]), next(step for step in whole.steps if step.output == path)
        _write(path, data, 0o777 if steps.links(step.words) else 0o666, is_ninja)
        if path.endswith(".o") and len(whole.steps) == 1 and not is_ninja:
            with suppress(OSError):
                replace_file(_note_of(cache, digest_of(data)), json.dumps([request.key, run.folder, step]).encode())
    for step in (step for step in run.steps if step.depfile):
        _write(
            step.depfile, _depfile(step, list(request.paths.values()), "" if is_ninja else run.folder), 0o666, is_ninja
        )
    if (stream := sys.stdout if is_ninja else sys.stderr) and runs.PRINTED in served.paths:
        stream.buffer.write(read_bytes(served.paths[runs.PRINTED]))


def _depfile(step: Step, read: Sequence[str], folder: str) -> bytes:
    """Return rules for make that name all that the key holds, each of which may since have been removed.

    A file in make's `folder` is named in both ways, since the Makefile may have a rule that makes it under either.
    """
    relative = (path[len(folder) + 1 :] for path in read if folder and path.startswith(f"{folder}/"))
    names = [steps.quoted_for_make(path) for path in (*read, *relative)]
    return os.fsencode(" \\\n ".join([f"{step.targets}:", *names]) + "\n" + "".join(f"{name}:\n" for name in names))


def _write(path: str, data: bytes, mode: int, makes_folders: bool) -> None:
    """Replace a file in one step, since a process may have the old one mapped. An empty one may be open to be read."""
    if makes_folders:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    if path == steps.STDOUT:
        sys.stdout.buffer.write(data)
    elif os.path.exists(path) and os.path.getsize(path):
        replace_file(path, data, mode)
    elif os.path.exists(path) or not os.path.isdir(os.path.dirname(path)):
        with open(path, "wb") as file:
            file.write(data)
        os.chmod(path, os.stat(path).st_mode | (mode & 0o100))
    else:
        replace_file(path, data, mode)
