import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import ROOT, package_folder, tool


class Triton:
    """This environment's own, or else one that ci/packages has installed."""

    def __init__(self):
        release = f"triton-{os.environ.get('OPCACHE_TEST_TRITON', '3.6.0')}"
        self.own = find_spec("triton") is not None
        self.folder = package_folder("triton") if self.own else tool(release) / "triton"
        version = re.search(r"__version__ = '(\d+)\.(\d+)", (self.folder / "__init__.py").read_text())
        self.version = (int(version[1]), int(version[2]))

    def copy(self, site, into):
        """Move the site to the same Triton at another path."""

        def place(source, copy):
            os.symlink(source, copy) if os.path.getsize(source) > 2**21 else shutil.copy2(source, copy)

        shutil.copytree(self.folder, site.folder / into / "triton", copy_function=place)
        site.before_on("PYTHONPATH", site.folder / into)


def pytest_collection_modifyitems(items):
    """`@pytest.mark.tritons(FIRST, LAST)` leaves a test out for other releases."""
    limited = [(item, mark.args) for item in items for mark in item.iter_markers("tritons")]
    try:
        version = Triton().version
    except pytest.skip.Exception:
        return
    for item, (first, last) in limited:
        if not first <= version <= last:
            items.remove(item)


@pytest.fixture(scope="session")
def triton():
    return Triton()


@pytest.fixture(scope="session")
def libraries(new_site, triton):
    """A folder with stand-ins for libcuda and NVML."""
    site = new_site()
    folder = Path(site.with_gpus()["LD_LIBRARY_PATH"])
    site.before_on("PYTHONPATH", triton.folder.parent)
    site.call("python", ROOT / "tests/data/make_libcuda.py", folder)
    return folder


@pytest.fixture
def on(libraries):
    """The variables of a node with this GPU. Without them there is neither a GPU nor a driver."""
    return lambda gpu, **more: {"LD_LIBRARY_PATH": str(libraries), "STAND_IN_GPUS": gpu, **more}


@pytest.fixture
def site(site, triton):
    if not triton.own:
        site.before_on("PYTHONPATH", triton.folder.parent)
    site.before_on("PYTHONPATH", ROOT / "tests/data")
    return site
