import shutil

import pytest
from harness import ROOT

from opcache.environment.torch import installed_torch

RELEASE = tuple(int(part) for part in installed_torch(None).version.split(".")[:2])
HAS_TRACES = RELEASE >= (2, 8)


def stock(site, *command, env=None):
    """Run a command without opcache, and with torch's caches of graphs off."""
    off = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
    return site.call(*command, env={"TORCHINDUCTOR_CACHE_DIR": str(site.folder / "stock"), **off, **(env or {})})


def outcomes(site, kind):
    return [event["event"] for event in site.events() if event["kind"] == f"inductor-{kind}"]


def cases(site, *names, mode="never", under=(), **options):
    command = ("opcache", "run", "--compile", mode, "--", "python", "compiled_cases.py", *names)
    return site.call(*under, *command, **options).result


def with_cases(site):
    shutil.copy(ROOT / "tests/data/compiled_cases.py", site.folder)
    return site


@pytest.fixture
def job(site):
    return with_cases(site)
