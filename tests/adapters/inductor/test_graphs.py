"""The modes, variants, folders, signatures and ranks of a job that uses torch.compile."""

import json
import shutil
import zipfile

import pytest
from adapters.inductor.conftest import HAS_TRACES, cases, outcomes, stock
from harness import ROOT

from opcache.host.cpu import known_levels, levels

pytestmark = pytest.mark.inductor
SMALL = "import torch\n{}\nresult(torch.compile(lambda x: (x.sin() + 1).sum(1))(torch.ones(4, 64)).tolist())"
STARTED = """
started = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and started.append(args[1]))
atexit.register(lambda: open("started.json", "w").write(json.dumps(started, default=str)))
"""


def test_a_training_job_runs_on_a_bare_node_with_stocks_bits_after_its_environment_and_itself_have_moved(site, bare):
    shutil.copy(ROOT / "examples/compiled_step.py", site.write("first/step.py", ""))
    expected = stock(site, "python", "first/step.py").out
    assert "weights" in expected
    assert site.opcache("warm", "--", "python", "first/step.py").out.startswith(expected)
    (site.folder / "first").rename(site.folder / "a second place")
    python = site.clone_environment("moved")
    site.script(STARTED + "import runpy\nrunpy.run_path('a second place/step.py', run_name='__main__')")
    site.new_node(remember_trials=False)
    assert (
        site.call(*bare, python, "-m", "opcache", "run", "--compile", "never", "--", python, "job.py").out == expected
    )
    assert {event["event"] for event in site.events()} == {"hit"}
    assert (len(outcomes(site, "graph")), len(outcomes(site, "trace"))) == (2, HAS_TRACES)
    started = json.loads((site.folder / "started.json").read_text())
    assert [one for one in started if "compile_worker" not in str(one) and "ldconfig" not in str(one)] == []


def test_by_default_a_bare_node_lowers_a_graph_whose_kernels_are_stored_and_misses_any_other(job, bare):
    expected = cases(job, "sums", mode="kernels")
    shutil.rmtree(job.store / "v1/inductor-graph")
    job.new_node()
    got = cases(job, "sums", "sums+edited+suppressed", "autocast", mode="kernels", under=bare)
    assert got["sums"] == expected["sums"]
    assert "this node has no g++ to compile it with" in got["sums+edited+suppressed"]
    assert "this node has no g++ to compile it with" in got["autocast"]


def test_under_missing_a_broken_compiler_is_passed_over(site):
    site.script(SMALL.format(""))
    broken = site.write("bin/g++", "#!/bin/sh\nexit 1\n", executable=True)
    assert site.run("missing", env={"CXX": str(broken)}).result == stock(site, "python", "job.py").result


def test_variants_under_one_of_torchs_keys_never_replace_each_other(site, bare):
    site.script("""
        import torch
        from torch._inductor import config
        def pass_(graph):  # its guard is Inductor's own, so both sizes have one key
            size = next(iter(graph.nodes)).meta["val"]
            if size > 100:
                (sine,) = graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
                sine.target = torch.ops.aten.cos.default
        try:
            from torch._inductor.custom_graph_pass import CustomGraphPass
            methods = {"__call__": lambda _, graph: pass_(graph), "uuid": lambda _: "1", "__module__": "torch"}
            config.post_grad_custom_post_pass = type("Pass", (CustomGraphPass,), methods)()
        except ImportError:
            config.post_grad_custom_post_pass = pass_
        result(torch.compile(lambda x: x.sin(), dynamic=True)(torch.zeros(int(os.environ["SIZE"])))[0].item())
    """)
    assert site.run("kernels", env={"SIZE": "10"}).result == 0
    site.new_node()
    assert "<= 100" in site.miss(env={"SIZE": "200"}).err
    assert site.run("kernels", env={"SIZE": "200"}).result == 1
    site.new_node()
    assert [site.run(under=bare, env={"SIZE": size}).result for size in ("300", "20")] == [1, 0]
    assert outcomes(site, "graph") == ["hit", "hit"]


def test_a_miss_of_a_graph_that_has_become_dynamic_names_the_static_one(site):
    site.script("""
        import torch
        double = torch.compile(lambda x: x * 2)
        result([len(double(torch.ones(int(size)))) for size in os.environ["SIZES"].split()])
    """)
    site.record(env={"SIZES": "16"})
    miss = site.miss(env={"SIZES": "16 24"})
    assert "inputs had float32[16], and now have float32[s" in miss.err
    site.fill(miss, env={"SIZES": "16 24"})
    site.new_node()
    assert site.run(env={"SIZES": "16 50 60"}).result == [16, 50, 60]


