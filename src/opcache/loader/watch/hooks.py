"""Stand between a job's Python and the processes that it starts. One that has no bearing on a tool passes at once."""

import os

from opcache.host.programs import NVCC, is_question, role_of, without_launcher
from opcache.loader.watch import askers, paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from types import ModuleType
    from typing import Any

    from opcache.loader.watch.gate import Gate

_SHELLS = ("sh", "bash", "dash", "zsh")
_MAKERS = ("make", "gmake", "cmake")
_FINDERS = ("which", "whereis")
_WRAPPERS = ("env", "nice", "ionice", "time", "timeout", "taskset", "nohup", "stdbuf", "setsid")
_HAVE_ROUTED = ("subprocess", "opcache.")
_ECHO = 'printf %s "$1"; printf %s "$2" >&2; exit "$3"'


def _fits_command(text: str) -> bool:
    return len(text) < 30_000 and "\0" not in text


def may_start_tools(command: "Sequence[str]") -> bool:
    """Return True if `Watch.routed` would do more for the command than give it the stand-ins' variables."""
    name = command[0].rpartition("/")[2]
    if name in _SHELLS or name.endswith(".sh"):
        from opcache.loader.watch import shell

        return shell.needs_gate(shell.text_of(command, "")[1])
    if name in _WRAPPERS:
        from opcache.loader.watch.wrappers import unwrapped

        return (inner := unwrapped(command, {}, "")) is not None and may_start_tools(inner.command)
    return name in (*_MAKERS, *paths.SLURM) or any(map(role_of, command if name in _FINDERS else command[:1]))


