"""Choose a toolchain: the first candidates that pass their trials together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Optional, TypeVar

from opcache.faults.catalogue import command_for
from opcache.model.target import gpu_label
from opcache.settings import Settings
from opcache.toolchain import candidates, homes
from opcache.toolchain.parts import Compiler, Demands, Toolchain, Toolkit
from opcache.toolchain.rejection import NoToolchain, Rejected, Rejection
from opcache.toolchain.trials import Trials

T = TypeVar("T")
U = TypeVar("U")
_Programs = tuple[Optional[str], Optional[str], Optional[str]]  # a C compiler, a C++ compiler and nvcc
ANY_GPU = "8.0"  # to try nvcc on, where no flag names a GPU; every CUDA from 11 on knows it


class Chooser:
    def __init__(self, demands: Demands, settings: Settings, node_folder: str, first: _Programs = (None,) * 3) -> None:
        self._demands, self._first = demands, first
        self._settings = settings
        self._folder = node_folder
        self._trials = Trials(demands, node_folder)
        self._tried: dict[tuple[str, str], Compiler | Rejection] = {}
        self._chosen: dict[tuple[bool, str | None], Toolchain] = {}
        self._for_c: Toolchain | None = None
        self._others: dict[_Programs, Chooser] = {}

    def preferring(self, cc: str | None, cxx: str | None, nvcc: str | None) -> Chooser:
        """Return a chooser for another library than torch, which tries that library's own choice of tools first."""
        if (first := (cc, cxx, nvcc)) not in self._others:
            demands = replace(self._demands, hip=None, any_cuda=self._demands.cuda is None)
            self._others[first] = Chooser(demands, self._settings, self._folder, first)
        return self._others[first]

    def ninja(self) -> str:
        return self._ninja[0]

    def toolchain(self, with_gpu: bool, gpu: str | None) -> Toolchain:
        """Return a toolchain. Raise NoToolchain if no compiler or ninja works, or the user's chosen toolkit fails."""
        if (with_gpu, gpu) not in self._chosen:
            self._chosen[with_gpu, gpu] = self._for_gpu(gpu) if with_gpu else self._for_host()
        return self._chosen[with_gpu, gpu]

    def c_toolchain(self, cuda_header: str | None) -> Toolchain:
        """Return a toolchain for Triton's modules: a C compiler, and a stub of the GPU's driver to link against."""
        if self._for_c is None:
            rejected: list[Rejection] = []
            programs = candidates.c_compilers(self._settings.cc, self._settings.cxx, self._first[:2])
            for compiler in _passing(programs, self._trials.c_compiler, rejected):
                try:
                    stub = cuda_header and homes.stub_driver_folder(cuda_header, compiler, self._folder)
                except Rejected as failure:
                    rejected.append(failure.rejection)
                    continue
                variables = (("TRITON_LIBCUDA_PATH", stub),) if stub else ()
                self._for_c = Toolchain("", compiler, gpu_environment=variables, passed_over=tuple(rejected))
                return self._for_c
            absent = Rejection("gcc, clang", "compiler-missing", "none is named by CC, on PATH or in a usual place")
            raise self._nothing_works("no working C compiler was found", rejected or [absent])
        return self._for_c

    def with_cuda_files(self, host: Toolchain, is_own: Callable[[str], bool]) -> Toolchain:
        """Add CUDA's headers and libraries for host code, which needs no nvcc that works.

        `is_own` tells which of their folders count as the toolchain's.
        """
        nvccs = candidates.nvccs(self._settings.cuda_home, self._cuda_major)
        found = next(_passing(nvccs, self._trials.cuda, []), None)
        whole = self._with_toolkit(host, host.compiler, found and self._trials.cuda_layout(found, host.compiler))
        return replace(whole, own_folders=tuple(filter(is_own, whole.own_folders)))

    def _for_host(self) -> Toolchain:
        rejected: list[Rejection] = []
        compiler = next(self._compilers(rejected), None)
        if compiler is None:
            absent = Rejection("g++, clang++", "compiler-missing", "none is named by CXX, on PATH or in a usual place")
            raise self._nothing_works("no working C++ compiler was found", rejected or [absent])
        ninja, broken = self._ninja
        folders = (*compiler.system_folders, *map(os.path.realpath, self._demands.include_folders))
        return Toolchain(ninja, compiler, own_folders=folders, passed_over=(*broken, *rejected))

    def _for_gpu(self, gpu: str | None) -> Toolchain:
        """Return a toolchain for a GPU. If no toolkit works, it builds only host code, and `no_toolkit` says why."""
        host, rejected = self._for_host(), list[Rejection]()
        if gpu is None:
            reason = NoToolchain("no GPU is visible, so the target is unknown. Name it with `opcache warm --gpu`", [])
            return replace(self._with_toolkit(host, host.compiler, None), no_toolkit=reason)
        found = next(self._rocm(host, gpu, rejected) if self._demands.hip else self._cuda(gpu, rejected), None)
        if found:
            return replace(self._with_toolkit(host, *found), passed_over=(*host.passed_over, *rejected))
        name, program = ("ROCm", "hipcc") if self._demands.hip else ("CUDA", "nvcc")
        absent = Rejection(program, f"{name.lower()}-toolkit-not-found", "none is on PATH or in a usual place")
        reason = self._nothing_works(
            f"no working {name} toolchain for {gpu_label(gpu)} was found", rejected or [absent]
        )
        if self._settings.rocm_home if self._demands.hip else self._settings.cuda_home:
            raise reason
        return replace(self._with_toolkit(host, host.compiler, None), no_toolkit=reason)

    def _compilers(self, rejected: list[Rejection]) -> Iterator[Compiler]:
        """Yield the compilers that work, trying each only when it is needed. Those without OpenMP come last."""
        bound = bool(self._settings.cc or self._settings.cxx)
        without_openmp = []
        for pair in candidates.compilers(self._settings.cc, self._settings.cxx, self._first[:2]):
            if pair not in self._tried:
                try:
                    self._tried[pair] = self._trials.compiler(*pair, must_load_here=not bound)
                except Rejected as failure:
                    self._tried[pair] = failure.rejection
            result = self._tried[pair]
            if isinstance(result, Rejection):
                rejected += [result] if result not in rejected else []
            elif result.openmp:
                yield result
            else:
                without_openmp.append(result)
        yield from without_openmp

    def _cuda(self, gpu: str, rejected: list[Rejection]) -> Iterator[tuple[Compiler, Toolkit]]:
        nvccs = candidates.nvccs(self._settings.cuda_home, self._cuda_major, self._first[2])
        for found in _passing(nvccs, self._trials.cuda, rejected):
            for compiler in self._compilers([]):
                try:
                    toolkit = self._trials.cuda_layout(found, compiler)
                    home = homes.cuda_home(toolkit, self._cuda_major, compiler, self._folder)
                    self._trials.nvcc(toolkit, home, compiler, gpu)
                    yield compiler, toolkit
                except Rejected as failure:
                    rejected.append(failure.rejection)
                    if failure.rejection.fault in ("unsupported-gpu-arch", "cuda-headers-missing"):
                        break  # no other compiler would help

    def _rocm(self, host: Toolchain, gpu: str, rejected: list[Rejection]) -> Iterator[tuple[Compiler, Toolkit]]:
        hipccs = candidates.hipccs(self._settings.rocm_home)
        for toolkit in _passing(hipccs, lambda hipcc: self._trials.rocm(hipcc, gpu), rejected):
            yield host.compiler, toolkit

    def _with_toolkit(self, host: Toolchain, compiler: Compiler, toolkit: Toolkit | None) -> Toolchain:
        if self._demands.hip:
            variable = "ROCM_HOME"
            home = toolkit.root if toolkit else homes.empty_rocm_home(self._folder, self._demands.hip)
            folders = [home]
        else:
            variable = "CUDA_HOME"
            try:
                home = homes.cuda_home(toolkit, self._cuda_major, compiler, self._folder)
            except Rejected as failure:
                raise self._nothing_works("no CUDA home could be composed", [failure.rejection]) from None
            folders = [folder for some in homes.cuda_folders(toolkit, self._cuda_major) for folder in some]
        return replace(
            host,
            compiler=compiler,
            toolkit=toolkit,
            gpu_environment=((variable, home),),
            own_folders=(*host.own_folders, *compiler.system_folders, *map(os.path.realpath, folders)),
        )

    @cached_property
    def _ninja(self) -> tuple[str, list[Rejection]]:
        rejected: list[Rejection] = []
        program = next(_passing(candidates.ninjas(), self._trials.ninja, rejected), None)
        if program is None:
            absent = Rejection("ninja", "ninja-missing", "it is neither in this environment nor on PATH")
            raise self._nothing_works("no working ninja was found", rejected or [absent])
        return homes.ninja_link(program, self._folder), rejected

    @property
    def _cuda_major(self) -> int:
        return int((self._demands.cuda or "0").partition(".")[0])

    def _nothing_works(self, headline: str, rejected: list[Rejection]) -> NoToolchain:
        fixes = dict.fromkeys(command_for(one.fault, self._demands.cuda, self._demands.hip) for one in rejected)
        message = "\n  ".join([headline, *map(str, rejected)]) + "\n  ".join(["\nTo mend it without root:", *fixes])
        return NoToolchain(message, rejected)


def _passing(items: Iterable[T], trial: Callable[[T], U], rejected: list[Rejection]) -> Iterator[U]:
    for item in items:
        try:
            yield trial(item)
        except Rejected as failure:
            rejected.append(failure.rejection)
