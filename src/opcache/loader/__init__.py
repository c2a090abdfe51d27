"""The loader: it waits for a library that has an adapter to be imported, and then answers its builds.

Every Python under `opcache run` or `opcache enable` imports this module, so it imports nothing that is not loaded
already, and does nothing until one of those libraries is. Read `cache.py` for what happens then.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, ClassVar


def _watched() -> "dict[str, str | None]":
    """Return the registry's modules. Its file is run, not imported, because that would import its package too."""
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "adapters", "registry.py")
    file_loader: Any = type(__spec__.loader)
    registry: dict[str, Any] = {}
    exec(file_loader("registry", path).get_code("registry"), registry)
    return registry["WATCHED"]  # type: ignore[no-any-return]


_STARTERS = ("subprocess", "shutil")  # the modules through which a job starts tools, and looks for them
WATCHED = {**_watched(), **dict.fromkeys(_STARTERS)}
saved: "dict[str, Any]" = {}  # the settings that `opcache enable` saved


def disabled() -> bool:
    return os.environ.get("OPCACHE_DISABLE", "").lower() not in ("", "0", "false", "no", "off")


def install(settings: "dict[str, Any] | None" = None) -> None:
    """Start watching. The .pth file of `opcache enable` calls this, so its name and argument are fixed."""
    saved.update(settings or {})
    if disabled() or any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Watcher())
    if sys.executable and not (sys.argv or [""])[0].endswith("/watch/tools/main.py"):  # a stand-in is not watched
        _Variables.install()
    for name in WATCHED:
        if isinstance(sys.modules.get(name), type(sys)) and sys.modules[name].__name__ == name:  # not a mock
            _hook(sys.modules[name], lambda: None)


def _hook(module: "ModuleType", execute: "Callable[[], None]") -> None:
    """Start the cache, and have the module's adapter hook it. `execute` runs the module's own code."""
    library = WATCHED[module.__name__]
    if library is None:
        execute()
    if module.__name__ in _STARTERS:
        _Variables.call_watch("patch", module)
        return
    try:
        from opcache.adapters import adapter_named
        from opcache.loader.cache import current_cache
    except ImportError:
        if os.path.exists(__file__):
            raise
        if library:  # opcache was uninstalled after this process had started
            execute()
        return

    cache = current_cache(saved)
    if library:
        cache.remake_folders()
        adapter_named(library).patch(module, execute, cache)


class _Variables(dict):  # type: ignore[type-arg]
    """Takes the place of the dict inside `os.environ`, to see reads of CUDA_HOME and hide the stand-ins' variables.

    Those are set for native code and for child processes alone, so that what the job's Python finds does not change.
    """

    fronts: "ClassVar[dict[str, str]]" = {}  # what goes before each variable's own value; `watch/paths.py` has more
    _watch: "Any" = None

    @classmethod
    def install(cls) -> None:
        import atexit

        tools, data = os.path.join(os.path.dirname(__file__), "watch", "tools"), cls(vars(os.environ)["_data"])
        vars(os.environ)["_data"] = vars(os.environb)["_data"] = data
        # Until the job looks for a tool, it is not known which are offered. A stand-in for one that is not just fails.
        folders = ["gnu", "ninja", "cuda", "which"]
        for folder, program in (("clang", "clang"), ("slurm", "srun")):
            folders += [folder] * any(os.path.exists(f"{one}/{program}") for one in os.getenv("PATH", "").split(":"))
        cls.fronts.update(PATH=":".join(f"{tools}/{name}" for name in folders), COMPILER_PATH=f"{tools}/inner")
        cls.fronts.update(_OPCACHE_PYTHON=sys.executable, _OPCACHE_JOB=os.urandom(8).hex())
        for name, front in cls.fronts.items():
            entries = [] if name[0] == "_" else os.fsdecode(data.get(name.encode(), b"")).split(":")
            os.environ[name] = ":".join(entry for entry in entries if "/opcache/loader/watch/tools/" not in entry)
            if not os.environ[name]:
                del data[name.encode()]
                os.putenv(name, f"{front}:{os.defpath}" if name == "PATH" else front)

        def system(command: "Any") -> int:
            return stock(cls.call_watch("shell_command", command) or command)

        def spawning(start: "Any") -> "Any":
            def spawn(path: "Any", argv: "Any", env: "Any", **options: "Any") -> "Any":
                return start(*(cls.call_watch("spawned", path, argv, env) or (path, argv, env)), **options)

            return spawn

        stock, os.system = os.system, system
        for name in ("posix_spawn", "posix_spawnp", "execve"):  # their `env` would lack the stand-ins' variables
            setattr(os, name, spawning(getattr(os, name)))
        atexit.register(lambda: any(os.times()[2:4]) and cls.call_watch("at_exit"))  # if it has had children

    @classmethod
    def call_watch(cls, method: str, *arguments: object) -> "Any":
        try:
            if cls.fronts and cls._watch is None:
                from opcache.loader.watch.hooks import Watch

                cls._watch = cls._watch or Watch(saved, cls.fronts)
            return cls._watch and getattr(cls._watch, method)(*arguments)
        except ImportError:
            if os.path.exists(__file__):  # or else opcache was uninstalled after this process had started
                raise
        return None

    def __getitem__(self, name: bytes) -> "Any":
        if name == b"CUDA_HOME" or name == b"CUDA_PATH":
            self.call_watch("read_cuda_home")
        return dict.__getitem__(self, name)

    def __setitem__(self, name: bytes, value: bytes) -> None:
        dict.__setitem__(self, name, value)
        if front := self.fronts.get(os.fsdecode(name)):
            os.putenv(name, b":".join(filter(None, [os.fsencode(front), value])))


class _Watcher:
    """An import finder that lets the others find each watched module, and wraps the loader that they return."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name not in WATCHED or name in self._asking:
            return None
        self._asking.add(name)  # another import hook may ask every finder in turn too
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._asking.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _HookingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _HookingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        _hook(module, lambda: self._loader.exec_module(module))
