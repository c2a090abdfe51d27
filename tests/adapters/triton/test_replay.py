"""Record once, and rebuild with no GPU. Triton and its compilers are real; the GPU and its driver are stand-ins."""

import shutil

import pytest
from harness import ROOT, launching, tool

PUBLISHED = ROOT / "tests/data/published_kernels.py"
AMD = pytest.param("gfx942", "gfx90a", marks=pytest.mark.tritons((3, 5), (99, 0)))  # earlier ones need ROCm's linker


def move(site, triton):
    """To another machine: no store, and Triton at another path."""
    shutil.rmtree(site.store)
    triton.copy(site, "other")
    site.new_node()


@pytest.mark.slow
@pytest.mark.parametrize(("recorded", "other"), [("9.0", "8.0"), AMD])
def test_published_kernels_are_rebuilt_for_another_gpu_and_never_miss(site, triton, on, bare, recorded, other):
    site.with_published_kernels()
    site.env["TRITON_LIBHIP_PATH"] = str(site.write("rocm/libamdhip64.so", ""))
    site.opcache("warm", "--save-recipe", "job.toml", "--", "python", PUBLISHED, "8", env=on(recorded))
    move(site, triton)
    statuses = site.opcache("warm", "--recipe", "job.toml", "--gpu", other, "--json").statuses
    assert set(statuses.values()) == {"built"}
    assert len([name for name in statuses if name.endswith("_kernel")]) == 7

    triton.copy(site, "third")
    site.new_node()
    site.call(*bare, "opcache", "run", "--compile", "never", "--", "python", PUBLISHED, "8", env=on(other))
    assert {event["event"] for event in site.events()} == {"hit"}
    assert "wide_launcher" not in [event["name"] for event in site.events()]


@pytest.mark.matrix
@pytest.mark.every_triton
def test_each_named_gpu_gets_the_kernels_and_what_cannot_be_replayed_is_listed(site, triton, on, bare):
    shutil.copy(ROOT / "tests/data/own_kernels.py", site.write("project/gone.py", ""))
    shutil.copy(ROOT / "tests/data/own_kernels.py", site.folder / "project/kept.py")
    job = launching("""
        import kept
        kept.scale[(1,)](x, 1, 2.0, BLOCK=16, num_warps=2)
        kept.fill[(1,)](x, tl.float32) if triton.__version__ >= "3" else None
        if "ALL" in os.environ:
            import gone
            gone.scale[(1,)](x, 1, 2.0, BLOCK=64)
            @triton.jit
            def in_main(x):
                tl.store(x, 1.0)
            in_main[(1,)](x)
    """)
    site.script(job, "project/job.py")
    recording = ("warm", "--save-recipe", "project/job.toml", "--", "python", "project/job.py")
    assert (
        "cannot rebuild in_main: it is defined in the job's script"
        in site.opcache(*recording, env=on("9.0", ALL="1")).err
    )

    move(site, triton)
    project = (site.folder / "project").rename(site.folder / "moved project")
    (project / "gone.py").write_text("")
    selectors = ("--recipe", project / "job.toml", "--gpu", "8.0,8.6")
    ran = site.call("sh", "-c", site.opcache("check", *selectors[:2], "--gpu", "8.0", status=3).fill_command)
    assert "it is defined in the job's script" in ran.out
    assert "gone has no kernel named scale" in ran.out
    site.opcache("warm", *selectors)
    site.opcache("check", *selectors)
    site.new_node()
    for gpu in ("8.0", "8.6"):
        site.run(script=project / "job.py", under=bare, env=on(gpu))
    assert {event["event"] for event in site.events()} == {"hit"}


@pytest.mark.slow
def test_a_module_that_kills_its_importer_fails_its_own_kernels_alone(site, on):
    shutil.copy(ROOT / "tests/data/own_kernels.py", site.folder / "fatal.py")
    site.script(launching("import fatal\nfatal.fill[(1,)](x, tl.float32)\nscale[(1,)](x, 20, 2.0, BLOCK=32)"))
    site.record("--save-recipe", "job.toml", env=on("9.0"))
    site.write("fatal.py", "import os; os._exit(1)")
    ran = site.opcache("warm", "--recipe", "job.toml", "--gpu", "8.0", "--json", status=1)
    assert (ran.statuses["scale"], ran.statuses["fill"]) == ("built", "failed")
    assert "the process that imports fatal died" in ran.err


