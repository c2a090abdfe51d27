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
    "sums+unsafe_math": "changed settings now have cpp.enable_unsafe_math_opt_flag=True",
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


@pytest.mark.inductor
@pytest.mark.xdist_group("numbers")
class TestAgainstStock:
    @pytest.fixture(scope="class")
    def recorded(self, new_site):
        site = with_cases(new_site())
        site.opcache("warm", "--", "python", "compiled_cases.py", *RECORDED)
        return site, stock(site, "python", "compiled_cases.py", *RECORDED, *CHANGED).result

    def test_under_never_each_change_gives_stocks_bits_or_a_miss_that_names_it(self, recorded, bare):
        site, expected = recorded
        site.new_node()
        got = cases(site, *RECORDED, *CHANGED, under=bare)
        for name in (*RECORDED, *CHANGED):
            assert CHANGED[name] in got[name] if CHANGED.get(name) else got[name] == expected[name], name
        assert "it is compiled from " in got["sums+edited"]
        assert "compiled_cases.py, line " in got["sums+edited"]

    def test_by_default_each_change_is_compiled_to_stocks_bits_and_then_served(self, recorded, bare):
        site, expected = recorded
        site.new_node()
        assert cases(site, *RECORDED, *CHANGED, mode="kernels") == expected
        assert cases(site, *RECORDED, *CHANGED) == expected  # with all of that in torch's own folder
        site.new_node()
        assert cases(site, *RECORDED, *CHANGED, under=bare) == expected
        assert expected["custom"] != expected["custom+other_backward"] != expected["custom+other_body"]


@pytest.mark.inductor
def test_max_autotune_is_served_with_the_bits_of_the_candidate_that_won(job, bare):
    if RELEASE < (2, 6):
        assert "torch keeps no cache of it" in cases(job, "tuned")["tuned"]  # because of freezing
        return
    recorded = job.opcache("warm", "--", "python", "compiled_cases.py", "tuned").result
    assert "build" in outcomes(job, "timings")
    job.new_node()
    assert cases(job, "tuned", under=bare) == recorded
    assert "build" not in outcomes(job, "timings")

    job.opcache("rm", *{event["build"] for event in job.events() if event["kind"] == "inductor-graph"})
    job.new_node()
    assert cases(job, "tuned", mode="kernels", under=bare) == recorded  # lowered again, with the stored timings
    assert (outcomes(job, "graph"), set(outcomes(job, "timings"))) == (["build"], {"hit"})


@pytest.mark.inductor
def test_an_edited_lowering_is_a_miss(site):
    job = """
        import torch
        from torch._inductor.lowering import lowerings, register_lowering
        @torch.library.custom_op("own::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor: return x * 2
        twice.register_fake(torch.empty_like)
        register_lowering(torch.ops.own.twice.default)(lambda x: lowerings[torch.ops.aten.mul.Tensor](x, {}))
        result(torch.compile(lambda x: twice(x))(torch.ones(1)).item())
    """
    site.script(job.format(2))
    assert (site.run("kernels").result, site.run().result) == (2, 2)
    site.script(job.format(3))
    assert "another version of a file that adds a lowering" in site.miss().err
    assert site.run("kernels").result == 3
