"""Make an archive of a finished compilation, and add it to the stores."""

from __future__ import annotations

import io
from collections.abc import Sequence

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from opcache.builder.audit import audit
from opcache.builder.compilation import Compilation
from opcache.builder.report import Progress
from opcache.environment.torch import Torch
from opcache.host.memo import read_bytes
from opcache.host.node import NamedNode
from opcache.model.build import Build, Manifest, Needs
from opcache.model.errors import BuildError
from opcache.model.request import digest_of
from opcache.model.verdict import lacking_library
from opcache.store import Store, add_to_each
from opcache.store.archive import origin, pack


def publish(
    work: Compilation, stores: Sequence[Store], sign_key: str | None, torch: Torch, progress: Progress
) -> Build:
    audit(work)
    try:
        binary = read_bytes(f"{work.folder}/{work.output}")
        needs = Needs(
            work.target,
            work.exact_gpu,
            *linked_libraries(binary),
            work.cpu_features,
            work.ptx,
            work.request.links,
        )
    except (OSError, ELFError) as error:
        raise BuildError(f"not published: the linker left no usable {work.output} ({error})") from None
    provenance = {
        **origin(work.seconds),
        "toolchain": str(work.toolchain),
        "commands": [*(command for command, _ in work.compiles), work.link],
    }
    files = {work.output: digest_of(binary)}
    manifest = Manifest(work.request.inputs, work.request.key, needs, files, work.output, provenance)
    archive = pack(manifest, {work.output: binary}, sign_key)

    here = needs._replace(runpath=work.request.expanded(needs.runpath))
    lacking = lacking_library(here, NamedNode(work.results[0].target, torch.node()))
    if lacking:
        progress.warn(f"{work.label} would be a miss here: it {lacking}")
    add_to_each(stores, archive.build.path, archive.data)
    return archive.build


def linked_libraries(binary: bytes) -> tuple[dict[str, tuple[str, ...]], tuple[str, ...]]:
    """Each shared library with the symbol versions used from it, and the folders that the binary names for them."""
    elf = ELFFile(io.BytesIO(binary))
    libraries: dict[str, tuple[str, ...]] = {}
    folders: list[str] = []
    for section in elf.iter_sections("SHT_DYNAMIC"):
        for tag in section.iter_tags():
            if tag.entry.d_tag == "DT_NEEDED":
                libraries[tag.needed] = ()
            folders += (getattr(tag, "runpath", "") or getattr(tag, "rpath", "")).split(":")
    for section in elf.iter_sections("SHT_GNU_verneed"):
        for library, versions in section.iter_versions():
            libraries[library.name] = tuple(sorted(version.name for version in versions))
    return libraries, tuple(folder for folder in folders if folder.startswith(("/", "$ORIGIN", "${ORIGIN}")))
