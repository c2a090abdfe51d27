"""The toolchain that opcache would put together. Each tool is really run, and no earlier trial counts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opcache.diagnose.doctor import stock
from opcache.diagnose.doctor.notes import BUILD, STOCK, Case, Fact, Finding, Note, Step
from opcache.environment.torch import torch_if_any
from opcache.toolchain.choose import Chooser
from opcache.toolchain.demands import demands_of
from opcache.toolchain.parts import Toolchain
from opcache.toolchain.rejection import NoToolchain, Rejected, Rejection
from opcache.toolchain.trials import Trials


class Needs(NamedTuple):
    cxx: bool
    cc: bool
    gpus: list[str]  # for which there is device code
    libaio: bool
    cuda_header: str | None


def examine(needs: Needs, case: Case) -> Iterator[Note]:
    if case.scratch is None:  # that has been reported
        return
    torch = torch_if_any(case.scratch)
    demands = demands_of(torch)
    chooser, trials = Chooser(demands, case.settings, case.scratch), Trials(demands, case.scratch)
    chosen: list[Toolchain] = []
    yield Step("trying compilers", BUILD)
    try:
        for gpu in needs.gpus or [""] * needs.cxx:
            chosen.append(chooser.toolchain(bool(gpu), gpu or None))
            yield from _findings(chosen[-1].no_toolkit.rejections if chosen[-1].no_toolkit else [])
        if needs.libaio:
            trials.libaio(chosen[0].compiler)
    except NoToolchain as error:
        yield from _findings(error.rejections)
    except Rejected as error:
        yield from _findings([error.rejection])
    try:
        chosen += [chooser.c_toolchain(needs.cuda_header)] if needs.cc else []
    except NoToolchain as error:
        yield from _findings(error.rejections)
    used = "; ".join(dict.fromkeys(map(str, chosen[: max(len(needs.gpus), 1)])))
    yield Fact("opcache", used or ("no toolchain works" if needs.cxx or needs.cc else "needs no toolchain"))
    for rejection in dict.fromkeys(rejection for toolchain in chosen for rejection in toolchain.passed_over):
        yield Fact("passed over", str(rejection))

    yield Step("trying the compilers that stock JIT would use", STOCK)
    yield from stock.compilers(needs.cxx, needs.cc, needs.gpus, torch, trials, chosen)


def _findings(rejections: Sequence[Rejection]) -> Iterator[Finding]:
    firsts = {rejection.fault: rejection for rejection in reversed(rejections)}
    for rejection in firsts.values():
        yield Finding(rejection.fault, BUILD, f"{rejection.candidate}: {rejection.evidence}")
