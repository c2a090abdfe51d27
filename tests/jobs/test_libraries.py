"""Published libraries that opcache has no code for: each is recorded with no GPU, and then loaded on a bare node."""

import shutil
import sys
from typing import NamedTuple

import pytest
from compiling import outcomes
from harness import BARE_NODE, ROOT, cuda_toolkit, tool

pytestmark = pytest.mark.libraries
JOBS = ROOT / "tests/data/library_jobs.py"
HOPPER = {"STAND_IN_GPUS": "9.0"}


class Library(NamedTuple):
    packages: str  # as ci/packages names them
    result: object
    variables: dict = {}
    has_runs: bool = True  # False if it builds through torch, whose recipes have tests of their own
    cuda: str = "13"  # of the torch that it is built with


LIBRARIES = {
    "flashinfer": Library("flashinfer", [True, True], {"FLASHINFER_CUDA_ARCH_LIST": "9.0a"}),
    "tvm_ffi": Library("tvm-ffi", [2, 3, 4], {"TVM_FFI_CUDA_ARCH_LIST": "9.0"}),
    "sglang": Library("sglang", [1, 2, 3], HOPPER),
    "tilelang": Library("tilelang", True),
    "megatron": Library("megatron", [0, 0, 0, 1]),
    "rwkv": Library("rwkv", True, HOPPER, has_runs=False),
    "xlstm": Library("extensions", True, HOPPER, has_runs=False),
    # Newer torch needs C++20. ColossalAI asks for C++17, and nerfacc's `lerp` clashes with that of C++20.
    "colossalai": Library("extensions", 0.9, HOPPER, has_runs=False, cuda="12"),
    "nerfacc": Library("extensions", True, HOPPER, has_runs=False, cuda="12"),
    "gsplat": Library("extensions", True, {**HOPPER, "FAST_COMPILE": "1"}, has_runs=False, cuda="12"),
}


def on_another_node(site, name, library):
    """Run the job with no toolchain and no CUDA folder, and with the home, the venv and the library at other paths."""
    site.new_node(remember_trials=False)
    places = {sys.prefix: site.folder / "other/venv", tool(library.packages): site.folder / "other/site-packages"}
    mounts = [f"mkdir -p {new}; mount --bind {old} {new}" for old, new in places.items()]
    mounts += [f"mount -t tmpfs none {folder}" for folder in (*places, cuda_toolkit())]
    venv, packages = places.values()
    variables = {
        "HOME": str(site.node / "home"),
        "PATH": f"{venv}/bin:/usr/bin:/bin",
        "PYTHONPATH": site.env["PYTHONPATH"].replace(str(tool(library.packages)), str(packages)),
    }
    command = ("python", "-m", "opcache", "run", "--compile", "never", "--", "python", JOBS, name)
    return site.call(*site.mounting(*mounts), BARE_NODE, *command, env=variables)


@pytest.mark.parametrize("name", LIBRARIES)
def test_it_is_recorded_with_no_gpu_and_loads_on_a_bare_node(site, name):
    library, toolkit = LIBRARIES[name], {"CUDA_HOME": str(cuda_toolkit())}
    if cuda_toolkit().name != f"cuda{library.cuda}":
        pytest.skip(f"runs in the environment of CUDA {library.cuda}")
    site.before_on("PYTHONPATH", tool(library.packages))
    site.env.update(library.variables, FLASHINFER_NO_DOWNLOAD="1", HOME=str(site.folder / "home"))
    if "STAND_IN_GPUS" in library.variables:
        site.env.update(site.with_gpus("9.0"))
    recorded = site.opcache("warm", "--save-recipe", "job.toml", "--", "python", JOBS, name, env=toolkit)
    assert recorded.result == library.result

    served = on_another_node(site, name, library)
    assert served.result == library.result and set(outcomes(site)) == {"hit"}, served.text
    assert "opcache: warning" not in served.err and "looked for" not in served.err

    if library.has_runs:
        for folder in (site.store, site.folder / "home"):
            shutil.rmtree(folder, ignore_errors=True)
        site.new_node()
        site.opcache("warm", "--recipe", "job.toml", env={**toolkit, "STAND_IN_GPUS": None, "LD_LIBRARY_PATH": None})
        assert on_another_node(site, name, library).result == library.result


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "job"), [("flashinfer", "flashinfer_silu"), ("tilelang", "tilelang")])
def test_its_kernel_is_recorded_with_no_gpu_in_sight_and_computes_on_one(new_gpu_site, gpu, bare, name, job):
    site, arch = new_gpu_site(), gpu + "a" * (float(gpu) >= 9)
    site.before_on("PYTHONPATH", tool(name))
    site.env.update(FLASHINFER_NO_DOWNLOAD="1", FLASHINFER_CUDA_ARCH_LIST=arch, ARCH=f"sm_{arch.replace('.', '')}")
    hidden = {"CUDA_VISIBLE_DEVICES": "", "CUDA_HOME": str(cuda_toolkit()), "HOME": str(site.folder / "builder")}
    site.opcache("warm", "--", "python", JOBS, job, env=hidden)
    site.new_node()
    command = ("opcache", "run", "--compile", "never", "--", "python", JOBS, job)
    assert site.call(*bare, *command, env={"REAL_GPU": "1", "HOME": str(site.folder / "node")}).result is True
    assert set(outcomes(site)) == {"hit"}
