"""A kernel that a recorded job begins to compile does not vanish."""

import pytest
from harness import launching

# Ends the process, or raises as a signal handler would, when Triton reaches the first stage of a kernel.
INTERRUPTING = """
    from triton.compiler.compiler import ASTSource
    def interrupt(*_, **__): {}
    ASTSource.make_ir = interrupt
    try: scale[(1,)](x, 20, 2.0, BLOCK=32)
    except TimeoutError: pass
"""


@pytest.mark.slow
@pytest.mark.parametrize("interruption", ["os._exit(0)", "raise TimeoutError"])
def test_an_interrupted_kernel_is_finished(site, on, interruption):
    site.script(launching(INTERRUPTING.format(interruption), "0"))
    ran = site.opcache("warm", "--json", "--", "sh", "-c", "python job.py >&2", env=on("8.0"))
    assert (ran.statuses["scale"], len(site.manifests("scale"))) == ("built", 1)


def test_a_kernel_that_triton_refuses_is_no_failure_of_the_recording(site, on):
    refused = """
        try: scale[(1,)](x, 20, 2.0, BLOCK=33)
        except triton.CompilationError: pass
    """
    site.script(launching(refused, "0"))
    assert "scale" not in site.record(env=on("8.0")).statuses


def test_with_a_torch_before_2_5_a_recording_starts_with_an_empty_inductor_cache_and_a_job_keeps_its_own(site, on):
    site.relabel_torch(__version__="2.4.1")
    own = site.write("inductor/graph", "").parent
    site.script("import triton\nresult(os.listdir(os.environ['TORCHINDUCTOR_CACHE_DIR']))")
    env = on("8.0", TORCHINDUCTOR_CACHE_DIR=str(own))
    assert site.opcache("warm", "--", "python", "job.py", env=env).result == []
    assert site.run(env=env).result == ["graph"]
