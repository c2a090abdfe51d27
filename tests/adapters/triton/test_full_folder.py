"""Triton's modules and kernels, when its cache folder fills up or is cleaned away during a job."""

import pytest
from harness import launching

LAUNCHES = "scale[(1,)](x, 20, 2.0, BLOCK=32)\nscale[(1,)](x, 20, 2.0, BLOCK=64)\n"
FILL = """
import contextlib, itertools
with contextlib.suppress(OSError):
    for number in itertools.count():
        with open(f"{os.environ['OPCACHE_NODE_DIR']}/filler{number}", "wb") as file:
            file.write(bytes(2**14))
"""


@pytest.mark.slow
@pytest.mark.every_triton
@pytest.mark.parametrize("options", ["size=32m", "nr_inodes=200"])
def test_modules_and_kernels_are_held_in_memory(site, on, options):
    site.script(launching(LAUNCHES))
    site.run("missing", env=on("8.0"))
    site.new_node()
    in_memory = "[os.path.realpath(f'/proc/self/fd/{number}') for number in os.listdir('/proc/self/fd')]"
    more = "scale[(1,)](x, 20, 2.0, BLOCK=128)"
    site.script(launching(f"{FILL}{LAUNCHES}{more}", f"[stand_in_device.launches(), {in_memory}]"))
    under = site.mounting(f"mount -t tmpfs -o {options},mode=700 none {site.node}")
    launches, files = site.run("kernels", under=under, env=on("8.0")).result
    held = [file for file in files if file.startswith("/memfd:")]
    assert launches == 3
    assert held
    assert all(".so" in file for file in held)  # a kernel's files are not kept open
    assert [event["event"] for event in site.events() if event["name"] == "scale"] == ["hit", "hit", "build"]


def test_triton_does_not_make_the_node_folder_again_with_the_jobs_umask(site, on):
    clean = "import shutil; os.umask(0o002); shutil.rmtree(os.environ['OPCACHE_NODE_DIR'])\n"
    site.script(launching(f"{clean}{LAUNCHES}", "os.stat(os.environ['OPCACHE_NODE_DIR']).st_mode & 0o777"))
    assert site.run("missing", env=on("8.0")).result == 0o700
