"""Inductor's own autotuner, on the stand-in for a GPU. A counter takes the place of the clock."""

import pytest
from adapters.inductor.conftest import outcomes
from adapters.triton.conftest import libraries, on, triton  # noqa: F401
from harness import ROOT

pytestmark = pytest.mark.inductor
START = """
    import stand_in_device, types, torch
    name = os.environ.get("STAND_IN_MODEL", "Stand-in")
    about = types.SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=132, gcnArchName=name)
    import torch._inductor.codecache, torch._inductor.runtime.triton_heuristics
    torch.cuda.get_device_properties, torch.cuda.is_initialized = lambda _=None: about, lambda: True
"""


@pytest.fixture
def site(site, triton, on):  # noqa: F811
    site.before_on("PYTHONPATH", triton.folder.parent)
    site.before_on("PYTHONPATH", ROOT / "tests/data")
    site.env.update(on("9.0"), TORCHINDUCTOR_COMPILE_THREADS="1")
    return site


def test_a_kernels_configs_are_timed_once_for_each_model_of_gpu(site, bare):
    source = (ROOT / "tests/data/inductor_kernel.txt").read_text()
    source = source.replace('"x": 128', '"x": 1048576').replace('"autotune_pointwise": False', '"max_autotune": True')
    source = source.replace('"kernel_name"', '"spill_threshold": 2**31, "kernel_name"')  # the stand-in makes up spills
    site.write("generated.txt", source)
    site.script(
        START
        + """
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime import triton_heuristics as tuning
    torch._inductor.config.use_static_cuda_launcher = False
    for name in ("current_device", "synchronize", "get_raw_stream", "exchange_device", "maybe_exchange_device"):
        setattr(CudaInterface, name, staticmethod(lambda *_: 0))
    timed = []
    def clock(*args, **kwargs):
        timed.append(1)
        return int(os.environ["SLOPE"]) * len(timed)
    tuning.benchmarker.benchmark = clock
    tuning.CachingAutotuner.copy_args_to_cpu_if_needed = lambda *_, **__: {}
    kernel = AsyncCompile().triton("generated", open("generated.txt").read())
    kernel.autotune_to_one_config(torch.ones(128), 128)
    result([len(timed), str(kernel.launchers[0].config)])
    """
    )
    timed, winner = site.call("opcache", "warm", "--", "python", "job.py", env={"SLOPE": "-1"}).result
    assert timed > 1
    site.new_node()
    assert site.run(under=bare, env={"SLOPE": "1"}).result == [0, winner]
    assert outcomes(site, "timings") == ["hit"]
    site.new_node()
    again, other = site.run(under=bare, env={"SLOPE": "1", "STAND_IN_MODEL": "Another"}).result
    assert (again, other != winner) == (timed, True)


def test_the_choice_to_pad_a_matmul_is_kept_for_each_model_of_gpu(site):
    site.script(
        START
        + """
    from torch._inductor.fx_passes import pad_mm
    before = pad_mm.get_cached_should_pad("a matmul")
    if before is None:
        pad_mm.set_cached_should_pad("a matmul", False)
    result(before)
    """
    )
    assert site.run().result is None
    site.new_node()
    assert site.run().result is False
    site.new_node()
    assert site.run(env={"STAND_IN_MODEL": "Another"}).result is None
