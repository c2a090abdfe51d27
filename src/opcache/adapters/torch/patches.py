"""What a job has changed in `cpp_extension` in its own process, which a worker's fresh import would not have."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from opcache.model.errors import Uncacheable

# A worker is given the job's value of each of these lists, and the job's answer to each of these functions.
DEVICE_LISTS = ("COMMON_NVCC_FLAGS", "COMMON_HIP_FLAGS", "COMMON_HIPCC_FLAGS")
DEVICE_FUNCTIONS = ("_get_cuda_arch_flags", "_get_rocm_arch_flags")
HOST_FUNCTIONS = ("include_paths", "_get_pybind11_abi_build_flags", "_get_glibcxx_abi_build_flags")
# Stand-ins for the folders that differ between machines, in an answer of `include_paths`.
TORCH, TOOLKIT = "<torch>", "<toolkit>"

_BUILD, _WRITE = "_write_ninja_file_and_build_library", "_write_ninja_file_to_build_library"
# They choose or check the toolchain, report progress, or serve other platforms, and so have no say in a key.
_HARMLESS = frozenset(
    "verify_ninja_availability is_ninja_available check_compiler_abi_compatibility check_compiler_ok_for_platform "
    "get_compiler_abi_compatibility_and_version _get_num_workers _wrap_compiler _get_hipcc_path CUDA_HOME ROCM_HOME "
    "HIP_HOME CUDNN_HOME SYCL_HOME _join_cuda_home _join_rocm_home _join_sycl_home logger warnings _get_vc_env "
    "SUBPROCESS_DECODE_ARGS COMMON_MSVC_FLAGS MSVC_IGNORE_CUDAFE_WARNINGS _COMMON_SYCL_FLAGS _SYCL_DLINK_FLAGS".split()
)
_UNKNOWN = object()


class Patches:
    """Compares the module with its state when it was hooked."""

    def __init__(self, module: ModuleType, imported_earlier: bool) -> None:
        self._module, self._names = module, vars(module)
        self._stock = {name: _state(value) for name, value in self._names.items()}
        self._may_be_patched = imported_earlier

    def changed(self, with_device: bool, also: tuple[str, ...] = ()) -> list[str]:
        """Return the changed names that a build depends on. `also` are compared, but not looked into."""
        if self._may_be_patched:
            self._stock.update(self._from_source())
            self._may_be_patched = False
        # ROCm's host commands get COMMON_HIP_FLAGS too.
        is_hip = self._names["torch"].version.hip
        unused = {*DEVICE_LISTS, *DEVICE_FUNCTIONS} - ({"COMMON_HIP_FLAGS"} if is_hip else set())
        skipped = _HARMLESS.union(() if with_device else unused)
        pending, seen, found = [_BUILD], {_BUILD}, [name for name in also if self._differs(name)]
        for name in pending:  # which grows
            if self._differs(name):
                found.append(name)
            elif isinstance(function := self._names.get(name), FunctionType) and function.__globals__ is self._names:
                used = sorted(set(_names_in(function.__code__)).intersection(self._stock) - skipped - seen)
                seen.update(used)
                pending += used
        return found

    def overrides(self, arguments: Mapping[str, Any], with_cuda: bool) -> dict[str, list[str]]:
        """Return the flags and folders that the changes give for these arguments of `_jit_compile`.

        Raises Uncacheable for a change that a worker cannot repeat.
        """
        changed = self.changed(with_cuda)
        functions = [name for name in changed if name in (*HOST_FUNCTIONS, *DEVICE_FUNCTIONS)]
        for name in changed:
            if name not in (*functions, *DEVICE_LISTS, "get_cxx_compiler"):
                raise Uncacheable(f"the job has changed torch's cpp_extension.{name}, which opcache cannot follow")
        try:
            found = {name: list(self._names[name]) for name in changed if name in DEVICE_LISTS}
            if "get_cxx_compiler" in changed:
                found["CXX"] = [str(self._names["get_cxx_compiler"]())]
            return {**found, **(self._answers(functions, {**arguments, "with_cuda": with_cuda}) if functions else {})}
        except Exception as error:
            raise Uncacheable(f"the job's own {' or '.join(changed)} in cpp_extension fails here: {error!r}") from None

    def _differs(self, name: str) -> bool:
        return name in self._stock and _state(self._names.get(name, _UNKNOWN)) != self._stock[name]

    def _answers(self, functions: list[str], arguments: Mapping[str, Any]) -> dict[str, list[str]]:
        """Run torch's code that gathers the flags, so that the job's functions get their usual arguments."""
        answers: dict[str, list[str]] = {}

        def noting(name: str) -> Callable[..., list[str]]:
            def call(*args: Any, **kwargs: Any) -> list[str]:
                answers[name] = list(map(str, self._names[name](*args, **kwargs)))
                return list(answers[name])

            return call

        # The others would look for a toolkit or a GPU, or write a file.
        silent: dict[str, Any] = dict.fromkeys(
            ("_write_ninja_file", *HOST_FUNCTIONS, *DEVICE_FUNCTIONS), lambda *_, **__: []
        )
        code = self._names[_WRITE].__code__
        write = FunctionType(code, {**self._names, **silent, **{name: noting(name) for name in functions}})
        home = "ROCM_HOME" if self._names["torch"].version.hip else "CUDA_HOME"
        real = self._names[home]
        self._names[home] = toolkit = real or f"/{TOOLKIT}"  # torch's own `include_paths` fails without one
        try:
            given = {name: arguments.get(name) for name in code.co_varnames[: code.co_argcount]}
            write(**{name: list(value or ()) if name.startswith("extra_") else value for name, value in given.items()})
        finally:
            self._names[home] = real
        if "include_paths" in answers:
            base, torch = arguments["build_directory"], self._names["_TORCH_PATH"]
            paths = (os.path.abspath(os.path.join(base, folder)) for folder in answers["include_paths"])
            answers["include_paths"] = [_portable(path, torch, os.path.abspath(toolkit)) for path in paths]
        return answers

    def _from_source(self) -> dict[str, object]:
        """Return the states that the module's file gives its lists, and an unknown one for each replaced function."""
        import ast

        with open(str(self._module.__file__), "rb") as file:
            statements = ast.parse(file.read()).body
        states: dict[str, object] = {}
        lists = {name: value for name, value in self._names.items() if name.startswith("IS_")}
        for statement in statements:
            if isinstance(statement, ast.FunctionDef):
                code = getattr(self._names.get(statement.name), "__code__", None)
                is_stock = code and (code.co_filename, code.co_name) == (self._module.__file__, statement.name)
                is_hook = code and os.path.dirname(code.co_filename) == os.path.dirname(__file__)
                states.update({} if is_stock or is_hook or statement.decorator_list else {statement.name: _UNKNOWN})
            elif not isinstance(statement, ast.ClassDef):
                used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
                if used & set(DEVICE_LISTS) and used <= {*lists, *DEVICE_LISTS}:
                    exec(compile(ast.Module([statement], []), "<cpp_extension>", "exec"), lists)
        return {**states, **{name: _state(lists[name]) for name in DEVICE_LISTS if name in lists}}


current: Patches | None = None  # set when cpp_extension is hooked


def _state(value: Any) -> object:
    if isinstance(value, FunctionType):
        return value, value.__code__, value.__defaults__
    return list(value) if isinstance(value, list) else [value]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _portable(folder: str, torch: str, toolkit: str) -> str:
    from opcache.native.folders import is_toolkits

    if f"{folder}/".startswith(f"{torch}/"):
        return TORCH + folder[len(torch) :]
    # A toolkit's home may be a conda prefix, which holds other libraries too.
    rest = folder.removeprefix(f"{toolkit}/include")
    return f"{TOOLKIT}/include{rest}" if rest != folder and (not rest or is_toolkits(rest[1:])) else folder
