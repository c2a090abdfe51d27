"""`opcache show`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from opcache.cli.builds import Visit, is_meant, nothing_named, with_manifests
from opcache.cli.parser import settings_of
from opcache.cli.status import DONE, FAILED
from opcache.cli.text import show, show_json
from opcache.model.build import Build
from opcache.model.text import some_of


def run(arguments: Namespace) -> int:
    settings, what, names = settings_of(arguments), arguments.what, set()
    visit, builds = Visit(settings), list[dict[str, Any]]()

    def wanted(build: Build) -> bool:
        names.add(build.parts[1])
        return is_meant(what, build)

    visit.each(lambda store: builds.extend(with_manifests(store, wanted)))
    if not builds and visit.failed:
        return FAILED
    if not builds:
        raise nothing_named(what, settings, names)
    if arguments.json:
        show_json({"builds": builds})
    else:
        show("\n\n".join("\n".join(_lines(build)) for build in builds))
    return FAILED if visit.failed or any(build["error"] for build in builds) else DONE


def _lines(build: dict[str, Any]) -> Iterator[str]:
    yield f"{build['name']} ({build['kind']}) for {build['target']}"
    yield f"  archive: {build['store']}/{build['path']}"
    manifest = build["manifest"]
    if manifest is None:
        yield f"  {build['error']}"
        return
    yield f"  key: {build['key']}"
    yield from (f"    {name}: {value}" for name, value in manifest["fields"].items())
    if manifest["sources"]:
        yield f"    files: {some_of(sorted(manifest['sources']), 5)}"
    yield "  needs:"
    needs = manifest["needs"]
    without = [name for name, used in needs.get("cpu_features", {}).items() if not used]
    yield f"    cpu: {needs['cpu'] or 'any'}" + (f", without {', '.join(without)}" if without else "")
    yield f"    gpu: {needs['gpu'] or 'any'}" + (", exactly" if needs["exact_gpu"] else "")
    for library, versions in needs["libraries"].items():
        yield f"    {library}" + (f": {' '.join(versions)}" if versions else "")
    yield "  provenance:"
    for name, value in manifest["provenance"].items():
        yield f"    {name}:" + (
            "".join(f"\n      {item}" for item in value) if isinstance(value, list) else f" {value}"
        )
