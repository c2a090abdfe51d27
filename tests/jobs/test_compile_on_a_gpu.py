"""torch.compile on a real GPU. Inductor cannot lower a graph for the stand-in, so a rehearsal uses the CPU."""

import pytest

pytestmark = pytest.mark.gpu
JOB = """
    import torch
    from torch._inductor import graph
    from torch._inductor.runtime import benchmarking
    counts = {"lowered": 0, "timed": 0}
    def counted(owner, method, what):
        original = getattr(owner, method)
        def counting(*args, **kwargs):
            counts[what] += 1
            return original(*args, **kwargs)
        setattr(owner, method, counting)
    counted(graph.GraphLowering, "run", "lowered")
    for method in ("benchmark", "benchmark_gpu"):
        counted(benchmarking.benchmarker, method, "timed")

    def step(device):
        torch._dynamo.reset(), torch.manual_seed(0)
        layers = torch.nn.Linear(61, 250), torch.nn.GELU(), torch.nn.LayerNorm(250), torch.nn.Linear(250, 8)
        model, x = torch.nn.Sequential(*layers).to(device), torch.randn(512, 61).to(device)
        loss = torch.compile(lambda x: model(x).softmax(1)[:, 0].sum(), mode=os.environ["MODE"])(x)
        loss.backward()
        return [loss.item(), model[0].weight.grad.sum().item()]

    if __name__ == "__main__":
        devices = ["cpu"] if "STAND_IN_GPUS" in os.environ else range(torch.cuda.device_count())
        values = []
        for device in devices[-1:] if "LAST" in os.environ else devices:
            if device != "cpu":
                torch.cuda.set_device(device)
            values = step(device)
        result([counts, values])
"""


@pytest.mark.parametrize("mode", ["default", "max-autotune-no-cudagraphs"])
def test_a_second_job_lowers_and_benchmarks_nothing_on_the_last_of_the_recorded_devices(new_gpu_site, bare, mode):
    site = new_gpu_site()
    site.script(JOB)
    site.env["MODE"] = mode
    if visible := site.env.get("CUDA_VISIBLE_DEVICES", site._callers_gpus.get("CUDA_VISIBLE_DEVICES", "0,1")):
        site.env["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:2])  # so the last is device 1, if there is one
    counts, recorded = site.call("opcache", "warm", "--", "python", "job.py").result
    assert counts["lowered"] >= 2
    site.new_node()
    assert site.run(under=bare, env={"LAST": "1"}).result == [{"lowered": 0, "timed": 0}, recorded]
    assert {event["event"] for event in site.events() if event["kind"] != "inductor-trace"} == {"hit"}
    stock = site.call("python", "job.py", env={"LAST": "1", "TORCHINDUCTOR_CACHE_DIR": str(site.folder / "stock")})
    assert recorded == pytest.approx(stock.result[1], rel=1e-3, abs=1e-4)  # its own timings may choose other kernels
