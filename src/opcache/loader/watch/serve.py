"""Run in a tool's place, in a process of its own: let it through, answer its question, or serve what it would make."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from opcache.host.programs import NINJA, is_question, role_of
from opcache.host.stderr import say
from opcache.loader.watch import askers, paths
from opcache.loader.watch.call import Call, become
from opcache.model.errors import OpcacheError

# The test programs of CMake, Meson and autoconf.
_CONFIGURING = re.compile(r"/CMake(Scratch|Tmp)\b|/CompilerId|/meson-private/|\bconftest\.c|CMake\w*CompilerABI")


def main(saved: Mapping[str, Any], program: str, arguments: Sequence[str]) -> int:
    call = Call(program, arguments)
    for name in os.environ.keys() - call.environment.keys():
        del os.environ[name]
    os.environ.update(call.environment)  # without the stand-ins, for the builder's own compilers
    if "PYTHONPATH" not in os.environ and (folders := call.inherited.get(paths.PYTHON_PATH)):
        os.environ["PYTHONPATH"], sys.path[:0] = folders, folders.split(":")
    try:
        if program == paths.FIRST_COMMAND:
            _start_job(call, saved)
        if _is_left_alone(call):
            call.pass_on()
        return _serve(call, saved)
    except (OpcacheError, OSError) as error:
        say(str(error).removeprefix("opcache: "))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _start_job(call: Call, saved: Mapping[str, Any]) -> None:
    """Become a job's first command, with the tools that it names offered and rerouted as beneath Python."""
    from opcache.loader.watch.hooks import Watch

    fronts = paths.launch_fronts(os.get_exec_path())
    command, routed = Watch(saved, fronts).routed(call.arguments, call.environment, "")
    become(command, routed or call.inherited)


def _is_left_alone(call: Call) -> bool:
    if paths.is_disabled(call.environment) or askers.is_installing():
        return True
    folder = ""
    with suppress(OSError):
        folder = os.getcwd()
    is_thrown_away = f"'-o' '{os.devnull}'" in call.environment.get("COLLECT_GCC_OPTIONS", "")
    is_inner_probe = call.name.startswith("cc1") and (is_thrown_away or is_question("", [*call.arguments, "-x"]))
    return is_inner_probe or _CONFIGURING.search(" ".join([folder, *call.arguments])) is not None


def _serve(call: Call, saved: Mapping[str, Any]) -> int:
    from opcache.loader.cache import current_cache
    from opcache.loader.watch import compiles, questions
    from opcache.loader.watch.gate import gate_of

    if is_beneath_python := paths.FALLBACK_JOB in call.inherited:
        os.environ[paths.FALLBACK_JOB] = call.inherited[paths.FALLBACK_JOB]
    gate = gate_of(cache := current_cache(saved))
    cache.summary.is_silent = is_beneath_python
    folders, role, parent = os.get_exec_path(), role_of(call.program), _parent()
    if call.name == "which":
        for tool in filter(role_of, call.arguments):
            gate.look_for(tool, parent, folders)
        call.environment = gate.offered_in(call.environment)
        cache.summary.leave()
        call.pass_on()
    if paths.AS_IS in call.inherited and cache.may_compile:  # its adapter has declined it, and has said so
        compiles.run_counted(call, cache, compiles.shown_name(call), "declined-by-adapter")
    if role is None or (parent == "nvcc" and role != NINJA):
        return compiles.started_by_path(call, gate)
    if call.real is None or cache.is_recording:  # or else there is nothing to offer, and nobody to tell
        gate.look_for(call.program, parent, folders)
    if call.real is None and not gate.offers(call.program):
        cache.summary.leave()
        call.pass_on()
    return questions.answer(call, gate) if is_question(role, call.arguments) else compiles.serve(call, gate)


def _parent() -> str:
    """Return the name of the program that has started the tool, other than a shell."""
    names = (os.path.basename(command[0]) for command in list(askers.commands_above())[1:] if command)
    return next((name for name in names if name not in ("sh", "bash", "dash")), "the job")
