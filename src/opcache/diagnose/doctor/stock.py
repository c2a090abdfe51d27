"""The tools that torch and Triton would take by themselves: the first that they find, working or not."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence

from opcache.diagnose.doctor.notes import STOCK, Case, Fact, Finding, Note, Step
from opcache.environment.torch import Torch, torch_if_any
from opcache.host import process
from opcache.toolchain import candidates
from opcache.toolchain.demands import demands_of
from opcache.toolchain.parts import Compiler, Toolchain
from opcache.toolchain.rejection import Rejected
from opcache.toolchain.trials import Trials

_HEADERS = ("cuda_runtime.h", "cusparse.h", "cublas_v2.h", "cusolverDn.h")  # which ATen's own include
_LIBRARIES = ("libcudart.so", "libcurand.so")
_SYSTEM = ("/usr/include", "/usr/local/include", "/usr/lib64", f"/usr/lib/{os.uname().machine}-linux-gnu")


def ninja(case: Case) -> Iterator[Note]:
    program = shutil.which("ninja")
    if program is None:
        yield Finding("ninja-missing", STOCK, "there is no ninja on PATH")
        return
    yield Step(f"{program} --version", STOCK, if_stuck="ninja-broken")
    try:
        Trials(demands_of(torch_if_any(case.scratch)), case.scratch or "").ninja(program)
    except Rejected as error:
        yield _finding(error)


def answers(program: str, case: Case) -> Iterator[Note]:
    """A trial that is slow may only be starved of CPU, but this takes no time."""
    yield Step(f"{program} --version", STOCK, if_stuck="compiler-missing")
    process.run([program, "--version"], process.clean_environment(), case.seconds * 2)


def compilers(
    cxx: bool, cc: bool, gpus: Sequence[str], torch: Torch, trials: Trials, proved: Sequence[Toolchain]
) -> Iterator[Note]:
    """`proved` need no second trial."""
    parts, compiler = [], None
    if cxx:
        pair = candidates.stock_compilers()
        try:
            compiler = trials.compiler(*pair, must_load_here=True)
        except Rejected as error:
            yield _finding(error)
        parts += [str(compiler or pair[1]), shutil.which("ninja") or "no ninja"]
    if cc:
        parts.append(f"{candidates.stock_c_compiler()} for Triton")
        try:
            trials.c_compiler(candidates.stock_c_compiler())
        except Rejected as error:
            yield _finding(error)
    home, name = candidates.stock_home(bool(torch.hip)), "ROCm" if torch.hip else "CUDA"
    parts += [f"{name} in {home}" if home else f"no {name}"] if gpus else []
    yield Fact("stock JIT", ", ".join(parts) or "needs no toolchain")
    try:
        if gpus and home is None:
            raise Rejected(
                name, f"{name.lower()}-toolkit-not-found", f"{name.upper()}_HOME is not set, and none is on PATH"
            )
        for gpu in gpus:
            if torch.hip:
                trials.rocm(f"{home}/bin/hipcc", gpu)
            else:
                yield from _cuda(str(home), gpu, compiler, trials, proved)
    except Rejected as error:
        yield _finding(error)


def _cuda(
    home: str, gpu: str, compiler: Compiler | None, trials: Trials, proved: Sequence[Toolchain]
) -> Iterator[Note]:
    if ":" in home:
        yield Finding("cuda-toolkit-not-found", STOCK, f"CUDA_HOME is {home}", "It is one folder: remove the colon.")
        return
    toolkit = trials.cuda(f"{home}/bin/nvcc")
    if compiler is None:
        return
    toolkit = trials.cuda_layout(toolkit, compiler)

    def absent(names: Sequence[str], folders: Sequence[str], *variables: str) -> str:
        named = [folder for variable in variables for folder in os.environ.get(variable, "").split(":") if folder]
        searched = [*folders, *named, *compiler.system_folders, *_SYSTEM]
        return ", ".join(name for name in names if not any(os.path.exists(f"{folder}/{name}") for folder in searched))

    if headers := absent(_HEADERS, [f"{home}/include", *toolkit.include_folders], "CPATH", "CPLUS_INCLUDE_PATH"):
        yield Finding("cuda-headers-missing", STOCK, f"{home} has no {headers}")
    if libraries := absent(_LIBRARIES, [f"{home}/lib64", f"{home}/lib"], "LIBRARY_PATH"):
        yield Finding("cuda-lib-not-linkable", STOCK, f"{home} has no {libraries}")
    if not any(one.toolkit == toolkit and one.compiler == compiler for one in proved):
        trials.nvcc(toolkit, home, compiler, gpu)


def _finding(error: Rejected) -> Finding:
    return Finding(error.rejection.fault, STOCK, f"{error.rejection.candidate}: {error.rejection.evidence}")