def test_a_folder_chosen_in_mid_run_is_served_and_entries_without_guards_are_kept_apart(site, bare):
    """As vLLM does it: it has the graph's key saved, and asks torch's folder for it in a later run."""
    site.script("""
        import contextlib, torch
        from unittest import mock
        from torch._inductor import codecache
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath(os.environ["FOLDER"])
        class AlwaysHit:
            var_to_hint_override = {}
            def evaluate_guards_expression(self, *args, **kwargs): return True
            def get_pruned_guards(self, *args, **kwargs): return []
            def produce_guards_expression(self, *args, **kwargs): return ""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
            if "UNGUARDED" in os.environ:
                stack.enter_context(mock.patch.object(codecache.FxGraphCache, "_get_shape_env", AlwaysHit))
            result(torch.compile(lambda x: x.sum(), dynamic=True)(torch.ones(40)).item())
    """)
    unguarded = {"UNGUARDED": "1", "FOLDER": "first"}
    site.run("kernels", env=unguarded)
    shutil.rmtree(site.store)
    site.record(env=unguarded)  # with that folder full
    site.new_node()
    assert site.run(under=bare, env={**unguarded, "FOLDER": "second"}).result == 40
    assert len(list((site.folder / "second/fxgraph").glob("*/*/*"))) == 1
    assert "built for checks left out shape guards" in site.miss(env={"FOLDER": "second"}).err


def test_a_jobs_own_mega_cache_and_standalone_artifact_still_load(site):
    if not HAS_TRACES:
        pytest.skip("needs torch 2.8 or later")
    site.script("""
        import torch
        from torch._inductor import CompiledArtifact, standalone_compile
        from torch._dynamo.utils import counters
        def backend(graph, inputs):
            if not os.path.exists("artifact"):
                standalone_compile(graph, inputs).save(path="artifact")
            return CompiledArtifact.load(path="artifact")
        if os.path.exists("mega"):
            torch.compiler.load_cache_artifacts(open("mega", "rb").read())
        first = torch.compile(lambda x: x + 1)(torch.ones(2)).tolist()
        open("mega", "wb").write(torch.compiler.save_cache_artifacts()[0])
        result([first, torch.compile(lambda x: x * 3, backend=backend)(torch.ones(2)).tolist()])
    """)
    assert site.run("kernels").result == [[2, 2], [3, 3]]
    for kind in ("graph", "trace"):
        shutil.rmtree(site.store / f"v1/inductor-{kind}")
    site.new_node()
    assert site.run().result == [[2, 2], [3, 3]]


def test_a_graph_that_no_trusted_key_has_signed_is_never_unpickled(site):
    site.script(SMALL.format(""))
    public = site.opcache("keygen", "key", "--json").json["public_key"]
    site.env["OPCACHE_TRUSTED_KEYS"] = public
    expected = site.call("opcache", "warm", "--sign-key", "key", "--", "python", "job.py").result
    site.new_node()
    assert site.run().result == expected

    site.script(
        """
        import pathlib, pickle
        from opcache.store.archive import pack, unpack
        from opcache.store.layout import build_at
        from opcache.model.request import digest_of
        class Trap:
            def __reduce__(self): return os.mkdir, ("unpickled",)
        for path in list(pathlib.Path("store").glob("v1/inductor-[gt]ra*/*/*/*.zip")):
            old = unpack(path.read_bytes(), build_at(str(path.relative_to("store"))), None)
            files = {**old.files, "entry.pickle": pickle.dumps(Trap())}
            new = pack(old.manifest._replace(files={k: digest_of(v) for k, v in files.items()}), files, None)
            path.unlink(), pathlib.Path("store", new.build.path).write_bytes(new.data)
        """,
        "replace.py",
    )
    site.call("python", "replace.py")
    site.new_node()
    assert "signed" in site.miss().err
    assert not (site.folder / "unpickled").exists()
    site.new_node()
    site.run(status=None, env={"OPCACHE_TRUSTED_KEYS": None})
    assert (site.folder / "unpickled").exists()  # so the trap does work


