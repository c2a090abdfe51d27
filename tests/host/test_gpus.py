"""Which GPUs a job may use. NVML and AMD's devices are stand-ins."""

import pytest

from opcache.host import gpu

LOST, UNKNOWN_ERROR = "0.15", "0.999"
BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def seen(site, gpus, visible=None, cuda_major=12, **variables):
    site.script(f"""
        from opcache.host import gpu, node
        gpus = node.ThisNode(None, False, {cuda_major}).gpus()
        result([gpus, gpu.order_hint(gpus)])
    """)
    env = {**site.with_gpus(*gpus), "CUDA_VISIBLE_DEVICES": visible, **variables}
    return site.call("python", "job.py", env=env).result


@pytest.mark.parametrize(("visible", "expected"), [("", []), ("-1", []), ("NoDevFiles", []), ("1,-1,0", ["9.0"])])
def test_the_visible_gpus_end_at_the_first_invalid_entry(site, visible, expected):
    assert seen(site, ["8.0", "9.0"], visible, **BY_BUS) == [expected, None]


def test_an_index_that_may_mean_either_gpu_comes_with_advice(site):
    gpus, hint = seen(site, ["8.9", "6.1"], "0")
    assert gpus == ["6.1", "8.9"]
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in hint


def test_a_gpu_that_cuda_13_cannot_use_does_not_count(site):
    assert seen(site, ["8.9", "6.1"], "0", cuda_major=13) == [["8.9"], None]


@pytest.mark.parametrize(
    ("other", "visible", "expected"),
    [(LOST, "GPU-1", ["9.0"]), (LOST, None, ["9.0"]), (UNKNOWN_ERROR, "GPU-1", ["9.0"]), (UNKNOWN_ERROR, None, None)],
)
def test_a_failed_gpu_rejects_builds_only_if_the_job_may_use_it(site, other, visible, expected):
    assert seen(site, [other, "9.0"], visible)[0] == expected


def test_the_gpus_are_asked_about_again_when_the_job_chooses_others(site):
    site.script("""
        from opcache.host.node import ThisNode
        node = ThisNode(None, False)
        before, os.environ["CUDA_VISIBLE_DEVICES"] = node.gpus(), "GPU-0"
        result([before, node.gpus()])
    """)
    assert site.call("python", "job.py", env={**site.with_gpus("8.0"), "CUDA_VISIBLE_DEVICES": ""}).result == [
        [],
        ["8.0"],
    ]


def test_an_amd_gpu_with_no_topology_is_unidentified_until_it_is_named(site, monkeypatch):
    monkeypatch.setattr(gpu, "KFD_NODES", str(site.folder / "nodes"))
    monkeypatch.setattr(gpu, "AMD_DEVICES", [site.folder / "kfd", site.folder / "dxg"])
    monkeypatch.delenv("PYTORCH_ROCM_ARCH", raising=False)
    assert gpu.visible(amd=True) == ()
    site.write("dxg", "")
    assert gpu.visible(amd=True) is None
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx1100;gfx1151")
    assert gpu.visible(amd=True) is None
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx1151")
    assert gpu.visible(amd=True) == ("gfx1151",)
