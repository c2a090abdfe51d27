"""Whatever has changed since a recording, a job gets stock's cold result or a miss."""

import pytest
from adapters.inductor.conftest import RELEASE, cases, outcomes, stock, with_cases

RECORDED = ("sums", "custom", "autocast", "attention", "broken", "dynamic")
# Each change, and what its miss must say. With None, the recorded graphs still fit.
CHANGED = {
    "sums+no_vectors": "vector ISA",
    "sums+lower_isa": "vector ISA" if RELEASE >= (2, 6) else None,  # before that, Inductor ignores the variable
    "sums+two_threads": "built for thread count 1; this is 2",
    "sums+doubles": "built for default dtype float32; this is float64",
    "sums+unsafe_math": "now have cpp.enable_unsafe_math_opt_flag=True",
    "sums+edited": "built from other operations",
    "sums+wider": "inputs had float32[8,64], and now have float32[8,96]",
    "sums+wider+suppressed": "no build of",
    "custom+other_body": None,
    "custom+other_backward": ".backward fits this node",
    "custom+other_output": "custom operator",
    "autocast+plain": "no build of",
    "attention+math_attention": "backend switches had flash_attention",
    "broken+wider": "halves fits this node",
    "dynamic+other_rows": None,
}


def test_a_graph_is_served_without_a_compiler_and_never_for_another_vector_width(job, bare):
    """Under stock torch, a folder that was filled with one vector ISA gives wrong numbers with another."""
    recorded = job.opcache("warm", "--", "python", "compiled_cases.py", "sums").result
    job.new_node()
    served = cases(job, "sums", "sums+no_vectors", "sums+lower_isa", under=bare, env={"CXX": "/no/such/clang++"})
    assert served["sums"] == recorded["sums"]
    assert "built for vector ISA" in served["sums+no_vectors"]
    assert "built for vector ISA" in served["sums+lower_isa"] or RELEASE < (2, 6)
    assert outcomes(job, "kernel")[0] == "hit"


@pytest.fixture(scope="module")
def recorded(new_site):
    site = with_cases(new_site())
    site.opcache("warm", "--", "python", "compiled_cases.py", *RECORDED)
    return site, stock(site, "python", "compiled_cases.py", *RECORDED, *CHANGED).result


@pytest.mark.inductor
@pytest.mark.xdist_group("numbers")
def test_under_never_each_change_gives_stocks_bits_or_a_miss_that_names_it(recorded, bare):
    site, expected = recorded
    site.new_node()
    got = cases(site, *RECORDED, *CHANGED, under=bare)
    for name in (*RECORDED, *CHANGED):
        assert CHANGED[name] in got[name] if CHANGED.get(name) else got[name] == expected[name], name
    assert "it is compiled from " in got["sums+edited"]
    assert "compiled_cases.py, line " in got["sums+edited"]


@pytest.mark.inductor
@pytest.mark.xdist_group("numbers")
def test_by_default_each_change_is_compiled_to_stocks_bits_and_then_served(recorded, bare):
    site, expected = recorded
    site.new_node()
    assert cases(site, *RECORDED, *CHANGED, mode="kernels") == expected
    assert cases(site, *RECORDED, *CHANGED) == expected  # with all of that in torch's own folder
    site.new_node()
    assert cases(site, *RECORDED, *CHANGED, under=bare) == expected
    assert expected["custom"] != expected["custom+other_backward"] != expected["custom+other_body"]


@pytest.mark.inductor
def test_max_autotune_is_served_with_the_bits_of_the_candidate_that_won(job, bare):
    tunes = RELEASE >= (2, 6)  # before that, a CPU has one candidate
    if tunes:  # with no compiler a candidate fails, and that must not be stored as its timing
        assert "this node has no g++" in cases(job, "tuned", mode="kernels", under=bare)["tuned"]
    recorded = job.opcache("warm", "--", "python", "compiled_cases.py", "tuned").result
    assert outcomes(job, "timings") == ["build"] * tunes
    job.new_node()
    assert (cases(job, "tuned", under=bare), outcomes(job, "timings")) == (recorded, [])

    job.opcache("rm", *{event["build"] for event in job.events() if event["kind"] == "inductor-graph"})
    job.new_node()
    assert cases(job, "tuned", mode="kernels", under=bare) == recorded  # lowered again, with the stored timings
    assert (outcomes(job, "graph"), set(outcomes(job, "timings"))) == (["build"], {"hit"} if tunes else set())


OWN_CODE = {
    "lowering": "register_lowering(op)(lambda x: lowerings[torch.ops.aten.mul.Tensor](x, {}))",
    "closure": "register_lowering(op)(make_pointwise(lambda x: ops.mul(x, ops.constant({}, torch.float32))))",
    "pattern": "register_graph_pattern(CallFunction(op, Arg()), pass_dict=pass_patterns[1])("
    "lambda match, x: match.replace_by_example(lambda x: x * {}, [x]))",
}


@pytest.mark.inductor
@pytest.mark.parametrize("how", OWN_CODE)
def test_an_edit_to_what_the_job_has_added_to_inductor_is_a_miss(site, how):
    job = f"""
        import torch, torch._inductor.compile_fx
        from torch._inductor.fx_passes.post_grad import pass_patterns
        from torch._inductor.lowering import lowerings, make_pointwise, ops, register_lowering
        from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern
        @torch.library.custom_op("own::scaled", mutates_args=())
        def scaled(x: torch.Tensor) -> torch.Tensor: return x * 0
        scaled.register_fake(torch.empty_like)
        op = torch.ops.own.scaled.default
        {OWN_CODE[how]}
        result(torch.compile(lambda x: scaled(x))(torch.ones(1)).item())
    """
    site.script(job.format(2))
    assert (site.run("kernels").result, site.run().result) == (2, 2)
    site.script(job.format(3))
    assert "another version of a file that adds a lowering" in site.miss().err


@pytest.mark.inductor
def test_a_rank_is_not_served_what_another_has_traced_through_a_dtensor(site):
    site.script("""
        import torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, DeviceMesh, Replicate, Shard
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", rank=int(os.environ["WHICH"]), world_size=2, store=FakeStore())
        mesh = DeviceMesh("cpu", [0, 1])
        whole = DTensor.from_local(torch.arange(4.0), mesh, [Replicate()], run_check=False)
        part = DTensor.from_local(torch.zeros(2), mesh, [Shard(0)], run_check=False)
        result(torch.compile(lambda x, y: x + y)(whole, part).to_local().tolist())
    """)
    for rank, expected in (("0", [0, 1]), ("1", [2, 3])):
        site.new_node()
        assert site.run("kernels", env={"WHICH": rank}).result == expected
