"""Driver modules and launchers, with real Triton and gcc. The GPU and its driver are stand-ins."""

import os
import shutil

import pytest
from harness import ROOT, conda_gcc, launching

START = "import stand_in_device, triton\nd = triton.runtime.driver\nresult(getattr(d, 'active', d).utils is not None)"


@pytest.mark.matrix
@pytest.mark.every_triton
def test_the_driver_module_is_built_with_no_driver_and_hits_on_a_bare_node_after_a_move(site, triton, on, bare):
    site.script(START)
    miss = site.miss(under=bare, env=on("8.0"))
    assert "opcache warm triton --gpu 8.0 " in miss.fill_command
    site.fill(miss)
    (manifest,) = site.manifests("cuda_utils")
    assert (manifest["needs"]["libraries"]["libcuda.so.1"], manifest["needs"]["runpath"]) == ([], [])

    triton.copy(site, "moved")
    site.new_node()
    # Triton's own key changes with the first of these, and it cannot start without the second.
    slim = site.mounting(*(f"mount --bind /dev/null {p}" for p in (shutil.which("file"), "/sbin/ldconfig") if p))
    assert site.run(under=[*slim, *bare], env=on("9.0")).result is True
    assert [(event["event"], event["name"]) for event in site.events()] == [("hit", "cuda_utils")]
    assert set(site.opcache("check", "triton", "--gpu", "9.0", "--json").statuses.values()) == {"hit"}
    assert "needs libcuda.so.1, which this node lacks" in site.opcache("check", "triton", status=3).out


@pytest.mark.matrix
@pytest.mark.tritons((3, 1), (3, 2))
def test_a_job_that_dies_of_a_gcc_without_stdatomic_runs_with_no_compiler_after_warm(site, on, bare):
    # conda-forge has no gcc as old as 4.8, so this is its 7.5 without the header that 4.8 lacks.
    cc, cxx = conda_gcc("gcc-old")
    site.first_on_path(cc, cxx)
    header = site.call(cc, "-print-file-name=include/stdatomic.h").out.strip()
    shutil.copytree(os.path.dirname(header), site.folder / "include", ignore=lambda *_: ["stdatomic.h"])
    old_gcc = site.mounting(f"mount --bind {site.folder}/include {os.path.dirname(header)}")
    site.script(launching("scale[(1,)](x, 20, 2.0, BLOCK=32)"))
    assert "stdatomic.h: No such file" in site.call(*old_gcc, "python", "job.py", env=on("8.0"), status=1).err

    assert "first/cc: gcc-too-old: " in site.call(*old_gcc, "opcache", "warm", "triton", "--gpu", "8.0").err
    site.new_node()
    assert site.run("kernels", under=bare, env=on("8.0")).result == 1
    assert [event["name"] for event in site.events()] == ["cuda_utils", "scale", "wide_launcher"]


@pytest.mark.matrix
@pytest.mark.every_triton
@pytest.mark.tritons((3, 1), (3, 6))
def test_the_wide_launcher_does_what_each_exact_one_does(site, on, bare):
    script = ROOT / "tests/data/generated_launches.py"
    exact = site.call("python", script, env=on("9.0", TRITON_CACHE_DIR=str(site.folder / "stock"))).result
    site.opcache("warm", "triton")
    wide = site.run(script=script, under=bare, env=on("9.0")).result
    assert (set(exact["wide"]), set(wide["wide"])) == ({False}, {True})
    assert [pair for pair in zip(exact["outcomes"], wide["outcomes"]) if pair[0] != pair[1]][:3] == []
    kinds = {outcome[2][0] for outcome in exact["outcomes"] if len(outcome) == 3}
    assert kinds >= {0, 1, "TypeError", "OverflowError", "ValueError", "RuntimeError"}


def test_a_recorded_launcher_is_served_as_it_is_and_what_the_wide_one_cannot_serve_is_explained(site, on, bare):
    site.script("""
        import opcache
        from launchers import is_wide, launcher
        found = []
        for kinds in json.loads(os.environ["KINDS"]):
            try:
                found.append(is_wide(launcher(kinds)))
            except opcache.CacheMiss as miss:
                found.append(str(miss))
        result(found)
    """)
    recorded = site.record(env=on("9.0", KINDS='[["i32"]]'))
    assert recorded.statuses == {"cuda_utils": "built", "launcher": "built", "wide_launcher": "built"}
    site.new_node()
    kinds = str([["i32"], ["i64"], ["nvTmaDesc"], ["i32"] * 200]).replace("'", '"')
    exact, wide, descriptor, long = site.run(under=bare, env=on("9.0", KINDS=kinds)).result
    assert (exact, wide) == (False, True)
    assert "the wide launcher cannot stand in: it passes a TMA descriptor by value" in descriptor
    assert "the wide launcher cannot stand in: it has 202 parameters" in long


@pytest.mark.every_triton
def test_hip_utils_is_built_with_no_rocm_and_a_miss_names_the_runtime_that_it_embeds(site):
    runtimes = [site.write(f"{name}/libamdhip64.so", "") for name in ("one", "two")]
    one, two = ({"TRITON_LIBHIP_PATH": str(runtime)} for runtime in runtimes)
    assert "cannot locate libamdhip64.so" in site.opcache("warm", "triton", "--gpu", "gfx942", status=1).err
    assert site.opcache("warm", "triton", "--gpu", "gfx942", "--json", env=one).statuses == {"hip_utils": "built"}
    site.script("""
        import contextlib, triton
        with contextlib.suppress(Exception):  # it goes on to open the runtime, which is an empty file
            triton.backends.backends["amd"].driver.__init__.__globals__["HIPUtils"]()
    """)
    site.run(env=one, status=None)
    assert [(event["event"], event["name"]) for event in site.events()] == [("hit", "hip_utils")]
    miss = site.opcache("check", "triton", "--gpu", "gfx942", env=two, status=3).out
    assert f"built for the HIP runtime at {runtimes[0]}; this is {runtimes[1]}" in miss


def test_triton_needs_neither_torch_nor_deepspeed_nor_a_cxx_compiler_and_is_in_the_default(site):
    site.script("sys.modules.update(torch=None, deepspeed=None)\nfrom opcache.cli import main\nsys.exit(main())")
    no_cxx = site.mounting(f"mount --bind /dev/null {os.path.realpath(shutil.which('g++'))}")
    ran = site.call(*no_cxx, "python", "job.py", "warm", "--json")
    assert ran.statuses == {"cuda_utils": "built", "wide_launcher": "built"}
