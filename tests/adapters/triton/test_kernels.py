"""Kernels and timings, with real Triton and its ptxas. The GPU and its driver are stand-ins."""

import shutil

import pytest
from harness import ROOT, launching

SCALE = launching("scale[(1,)](x, 20, 2.0, BLOCK=int(os.environ.get('BLOCK', 32)))")


@pytest.fixture
def site(site):
    site.opcache("warm", "triton")
    site.script(SCALE)
    return site


def kernel_events(site):
    return [event["event"] for event in site.events() if event["kind"] == "triton-kernel"]


def test_a_kernel_compiled_once_is_served_elsewhere_and_a_new_one_is_a_miss_under_never(site, triton, on, bare):
    ran = site.run("kernels", under=bare, env=on("9.0"))
    assert "opcache: compiled the Triton kernel scale in " in ran.err
    assert "1 compiled (scale)" in ran.err

    triton.copy(site, "moved")
    site.new_node()
    assert [site.run(under=bare, env=on("9.0")).result for _ in range(2)] == [1, 1]
    assert kernel_events(site) == ["hit", "hit"]
    assert "built for gpu sm_90; this is sm_80\n" in site.miss(env=on("8.0")).err
    miss = site.miss(env=on("9.0", BLOCK="64"))
    assert "built for constants BLOCK=32; this is BLOCK=64\n" in miss.err
    site.fill(miss, env=on("9.0", BLOCK="64"))
    site.new_node()
    assert site.run(env=on("9.0", BLOCK="64")).result == 1


READS = """
import os, types, triton, triton.language as tl
ONE, TWO, THREE = map(int, os.environ["VALUES"].split())
GLOBAL = tl.constexpr(ONE) if triton.__version__ >= "3" else ONE
settings = types.ModuleType("settings")
settings.VALUE = tl.constexpr(TWO) if triton.__version__ >= "3" else TWO

@triton.jit
def passed(x):
    return THREE_HERE

@triton.jit
def called(x):
    return GLOBAL

@triton.jit
def by_global(x):
    tl.store(x, called(x))

@triton.jit
def by_attribute(x):
    tl.store(x, settings.VALUE)

@triton.jit
def by_function(x, F: tl.constexpr):
    tl.store(x, F(x))
"""


@pytest.mark.matrix
@pytest.mark.every_triton
def test_what_a_kernel_reads_is_in_its_key_where_tritons_own_hash_leaves_it_out(site, triton, on):
    code = """
        import reads
        kernels = [reads.by_global[(1,)](x.int()), reads.by_attribute[(1,)](x.int())]
        if triton.__version__ >= "3.3":  # before, a launch refuses a function
            kernels.append(reads.by_function[(1,)](x.int(), reads.passed))
    """
    site.script(launching(code, "[n in k.asm['ttir'] for k, n in zip(kernels, os.environ['VALUES'].split())]"))
    for values in ("1111 2222 3333", "4444 5555 6666"):
        site.write("reads.py", READS.replace("THREE_HERE", values[-4:]))
        assert set(site.run("missing", env=on("9.0", VALUES=values)).result) == {True}
    assert set(kernel_events(site)) == {"build"}


def test_a_damaged_file_on_the_node_is_fetched_again_and_a_recording_sees_past_the_jobs_own_folder(site, on):
    site.script(
        launching("os.environ['TRITON_CACHE_DIR'] = 'own'\nsize = len(scale[(1,)](x, 2, 2.0, 32).asm['cubin'])", "size")
    )
    size = site.run("missing", env=on("9.0")).result
    for cubin in site.folder.glob("own/*/scale.cubin"):
        cubin.write_bytes(b"")
    assert site.run(env=on("9.0")).result == size
    assert {"cuda_utils", "launcher", "scale"} <= set(site.record(env=on("9.0")).statuses)


def test_under_never_a_kernel_that_does_not_compile_raises_tritons_own_error(site, on):
    site.script(launching("scale[(1,)](x, 20, 2.0, BLOCK=33)"))
    assert "CompilationError" in site.run(env=on("9.0"), status=1).err


def test_one_rank_compiles_and_a_forked_worker_publishes_before_it_ends(site, on):
    job = launching("""
        import multiprocessing
        ranks = [multiprocessing.Process(target=lambda: scale[(1,)](x, 20, 2.0, BLOCK=32)) for _ in range(3)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    """)
    site.script(job)
    site.run("kernels", env=on("9.0"))
    assert sorted(kernel_events(site)) == ["build", "hit", "hit"]
    assert len(site.manifests("scale")) == 1


