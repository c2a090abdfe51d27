"""Make and publish what needs no toolchain: Triton's kernels, and the timings that a recipe carries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing

from opcache.adapters.triton import replay
from opcache.adapters.triton.autotuning import TIMINGS
from opcache.builder.compilation import label_of
from opcache.builder.report import BUILT, FAILED, Progress, Report
from opcache.model.errors import BuildError, StoreError
from opcache.model.request import TRITON_AUTOTUNE, TRITON_KERNEL, Inputs
from opcache.settings import Settings
from opcache.store import Store, add_to_each
from opcache.store.archive import pack_product

KINDS = (TRITON_KERNEL, TRITON_AUTOTUNE)


def build(
    reports: Sequence[Report],
    stores: Sequence[Store],
    slots: int,
    settings: Settings,
    node_folder: str,
    progress: Progress,
) -> None:
    def publish(report: Report, files: Mapping[str, bytes], main: str, seconds: float) -> None:
        result = report.results[0]
        try:
            archive = pack_product(report.goal.request, files, main, seconds, settings.sign_key)
            add_to_each(stores, archive.build.path, archive.data)
            result.status, result.build = BUILT, archive.build
        except (BuildError, StoreError) as error:
            result.status, result.error = FAILED, str(error)

    kernels = [report for report in reports if report.goal.request.kind == TRITON_KERNEL and report.lacking()]
    tasks = [(report.goal.request.spec["entry"], report.goal.request.spec["gpu"]) for report in kernels]
    with closing(replay.answers(tasks, slots, settings.build_timeout, node_folder, build=True)) as answers:
        for index, answer in answers:
            request, result = kernels[index].goal.request, kernels[index].results[0]
            if "inputs" not in answer:
                result.status, result.error = FAILED, answer.get("error") or answer["skipped"]
            elif Inputs(*answer["inputs"]) != request.inputs:
                result.status, result.error = FAILED, "not published: its hash is not the same from one run to the next"
            else:
                result.seconds = answer["seconds"]
                publish(kernels[index], answer["files"], answer["main"], answer["seconds"])
            progress.finished(label_of(request, result.target), result)

    for report in reports:
        if report.goal.request.kind == TRITON_AUTOTUNE and report.lacking():
            publish(report, {TIMINGS: report.goal.request.spec["timings"].encode()}, TIMINGS, 0)
