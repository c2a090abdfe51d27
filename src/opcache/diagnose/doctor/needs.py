"""What the selectors need, and whether the stores have it for this node."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from opcache.adapters.deepspeed.catalogue import ops_of
from opcache.adapters.torch.request import has_device_code
from opcache.builder.report import FAILED, MISS
from opcache.diagnose.doctor import imports, stock, tools
from opcache.diagnose.doctor.notes import BUILD, REMARK, RISK, RUN, Case, Fact, Finding, Lacking, Note, Step, Then
from opcache.diagnose.doctor.tools import Needs
from opcache.environment.torch import torch_if_any
from opcache.loader.check import check
from opcache.model import verdict
from opcache.model.errors import NoTarget, NotInstalled, OpcacheError, UsageError
from opcache.model.goal import BuildGoal
from opcache.model.request import DEEPSPEED_OP, TORCH_EXTENSION, TRITON_MODULE
from opcache.model.text import some_of
from opcache.recipes.selection import Selectors, select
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
            goals = select(selectors, case.scratch, this_node=True, say=lambda _: None)
        except NoTarget:
            gpu, assumed = "gfx90a" if torch.hip else "8.0", True
            evidence = f"this is a GPU build of torch, so the answers are for --gpu {gpu}"
            yield Finding("no-gpu-at-build", REMARK, evidence, "Name the GPU that you train on, with `--gpu`.")
            goals = select(replace(selectors, gpus=[gpu]), case.scratch, this_node=True, say=lambda _: None)
    except OpcacheError as error:
        if isinstance(error, UsageError) and not isinstance(error, NotInstalled):
            raise
        missing = isinstance(error, NotInstalled)
        yield Finding("package-missing" if missing else "package-broken", RUN, str(error).partition(". opcache")[0])
        yield Then(partial(imports.examine, ["torch", "deepspeed"]))
        return

    with_deepspeed = any(goal.request.kind == DEEPSPEED_OP for goal in goals)
    yield Then(partial(imports.examine, ["torch", *["deepspeed"] * with_deepspeed]))
    needs = _needs_of([goal for goal in goals if not (goal.prebuilt or goal.skipped)])
    yield Fact("needed", some_of(list(dict.fromkeys(goal.request.name for goal in goals)), 12) or "nothing")
    yield Then(partial(tools.examine, needs))
    yield from [Then(stock.ninja), Then(partial(stock.answers, stock_compilers()[1]))] if needs.cxx else []
    if torch.cuda and not assumed and torch.node().gpus():
        yield from _driver(case)
    yield Step("searching the stores", RUN)
    yield from _hits(goals, case)


def _needs_of(goals: Sequence[BuildGoal]) -> Needs:
    def needs_toolkit(goal: BuildGoal) -> bool:
        request = goal.request
        if request.kind == DEEPSPEED_OP:
            return ops_of(request.spec["accelerator"])[request.name].has_device_code
        return request.kind == TORCH_EXTENSION and has_device_code(request.spec["sources"])

    kinds, certain = {goal.request.kind for goal in goals}, [goal for goal in goals if not goal.optional]
    return Needs(
        cxx=not kinds.isdisjoint((DEEPSPEED_OP, TORCH_EXTENSION)),
        cc=TRITON_MODULE in kinds,
        gpus=sorted({str(target.gpu) for goal in filter(needs_toolkit, goals) for target in goal.targets}),
        libaio=any(goal.request.kind == DEEPSPEED_OP and goal.request.name in ("async_io", "gds") for goal in certain),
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
