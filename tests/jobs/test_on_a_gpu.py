"""Builds made with no GPU in sight, on a real one. OPCACHE_TEST_STORE may name a store that was built elsewhere.

In a rehearsal no device code runs, so each test goes only as far as the stand-ins can take it.
"""

import functools
import os
import shutil

import pytest
from harness import ROOT, meanings, module

pytestmark = pytest.mark.gpu
KERNEL = """
#include <cuda_runtime.h>
__global__ void architecture(int* found) {
#ifdef __CUDA_ARCH__
    *found = __CUDA_ARCH__;
#endif
}
static int run() {
    int *on_device, found = -1;
    cudaMalloc(&on_device, sizeof found);
    architecture<<<1, 1>>>(on_device);
    cudaMemcpy(&found, on_device, sizeof found, cudaMemcpyDeviceToHost);
    return found;
}
"""
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
STEPS_OF_CPU_ADAM = """
    import show_gpu, torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    weight, losses = torch.nn.Parameter(torch.arange(8.0)), []
    optimizer = DeepSpeedCPUAdam([weight], lr=0.1)
    for _ in range(5):
        loss = weight.square().sum()
        loss.backward(), optimizer.step(), losses.append(round(loss.item(), 2))
    print("losses", losses)
"""


@pytest.fixture(scope="module")
def store_with(new_gpu_site, gpu):
    """Returns a store that has this op. Each op is built apart, so that the tests need not wait for one another."""

    @functools.cache
    def store(op):
        if "OPCACHE_TEST_STORE" in os.environ:
            return os.path.abspath(os.environ["OPCACHE_TEST_STORE"])
        site = new_gpu_site()
        site.opcache("warm", op, "--gpu", gpu, env=NO_GPU)
        return site.store

    return store


@pytest.fixture
def site(new_gpu_site):
    return new_gpu_site()


def ops_loaded(site):
    return [(event["event"], event["name"]) for event in site.events() if event["kind"] == "deepspeed-op"]


@pytest.mark.xdist_group("fused_adam")
def test_fused_adam_on_a_bare_node_steps_as_torchs_adamw_does(site, store_with, bare, rehearsal):
    shutil.copytree(store_with("fused_adam"), site.store)
    site.script("""
        import torch
        from deepspeed.ops.adam import FusedAdam
        errors = {}
        for dtype in (torch.float32, torch.bfloat16):
            torch.manual_seed(0)
            start = torch.randn(100_000, device="cuda").to(dtype)
            ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.float().clone())
            options = {"lr": 0.05, "weight_decay": 0.1}
            optimizers = [FusedAdam([ours], **options), torch.optim.AdamW([theirs], **options)]
            for _ in range(10):
                ours.grad = torch.randn_like(ours)
                theirs.grad = ours.grad.float().clone()
                for optimizer in optimizers:
                    optimizer.step()
            errors[str(dtype)] = ((ours - theirs).norm() / (theirs - start).norm()).item()
        result(errors)
    """)
    if rehearsal:
        site.script("import show_gpu, deepspeed\nresult(dir(deepspeed.ops.op_builder.FusedAdamBuilder().load()))")
        assert "multi_tensor_adam" in site.run(under=bare).result
    else:
        errors = site.run(under=bare).result
        assert errors["torch.float32"] < 1e-4
        assert errors["torch.bfloat16"] < 0.05
    assert ops_loaded(site) == [("hit", "fused_adam")]


def test_the_main_job_trains_on_a_bare_node_with_stocks_losses(site, store_with, bare, rehearsal):
    shutil.copytree(store_with("cpu_adam"), site.store)
    job = ("python", site.script(STEPS_OF_CPU_ADAM) if rehearsal else ROOT / "examples/zero2_offload.py")
    assert site.call(*bare, "opcache", "run", "--", *job).losses == site.call(*job).losses != []
    assert ops_loaded(site) == [("hit", "cpu_adam")]


@pytest.mark.xdist_group("fused_adam")
def test_the_flags_are_those_that_stock_deepspeed_picks_on_this_gpu(site, store_with, gpu):
    shutil.copytree(store_with("fused_adam"), site.store)
    stock = site.call("python", ROOT / "tests/data/stock_commands.py", "FusedAdamBuilder").json["fused_adam"]
    (manifest,) = [manifest for manifest in site.manifests("fused_adam") if manifest["needs"]["gpu"] == gpu]
    assert meanings(manifest["provenance"]["commands"]) == meanings(stock)


def test_a_users_kernel_runs_and_the_loader_does_not_start_cuda(site, bare, gpu, rehearsal):
    site.write("ext.cu", module("run()", KERNEL))
    site.script("""
        import ctypes
        driver = ctypes.CDLL("libcuda.so.1")
        def started():
            return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
        from torch.utils import cpp_extension
        states = [started()]
        ext = cpp_extension.load("ext", ["ext.cu"])
        states.append(started())
        driver.cuInit(0)
        result([*states, started(), ext.value()])
    """)
    site.record("--gpu", gpu, env=NO_GPU)
    site.new_node()
    # Without this variable, torch's own `is_available` starts the driver while cpp_extension is imported.
    *states, architecture = site.run(under=bare, env={"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}).result
    assert states == [False, False, True]
    assert architecture == (-1 if rehearsal else int(gpu.replace(".", "")) * 10)


def test_a_build_for_another_gpu_is_a_miss_that_fills_itself(site, gpu, rehearsal):
    site.light_deepspeed()
    site.opcache("warm", "fused_adam", "--gpu", "7.5" if gpu != "7.5" else "8.0")
    job = "from deepspeed.ops.op_builder import FusedAdamBuilder; result(FusedAdamBuilder().load().value())"
    site.script(f"import show_gpu; {job}" if rehearsal else job)
    miss = site.miss()
    assert f"this node has sm_{gpu.replace('.', '')}" in miss.err
    site.fill(miss)
    assert site.run().result == 1
