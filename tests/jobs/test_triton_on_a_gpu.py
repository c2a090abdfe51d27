"""Triton on a real GPU with the compilers hidden. OPCACHE_TEST_STORE may name a store that was built elsewhere.

In a rehearsal the kernels are compiled and launched, and compute nothing.
"""

import os
import shutil
from importlib.metadata import version

import pytest
from harness import ROOT, package_folder

pytestmark = pytest.mark.gpu
PUBLISHED = ("python", ROOT / "tests/data/published_kernels.py", "40")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def site(new_gpu_site):
    site = new_gpu_site()
    site.with_published_kernels()
    return site


def triton_release():
    return tuple(map(int, version("triton").split(".")[:2]))


def stock(site, *command):
    folders = {name: str(site.folder / name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
    return site.call(*command, env=folders).result


def test_published_kernels_give_stocks_bits_through_the_wide_launcher(site, gpu, bare):
    if not (3, 1) <= triton_release() <= (3, 6):
        pytest.skip("needs Triton 3.1 to 3.6, which have a wide launcher")
    if "OPCACHE_TEST_STORE" in os.environ:
        shutil.copytree(os.environ["OPCACHE_TEST_STORE"], site.store, ignore=lambda *_: ["launcher"])
    else:
        site.opcache("warm", "triton", "--gpu", gpu, env=NO_GPU)
    assert site.call(*bare, "opcache", "run", "--", *PUBLISHED).result == stock(site, *PUBLISHED)
    modules = {event["name"] for event in site.events() if event["kind"] == "triton-module"}
    assert modules == {"cuda_utils", "wide_launcher"}


def test_a_recipe_rebuilt_with_no_gpu_in_sight_gives_stocks_bits_and_never_misses(site, gpu, bare):
    site.opcache("warm", "--save-recipe", "job.toml", "--", *PUBLISHED)
    shutil.rmtree(site.store)
    site.opcache("warm", "--recipe", "job.toml", "--gpu", gpu, env=NO_GPU)
    site.new_node()
    assert site.call(*bare, "opcache", "run", "--compile", "never", "--", *PUBLISHED).result == stock(site, *PUBLISHED)
    assert {event["event"] for event in site.events()} == {"hit"}


def test_a_second_job_benchmarks_nothing(site, bare, rehearsal):
    if triton_release() < (3, 4):
        pytest.skip("needs Triton 3.4 or later, whose autotuner can be served timings")
    site.script("""
        import torch, triton
        from own_kernels import scale
        device, options = "cuda", {}
        if "STAND_IN_GPUS" in os.environ:
            import stand_in_device
            device, options = "cpu", {"do_bench": lambda call, quantiles: [call() or 1] * 3}
        configs = [triton.Config({"BLOCK": n}) for n in (32, 64)]
        tuned = triton.autotune(configs, ["n"], restore_value=["x"], **options)(scale)
        x = torch.ones(20, device=device)
        tuned[(1,)](x, 20, 2.0)
        result([hasattr(tuned, "bench_time"), tuned.best_config.kwargs, x.sum().item()])
    """)
    site.opcache("warm", "triton")
    first = site.run("kernels", under=bare).result
    site.new_node()
    assert (first[0], site.run(under=bare).result) == (True, [False, first[1], 20 if rehearsal else 40])


def test_torch_compile_gets_its_kernels_in_its_workers_too(site, bare):
    if "def wait_pool_ready" not in (package_folder("torch") / "_inductor/async_compile.py").read_text():
        pytest.skip("needs a torch whose AsyncCompile has wait_pool_ready, such as 2.11")
    shutil.copy(ROOT / "tests/data/inductor_kernel.txt", site.folder)
    site.script("""
        import torch
        from torch._inductor.async_compile import AsyncCompile
        if __name__ == "__main__":
            AsyncCompile.warm_pool(), AsyncCompile.wait_pool_ready()
            if "STAND_IN_GPUS" in os.environ:  # Inductor cannot lower a graph for the stand-in
                kernel, _ = AsyncCompile().triton("generated", open("inductor_kernel.txt").read()).future.result()
                values = [len(kernel.compile_results)]
            else:
                x = torch.arange(4096, device="cuda").view(64, 64) / 4096
                values = torch.compile(lambda x: (x.sin() * 2 + x).softmax(1))(x).flatten()[::500].tolist()
            result([os.getpid(), values])
    """)
    site.env["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
    site.record(env={"TORCHINDUCTOR_CACHE_DIR": str(site.folder / "recording")})
    site.new_node()
    process, values = site.run(under=bare, env={"TORCHINDUCTOR_CACHE_DIR": str(site.folder / "job")}).result
    assert values == stock(site, "python", "job.py")[1]
    assert {event["event"] for event in site.events()} == {"hit"}
    assert any(event["kind"] == "triton-kernel" and event["pid"] != process for event in site.events())