class Watch:
    def __init__(self, saved: "Mapping[str, Any]", fronts: "dict[str, str]") -> None:
        """`fronts` is what the loader keeps before each variable's value, for the processes that this one starts."""
        self._saved, self._fronts = saved, fronts
        self._gate: Gate | None = None

    def patch(self, module: "ModuleType") -> None:
        """Hook `subprocess` or `shutil`."""
        from functools import wraps

        owner: Any = getattr(module, "Popen", module)
        name = "which" if owner is module else "_execute_child"
        if original := getattr(owner, name, None):
            setattr(owner, name, wraps(original)((self._which if owner is module else self._execute_child)(original)))

    def shell_command(self, text: "Any") -> "Any":
        """Return what `os.system` is to run in place of its argument."""
        if not isinstance(text, (str, bytes, os.PathLike)):
            return text
        command, environment = self.routed(["/bin/sh", "-c", os.fsdecode(text)], None, "")
        changed = {name: value for name, value in (environment or {}).items() if os.getenv(name) != value}
        if not changed:
            return command[2]
        import shlex

        return f"export {shlex.join(map('='.join, changed.items()))}; {command[2]}"

    def spawned(self, program: "Any", arguments: "Any", variables: "Any") -> "tuple[Any, Any, Any] | None":
        """Return what `os.posix_spawn` or `os.execve` is to get in place of its arguments, or None to keep them."""
        callers = (str(frame.f_globals.get("__name__")) for frame in askers.frames_above())
        if next(name for name in callers if name not in ("os", __name__, "opcache.loader")).startswith(_HAVE_ROUTED):
            return None
        try:
            command = [os.fsdecode(word) for word in (program, *arguments[1:])]
            given = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
        except (TypeError, AttributeError):  # Python is to raise its own error
            return None
        if "/" in command[0] and not os.path.exists(command[0]):  # as when `os.execvpe` tries each folder
            return None
        routed, variables = self.routed(command, given, "")
        return (program, arguments, variables) if routed == command else (routed[0], routed, variables)

    def read_cuda_home(self) -> None:
        """Take a read of CUDA_HOME for a look for nvcc, which may then set it."""
        if askers.names_variable(("CUDA_HOME", "CUDA_PATH")):
            self._look_for([NVCC], by_home=True)

    def routed(
        self, command: "list[str]", environment: "Mapping[str, str] | None", cwd: str
    ) -> "tuple[list[str], Mapping[str, str] | None]":
        """Return the command to start in place of this one, and its variables. With None it inherits this process's."""
        name = command[0].rpartition("/")[2]
        given = os.environ if environment is None else environment
        if paths.is_disabled(given):
            return command, environment
        if askers.is_installing() or askers.is_installer(command):
            self._stop() if askers.is_installing() else None
            return command, self._gate.withdrawn(given) if self._gate else dict(given)

        more: dict[str, str] = {}
        if name in _WRAPPERS and (wrapped := self._wrapped(command, environment, cwd)):
            return wrapped
        if role_of((tool := without_launcher(command))[0]):
            if (routed := self._tool(list(tool), given, cwd, more)) is None:
                return command, dict(given)  # with no stand-ins, which would take the tool's inner runs for the job's
            command = routed
        elif name in _FINDERS and (tools := [word for word in command[1:] if role_of(word)]):
            gate = self._look_for(tools, given)
            return command, gate.offered_in(given) if gate else dict(given)
        elif name in _SHELLS or name.endswith(".sh"):
            command = self._shell(command, given, cwd, more)
        elif name in paths.SLURM:
            fronts = {variable: front for variable, front in self._fronts.items() if variable != "PATH"}
            return command, paths.with_stand_ins(given, fronts)
        elif name in _MAKERS and (gate := self._look_for([])):
            from opcache.loader.watch.make import prepared

            command, more = prepared(command, given, cwd, gate)
        if environment is None and not more:
            return command, None
        own = {name: value for name, value in os.environ.items() if name.startswith("OPCACHE_")}
        own.update({paths.PYTHON_PATH: os.environ["PYTHONPATH"]} if "PYTHONPATH" in os.environ else {})
        given = self._gate.offered_in(given) if self._gate else given
        return command, {**own, **paths.with_stand_ins(given, self._fronts), **more}

    def at_exit(self) -> None:
        """Print the summary for the stand-ins that have run beneath this process, if nothing else here will."""
        from opcache.loader.events import report_for_tools

        report_for_tools(self._saved)

    def _tool(
        self, command: "list[str]", given: "Mapping[str, str]", cwd: str, more: "dict[str, str]"
    ) -> "list[str] | None":
        """Return the command that stands in for a tool's, or None if that is to be started as it is."""
        (program, *arguments), asker = command, askers.asker()
        asks = is_question(str(role_of(program)), arguments)
        gate = self._look_for([program], given, cwd)
        is_here = paths.located(program, os.get_exec_path(given), cwd) is not None
        if gate is None:  # nobody looks for a stand-in on behalf of a probe, or of a library that has an adapter
            if asks or asker == askers.PROBE or not is_here:
                return None
            more.update({paths.AS_IS: "1"} if asker == askers.DECLINED else {})
        elif not (is_here or gate.offers(program)) or (asks and gate.leaves_to_tool(program, arguments)):
            return None
        elif asks and (answer := gate.recorded_answer(program, arguments)) and _fits_command(answer.out + answer.err):
            return ["/bin/sh", "-c", _ECHO, program, answer.out, answer.err, str(answer.status)]
        return [*paths.command_for(program), *arguments]

    def _wrapped(
        self, command: "list[str]", environment: "Mapping[str, str] | None", cwd: str
    ) -> "tuple[list[str], Mapping[str, str] | None] | None":
        """Route the command inside a wrapper's. `env` gets what opcache adds as assignments, which outlast its `-i`."""
        from opcache.loader.watch.wrappers import unwrapped

        given = os.environ if environment is None else environment
        if (inner := unwrapped(command, given, cwd)) is None:
            return None
        if inner.variables is None:
            routed, variables = self.routed(inner.command, environment, inner.cwd)
            return [*inner.wrapper, *routed], variables
        routed, variables = self.routed(inner.command, inner.variables, inner.cwd)
        added = [f"{name}={value}" for name, value in (variables or {}).items() if inner.variables.get(name) != value]
        return [*inner.wrapper, *added, *routed], dict(given)

    def _shell(self, command: "list[str]", given: "Mapping[str, str]", cwd: str, more: "dict[str, str]") -> "list[str]":
        from opcache.loader.watch import shell

        place, text = shell.text_of(command, cwd)
        if not shell.needs_gate(text):
            return command
        gate = self._look_for(shell.tools_in(text), given, is_certain=False)
        more.update(gate.compiler_variables(given) if gate else {})
        is_probe = gate is None and askers.asker() == askers.PROBE
        return command if place is None or is_probe else [*command[:place], shell.rerouted(text), *command[place + 1 :]]

    def _look_for(
        self,
        tools: "Sequence[str]",
        given: "Mapping[str, str]" = os.environ,
        cwd: str = "",
        by_home: bool = False,
        is_certain: bool = True,
    ) -> "Gate | None":
        """Have the gate offer these tools if it can, and return it; or None if the asker is to get no stand-in."""
        asker = askers.asker()
        if asker in (askers.PROBE, askers.ADAPTED, askers.DECLINED):
            return None
        from opcache.loader.cache import current_cache
        from opcache.loader.watch.gate import gate_of

        gate = self._gate = gate_of(current_cache(self._saved))
        if gate.is_busy():  # a package that opcache itself uses is asking
            return None
        gate.offer_recorded()
        for tool in tools:
            gate.look_for(tool, asker if is_certain else None, os.get_exec_path(given), cwd, by_home)
        # A stand-in need no longer be on the PATH on the chance that its tool is offered.
        self._put(gate.fronts())
        return gate

    def _stop(self) -> None:
        """Take the stand-ins away from this process's children."""
        for name in list(self._fronts):
            del self._fronts[name]
            os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)

    def _put(self, fronts: "Mapping[str, str]") -> None:
        if self._fronts["PATH"] != fronts["PATH"]:
            self._fronts.update(fronts)
            os.putenv("PATH", f"{fronts['PATH']}:{os.environ.get('PATH', os.defpath)}")

    def _which(self, original: "Callable[..., Any]") -> "Callable[..., Any]":
        def which(cmd: "Any", mode: int = os.F_OK | os.X_OK, path: "Any" = None) -> "Any":
            if isinstance(cmd, (str, bytes, os.PathLike)) and role_of(name := os.fsdecode(cmd)):
                self._look_for([name], is_certain=path is None)
            return original(cmd, mode, path)

        return which

    def _execute_child(self, original: "Callable[..., None]") -> "Callable[..., None]":
        def execute_child(process: "Any", args: "Any", executable: "Any", *rest: "Any") -> None:
            # Every Python from 3.9 on passes these in this order. `process.args` keeps what the caller gave.
            *before, cwd, env, startupinfo, flags, shell = rest[:8]
            is_one = isinstance(args, (str, bytes, os.PathLike))
            try:
                args = args if is_one else list(args)
                words = [*(["/bin/sh", "-c"] if shell else []), *map(os.fsdecode, [args] if is_one else args)]
                command = [os.fsdecode(executable or words[0]), *words[1:]]
                given = None if env is None else {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
                folder = os.fsdecode(cwd or "")
            except (TypeError, IndexError, AttributeError):
                command = []
            if command:  # or else Python is to raise its own error
                routed, env = self.routed(command, given, folder)
                args, executable, shell = (args, executable, shell) if routed == command else (routed, None, False)
            return original(process, args, executable, *before, cwd, env, startupinfo, flags, shell, *rest[8:])

        return execute_child