def test_a_graph_that_torch_does_not_cache_is_lowered_as_usual_and_refused_under_never(site):
    site.script(
        SMALL.format("torch._inductor.config.fx_graph_cache = False").replace("torch\n", "torch._inductor.config\n")
    )
    ran = site.call("opcache", "warm", "--", "python", "job.py")
    assert "is not cached: torch keeps no cache of it" in ran.err
    assert "skipped - it cannot be cached: torch keeps no cache of it" in " ".join(ran.out.split())
    assert outcomes(site, "kernel") == ["build"]
    assert "CacheMiss: opcache: _lambda_ cannot be cached" in site.run(status=1).err


def test_caching_precompile_is_left_off(site):
    if not HAS_TRACES:
        pytest.skip("needs torch 2.8 or later")
    site.script(SMALL.format("").replace("result(", "(") + "\nresult(torch._dynamo.config.caching_precompile)")
    assert site.run("kernels").result is False


def test_a_kernel_that_includes_a_header_of_the_users_is_compiled_by_each_job(site):
    site.script("""
        from torch._inductor.codecache import CppCodeCache
        result(CppCodeCache.load('#include "value.h"\\nextern "C" int value() { return VALUE; }').value())
    """)
    for value in (1, 2):
        site.write("own/value.h", f"#define VALUE {value}\n")
        ran = site.run("kernels", env={"CPATH": str(site.folder / "own")})
        assert (ran.result, "value.h, which is not torch's" in ran.err) == (value, True)
    assert site.archives() == []


def test_cpp_wrapper_is_served_from_a_node_folder_with_a_space_in_its_name(site, bare):
    site.script(SMALL.format(""))
    site.env.update(TORCHINDUCTOR_CPP_WRAPPER="1", OPCACHE_NODE_DIR=str(site.folder / "a node"))
    expected = site.run("kernels").result
    site.new_node()
    assert site.run(under=bare).result == expected == pytest.approx([117.854] * 4, 1e-4)


def test_a_kernel_is_served_from_memory_where_there_is_no_node_folder(site):
    site.script(SMALL.format(""))
    expected = site.run("kernels").result
    site.new_node()
    full = site.mounting(f"mount -t tmpfs -o size=4k,mode=700 none {site.node}")
    assert site.run(under=full).result == expected


def test_a_kernel_names_the_libraries_that_it_needs(site):
    site.script(SMALL.format("torch.set_num_threads(2)").replace("4, 64", "400, 640"))
    site.run("kernels")
    (archive,) = (site.store / "v1/inductor-kernel").rglob("*.zip")
    with zipfile.ZipFile(archive) as opened:
        assert {"libstdc++.so.6", "libgomp.so.1"} <= json.loads(opened.read("manifest.json"))["needs"][
            "libraries"
        ].keys()


def test_cpu_records_each_level_that_this_machine_can_run_and_names_the_others(job, bare):
    own, beyond = levels()[-1], [*known_levels()[len(levels()) :], "x86-64-v4+amx-fp16+avx512vp2intersect"][0]
    named = ("--cpu", f"x86-64-v2,{own},{beyond}", "--save-recipe", "job.toml")
    ran = job.opcache("warm", *named, "--", "python", "compiled_cases.py", "sums")
    assert "running the command again, to record cpp, sums.reduce for x86-64-v2" in ran.err.replace(
        " reduce", " sums.reduce"
    )
    assert "cannot be recorded for x86-64-v4" in ran.err
    job.new_node()
    assert cases(job, "sums", under=bare) == stock(job, "python", "compiled_cases.py", "sums").result

    # Under qemu, torch itself sees a CPU with no AVX, on which any such instruction is illegal.
    older = [*job.with_cpu("x86-64-v2"), "opcache", "run", "--compile", "never", "--", "qemu-x86_64", "-cpu", "Nehalem"]
    job.new_node()
    served = job.call(*older, shutil.which("python", path=job.env["PATH"]), "compiled_cases.py", "sums").result
    assert (len(served["sums"]), set(outcomes(job, "graph")), set(outcomes(job, "kernel"))) == (16, {"hit"}, {"hit"})
    job.opcache("check", "--recipe", "job.toml", "--cpu", f"x86-64-v2,{own}")
    assert "this is x86-64\n" in job.opcache("check", "--recipe", "job.toml", "--cpu", "x86-64", status=3).out


