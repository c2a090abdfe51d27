"""What differs between nodes to no effect makes no miss: the order of `glob`, and how a toolkit is laid out."""

import pytest
from harness import cuda_toolkit, module

JOB = """
    import glob
    from torch.utils.cpp_extension import load
    listdir, order = os.listdir, os.environ["ORDER"]
    os.listdir = lambda path=".": [f"{one}.cpp" for one in order] if str(path).endswith("/parts") else listdir(path)
    sources = [f"parts/{one}.cpp" for one in os.environ.get("GIVEN", order)]
    result(load("ext", [*sources, "ext.cpp"]).value())
"""


@pytest.mark.slow
def test_a_folders_order_makes_no_miss_and_an_order_that_the_job_chose_is_kept(site):
    """A stand-in for `os.listdir` gives the file system's order. The first source to be linked decides the value."""
    site.write("ext.cpp", module("first()", "int first();"))
    for one in "12345":
        site.write(f"parts/{one}.cpp", f"__attribute__((weak)) int first() {{ return {one}; }}")
    site.script(JOB)
    assert site.run("missing", env={"ORDER": "31524", "GIVEN": "54321"}).result == 5
    assert site.run(env={"ORDER": "54321"}).result == 5  # as a build of an earlier release is keyed
    site.record(env={"ORDER": "31524"})
    assert site.run(env={"ORDER": "45132"}).result == 1


@pytest.mark.cuda
def test_the_include_folder_of_a_conda_toolkit_makes_no_miss_on_a_node_without_it(site, bare):
    """It has only CCCL, and the rest of the toolkit is under `targets`."""
    site.write("ext.cpp", module(7))
    site.script("""
        from torch.utils.cpp_extension import CUDA_HOME, load
        result(load("ext", ["ext.cpp"], extra_include_paths=[f"{CUDA_HOME}/include"]).value())
    """)
    site.record(env={"CUDA_HOME": str(cuda_toolkit())})
    site.new_node()
    assert site.run(under=bare).result == 7