@pytest.mark.slow
def test_a_recording_builds_for_the_other_gpus_named_and_a_failure_stops_no_other_kernel(site, on):
    site.script(launching("scale[(1,)](x, 20, 2.0, BLOCK=32)\nfill[(1,)](x, tl.float8e4nv)"))
    ran = site.record("--gpu", "8.0,9.0", env=on("9.0"), status=1)
    found = {(r["name"], r["targets"][0]["gpu"]): r["status"] for r in ran.json["requests"] if "kernel" in r["kind"]}
    assert found.pop(("fill", "8.0")) == "failed"
    assert found == dict.fromkeys([("scale", "9.0"), ("fill", "9.0"), ("scale", "8.0")], "built")
    assert "fp8e4nv not supported" in ran.err


@pytest.mark.slow
@pytest.mark.tritons((3, 4), (99, 0))
def test_flash_linear_attentions_kernels_are_rebuilt_with_no_gpu(site, on, bare):
    site.before_on("PYTHONPATH", tool("fla"))
    job = ("python", ROOT / "tests/data/fla_kernels.py")
    site.opcache("warm", "--save-recipe", "job.toml", "--", *job, env=on("9.0"))
    shutil.rmtree(site.store)
    site.new_node()
    statuses = site.opcache("warm", "--recipe", "job.toml", "--gpu", "8.0", "--json").statuses
    assert "fused_recurrent_fwd_kernel" in statuses
    assert set(statuses.values()) == {"built"}
    site.new_node()
    assert site.call(*bare, "opcache", "run", "--compile", "never", "--", *job, env=on("8.0")).result == 1
    assert {event["event"] for event in site.events()} == {"hit"}


ASKS = """
import torch
torch.cuda.get_device_name(0)
OFFSET = tl.constexpr(torch.cuda.get_device_capability()[0])
"""
ALLOCATES = """
import torch
if torch.cuda.is_available() and "STAND_IN_GPUS" not in os.environ:
    torch.ones(1).cuda()
"""


@pytest.mark.slow
def test_modules_that_ask_torch_for_the_gpu_or_use_it_while_they_load_are_replayed(site, on):
    for name, text in {"asks": ASKS, "allocates": ALLOCATES}.items():
        site.write(f"{name}.py", (ROOT / "tests/data/own_kernels.py").read_text() + text)
    site.script(launching("import allocates, asks\nasks.fill[(1,)](x, tl.float32), allocates.marked[(1,)](x, 1)"))
    site.record("--save-recipe", "job.toml", env=on("9.0"))
    site.opcache("warm", "--recipe", "job.toml", "--gpu", "8.0")
    site.new_node()
    assert site.run(env=on("8.0")).result == 2


OWN_MANAGER = """
from triton.runtime.cache import FileCacheManager
import os

class Own(FileCacheManager):
    def __init__(self, key, **options):
        os.environ["TRITON_CACHE_DIR"] = os.path.abspath("own")
        super().__init__(key, **options)

    def get_file(self, name):
        path = os.path.join(self.cache_dir, name)
        return path if os.path.exists(path) else None
"""
TUNED_ON_TWO_RANKS = """
    import multiprocessing, random
    def rank():
        bench = lambda call, quantiles: [call() or random.SystemRandom().random()] * 3
        configs = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]
        triton.autotune(configs, ["n"], do_bench=bench)(scale)[(1,)](x, 20, 2.0)
    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(2)]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    assert [rank.exitcode for rank in ranks] == [0, 0]
"""


@pytest.mark.every_triton
@pytest.mark.tritons((3, 4), (99, 0))
def test_recording_twice_gives_the_same_recipe_whatever_the_store_and_tritons_cache_hold(site, on):
    site.write("manager.py", OWN_MANAGER)
    site.script(launching(TUNED_ON_TWO_RANKS))
    for name in ("first", "second"):
        site.record("--save-recipe", f"{name}.toml", env=on("9.0", TRITON_CACHE_MANAGER="manager:Own"))
    first = (site.folder / "first.toml").read_text()
    assert (first.count("own_kernels:scale"), first.count("[[timings]]")) == (3, 1)
    assert (site.folder / "second.toml").read_text() == first
    assert len(list(site.store.glob("v1/triton-autotune/**/*.zip"))) == 1
