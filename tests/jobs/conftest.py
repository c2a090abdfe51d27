import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import BIN, MAIN_JOB, ROOT


@pytest.fixture(scope="session")
def rehearsal():
    """The folder of the stand-ins for the driver under `ci/gpu rehearse`, and otherwise None."""
    return os.environ.get("OPCACHE_TEST_REHEARSAL")


@pytest.fixture(scope="session")
def gpu(rehearsal):
    """The compute capability of this machine's GPU, as torch reports it."""
    if rehearsal:
        return "9.0"
    probe = subprocess.run([sys.executable, ROOT / "tests/data/find_gpu.py"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"needs an NVIDIA GPU: {probe.stderr.strip()}")
    return json.loads(probe.stdout)["capability"]


@pytest.fixture(scope="session")
def new_gpu_site(new_site, gpu, rehearsal):
    """Makes sites that see this machine's GPU and CUDA toolkit."""

    def make():
        site = new_site()
        site.before_on("PATH", f"{BIN}:{os.environ['PATH']}")
        site.before_on("PYTHONPATH", ROOT / "tests/data")
        site.env.update({name: os.environ.get(name) for name in ("CUDA_HOME", "LIBRARY_PATH", "TRITON_LIBCUDA_PATH")})
        if rehearsal:
            site.before_on("LD_LIBRARY_PATH", rehearsal)
            site.env.update(STAND_IN_GPUS=gpu, TRITON_LIBCUDA_PATH=rehearsal)
        return site

    return make


@pytest.fixture(scope="session")
def main_job_store(new_site):
    if "OPCACHE_TEST_STORE" in os.environ:
        return os.environ["OPCACHE_TEST_STORE"]
    site = new_site()
    assert site.opcache("warm", "--json", *MAIN_JOB).statuses == {"cpu_adam": "built", "deepspeed_shm_comm": "built"}
    return site.store


@pytest.fixture
def main_job_site(new_site, main_job_store):
    """A site with the real ops of the main job. Its tests are in the group "main job", so that those are built once."""
    site = new_site()
    shutil.copytree(main_job_store, site.store, copy_function=shutil.copyfile)
    return site