def test_a_store_that_hangs_or_fails_does_not_hold_up_the_job(site, on):
    job = launching(
        """
        import threading
        link, stepped = os.link, threading.Event()
        def failing_link(source, name, link=os.link, **_):
            if not str(name).startswith(os.environ["OPCACHE_STORE"]):
                return link(source, name)
            assert threading.current_thread() is not threading.main_thread() and stepped.wait()
            raise OSError(122, "Disk quota exceeded")
        os.link = os.rename = failing_link
        for block in (32, 64):
            scale[(1,)](x, 20, 2.0, BLOCK=block)
        stepped.set()
        """
    )
    site.script(job)
    ran = site.run("kernels", env=on("9.0"))
    assert ran.result == 2
    assert ran.err.count("warning: cannot write to the store") == 1


def test_a_kernel_that_is_overridden_for_debugging_is_never_published(site, on):
    ran = site.run("kernels", env=on("9.0", TRITON_KERNEL_OVERRIDE="1"))
    assert "scale is not cached: TRITON_KERNEL_OVERRIDE is set" in ran.err
    assert not (site.store / "v1/triton-kernel").exists()
    site.miss(env=on("9.0"))


@pytest.mark.matrix
@pytest.mark.every_triton
def test_tritons_hash_of_itself_is_remembered_with_the_same_result_until_a_file_changes(site, triton):
    triton.copy(site, "own")
    site.script("""
        read = []
        sys.addaudithook(lambda event, what: event == "open" and "libtriton.so" in str(what[0]) and read.append(1))
        import triton
        modules = (triton.runtime.cache, triton.compiler.compiler, triton.runtime.jit)
        key = next(vars(m)[name] for m in modules for name in ("triton_key", "version_key") if name in vars(m))
        result([key(), bool(read)])
    """)
    stock = site.call("sh", "-c", "sleep 2; python job.py").result[0]  # younger files are not remembered
    assert [site.run().result for _ in range(2)] == [[stock, True], [stock, False]]
    with (site.folder / "own/triton/language/math.py").open("a") as file:
        file.write("# patched\n")
    assert site.run().result == site.call("python", "job.py").result != [stock, True]


TUNED = """
    measured = []
    def bench(call, quantiles=None):
        measured.append(call())
        return [abs(len(measured) - int(os.environ["FASTEST"]))] * 3
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]
    tuned = triton.autotune(configs, ["n"], do_bench=bench, reset_to_zero=["x"])(scale)
    tuned[(1,)](x, 20, 2.0)
    assert x.sum() == 0
    open(os.environ["TRITON_CACHE_DIR"] + "/Fp16Matmul_2d_kernel.pickle", "w").write("DeepSpeed keeps these here")
"""


@pytest.mark.slow
@pytest.mark.every_triton
@pytest.mark.tritons((3, 4), (99, 0))
def test_timings_are_served_to_the_gpu_model_that_measured_them(site, on):
    site.script(launching(TUNED, "[len(measured), tuned.best_config.kwargs['BLOCK']]"))
    site.record("--save-recipe", "job.toml", env=on("9.0", FASTEST="2"))
    shutil.rmtree(site.store)
    site.opcache("warm", "--recipe", "job.toml", "--gpu", "9.0")
    site.new_node()
    assert site.run(env=on("9.0", FASTEST="1")).result == [0, 64]
    assert site.run(env=on("9.0", FASTEST="3", STAND_IN_MODEL="Another")).result == [3, 128]
    assert site.run(env=on("9.0", FASTEST="1", TRITON_CACHE_AUTOTUNING="0")).result == [3, 32]
    site.new_node()
    assert site.run(env=on("9.0", FASTEST="1", STAND_IN_MODEL="Another")).result == [0, 128]
    files = [name for manifest in site.manifests("scale") for name in manifest["files"]]
    assert not any(name.endswith(".pickle") for name in files)


@pytest.mark.slow
def test_inductors_worker_processes_publish_kernels_and_are_served_them(site, on):
    shutil.copy(ROOT / "tests/data/inductor_kernel.txt", site.folder / "generated.txt")
    site.script("""
        from torch._inductor.async_compile import AsyncCompile
        AsyncCompile.wait_pool_ready()
        AsyncCompile().triton("generated", open("generated.txt").read()).future.result()
        result(os.getpid())
    """)
    for mode, expected in (("kernels", "build"), ("never", "hit")):
        site.new_node()
        env = on("9.0", TORCHINDUCTOR_COMPILE_THREADS="2", TORCHINDUCTOR_CACHE_DIR=str(site.folder / mode))
        job = site.run(mode, env=env).result
        in_workers = {(event["name"], event["event"]) for event in site.events() if event["pid"] != job}
        assert in_workers == {("cuda_utils", "hit"), ("generated", expected)}


def test_rm_takes_a_kernel_from_this_node_too(site, on):
    site.run("kernels", env=on("9.0"))
    site.opcache("rm", "scale")
    site.miss(env=on("9.0"))
