"""What the selectors need, and whether the stores have it for this node."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from opcache.adapters import adapter_named, kind_named
from opcache.adapters.protocol import CommandProducer
from opcache.adapters.registry import ADAPTERS, KINDS
from opcache.builder.report import FAILED, MISS
from opcache.builder.selected import goals_of
from opcache.diagnose.doctor import imports, stock, tools
from opcache.diagnose.doctor.notes import BUILD, REMARK, RISK, RUN, Case, Fact, Finding, Lacking, Note, Step, Then
from opcache.diagnose.doctor.tools import Needs
from opcache.environment.torch import torch_if_any
from opcache.loader.check import check
from opcache.model import verdict
from opcache.model.errors import NoTarget, NotInstalled, OpcacheError, UsageError
from opcache.model.goal import BuildGoal
from opcache.model.text import some_of
from opcache.recipes.selection import Selectors
from opcache.store import open_stores
from opcache.toolchain.candidates import stock_compilers

_FAULTS = {
    verdict.GPU: "binary-wrong-gpu-arch",
    verdict.CPU: "cpu-isa-mismatch",
    verdict.LIBRARY: "runtime-lib-missing",
}


def examine(selectors: Selectors, case: Case) -> Iterator[Note]:
    yield Step("working out what is needed", BUILD)
    torch, assumed = torch_if_any(case.scratch), False
    try:
        try:
            goals = goals_of(selectors, case.scratch, this_node=True, say=lambda _: None)
        except NoTarget:
            gpu, assumed = "gfx90a" if torch.hip else "8.0", True
            evidence = f"this is a GPU build of torch, so the answers are for --gpu {gpu}"
            yield Finding("no-gpu-at-build", REMARK, evidence, "Name the GPU that you train on, with `--gpu`.")
            goals = goals_of(replace(selectors, gpus=[gpu]), case.scratch, this_node=True, say=lambda _: None)
    except OpcacheError as error:
        if isinstance(error, UsageError) and not isinstance(error, NotInstalled):
            raise
        missing = isinstance(error, NotInstalled)
        yield Finding("package-missing" if missing else "package-broken", RUN, str(error).partition(". opcache")[0])
        yield Then(partial(imports.examine, _to_import(ADAPTERS)))
        return

    yield Then(partial(imports.examine, _to_import(["torch", *(KINDS[goal.request.kind] for goal in goals)])))
    needs = _needs_of([goal for goal in goals if not (goal.prebuilt or goal.skipped)])
    yield Fact("needed", some_of(list(dict.fromkeys(goal.request.name for goal in goals)), 12) or "nothing")
    yield Then(partial(tools.examine, needs))
    yield from [Then(stock.ninja), Then(partial(stock.answers, stock_compilers()[1]))] if needs.cxx else []
    if torch.cuda and not assumed and torch.node().gpus():
        yield from _driver(case)
    yield Step("searching the stores", RUN)
    yield from _hits(goals, case)


def _to_import(libraries: Iterable[str]) -> list[str]:
    return [library for library in dict.fromkeys(libraries) if adapter_named(library).is_imported_by_doctor]


def _needs_of(goals: Sequence[BuildGoal]) -> Needs:
    producers = ((goal, kind_named(goal.request.kind).producer()) for goal in goals)
    each = [(goal, one.tools(goal.request)) for goal, one in producers if isinstance(one, CommandProducer)]
    return Needs(
        cxx=any(needed.language == "c++" for _, needed in each),
        cc=any(needed.language == "c" for _, needed in each),
        gpus=sorted({str(target.gpu) for goal, needed in each if needed.device_code for target in goal.targets}),
        libaio=any(needed.libaio and not goal.optional for goal, needed in each),
        cuda_header=next((needed.cuda_header for _, needed in each if needed.cuda_header), None),
    )


def _driver(case: Case) -> Iterator[Note]:
    if torch_if_any(case.scratch).node().missing_versions("libcuda.so.1", (), ()) is None:
        yield Finding("libcuda-not-found", RUN, "a GPU is visible, but libcuda.so.1 cannot be loaded")
    else:
        with open("/proc/self/maps", errors="replace") as maps:
            stubs = {line.split(None, 5)[-1].strip() for line in maps if "/stubs/libcuda.so" in line}
        yield from (Finding("libcuda-not-found", RUN, f"libcuda.so.1 is the toolkit's stub, {stub}") for stub in stubs)


def _hits(goals: Sequence[BuildGoal], case: Case) -> Iterator[Note]:
    warnings: list[str] = []
    reports = check(
        goals, case.settings, open_stores(case.settings), case.node_folder and case.scratch, warnings.append
    )
    lacking = [report for report in reports if report.status in (MISS, FAILED) and not report.goal.optional]
    for report in lacking:
        for rejected in (rejected for result in report.results for rejected in result.verdicts[:1]):
            evidence = f"{report.goal.request.name}: {rejected.build.short} {rejected.reason}"
            fault = (
                "libstdcxx-too-old" if "this node's is older" in rejected.reason else _FAULTS.get(str(rejected.cause))
            )
            fix = "Run `opcache check` with the same selectors: it prints the command that fills this."
            yield Finding(fault or "cache-miss", RISK if fault else REMARK, evidence, fix)
    yield Lacking(list(dict.fromkeys(report.goal.request.name for report in lacking)))