def test_a_recording_fails_if_the_run_for_another_level_compiles_nothing(site):
    site.script(SMALL.format("sys.exit() if os.path.exists('checkpoint') else open('checkpoint', 'w')"))
    ran = site.opcache("warm", "--cpu", f"x86-64-v2,{levels()[-1]}", "--", "python", "job.py", status=1)
    assert "the command did not make _lambda_, cpp for x86-64-v2" in ran.err


def test_torchs_search_for_a_compiler_passes_over_one_that_is_absent(site):
    site.script(SMALL.format("import torch._inductor.config as config; config.cpp.cxx = ('g++-99', 'g++')"))
    site.run("kernels")
    assert outcomes(site, "kernel") == ["build"]


def test_a_recipe_lets_check_copy_and_gc_know_a_jobs_graphs_and_warm_says_that_it_cannot_make_them(job, bare):
    cases(job, "broken", mode="kernels")
    ran = job.opcache(
        "warm", "--json", "--save-recipe", "job.toml", "--", "python", "compiled_cases.py", "sums", "dynamic"
    )
    kinds = {"inductor-graph", "inductor-kernel", *["inductor-trace"] * HAS_TRACES}
    assert {request["kind"] for request in ran.json["requests"]} == kinds
    job.opcache("check", "--recipe", "job.toml")
    assert set(job.opcache("warm", "--recipe", "job.toml", "--json").statuses.values()) == {"cached"}
    job.opcache("copy", job.store, "other", "--recipe", "job.toml")
    job.opcache("gc", "--older-than", "0d", "--keep", "job.toml")
    assert len(job.archives()) == len(list((job.folder / "other").rglob("*.zip"))) == len(ran.json["requests"])
    job.new_node()
    got = cases(job, "sums", "dynamic", "broken", under=bare)
    assert [len(got[name]) == 16 for name in got] == [True, True, False]

    shutil.rmtree(job.store)
    assert "only running the job makes it" in " ".join(job.opcache("warm", "--recipe", "job.toml").out.split())
    assert "-- YOUR COMMAND" in job.opcache("check", "--recipe", "job.toml", status=3).out


RANKS = """
    import datetime, threading, torch, torch.distributed as dist
    from torch._inductor import graph
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))
    run = graph.GraphLowering.run
    def noting(*args):
        open("lowered", "a").write("x")
        if "TOGETHER" in os.environ:  # as Inductor's own passes for collectives do
            # From another thread: in the compiling one, gloo can hang in torch 2.14.1, also without opcache.
            gather = threading.Thread(target=dist.all_gather_object, args=([None] * dist.get_world_size(), 1))
            gather.start(), gather.join()
        return run(*args)
    graph.GraphLowering.run = noting
    dist.barrier()
    result(torch.compile(lambda x: x.sin().sum())(torch.zeros(64)).item())
    dist.barrier()
"""


def on_three_ranks(site, **env):
    site.script(RANKS)
    command = ("opcache", "run", "--", "torchrun", "--standalone", "--nproc_per_node", "3", "job.py")
    ran = site.call(*site.private_network(), *command, env={"GLOO_SOCKET_IFNAME": "lo", **env})
    assert ran.out.count("RESULT 0.0") == 3
    return ran, len((site.folder / "lowered").read_text())


def test_the_ranks_of_a_node_lower_a_graph_once(site):
    assert on_three_ranks(site)[1] == 1
    assert sorted(outcomes(site, "graph")) == sorted(outcomes(site, "kernel")) == ["build", "hit", "hit"]


def test_a_collective_inside_the_compiler_does_not_deadlock_and_its_graph_is_never_served(site):
    ran, lowered = on_three_ranks(site, TOGETHER="1")
    assert (lowered, "the ranks compile it together" in ran.err) == (3, True)
    assert not (site.store / "v1/inductor-graph").exists()
    assert not (site.store / "v1/inductor-trace").exists()


def test_on_an_older_torch_it_stands_aside_and_says_so(site):
    site.relabel_torch(__version__="2.4.1")
    site.script(SMALL.format("print(os.environ['TORCHINDUCTOR_CACHE_DIR'])"))
    own = str(site.folder / "own")
    ran = site.run("kernels", env={"TORCHINDUCTOR_CACHE_DIR": own})
    assert (ran.out.splitlines()[0], "are cached for torch 2.5 and later" in ran.err) == (own, True)
    assert outcomes(site, "graph") == []
