"""A package that lists its sources with `glob` hits on a file system that lists them in another order."""

from harness import module

JOB = """
    import glob
    from torch.utils.cpp_extension import load
    listdir, order = os.listdir, os.environ["ORDER"]
    os.listdir = lambda path=".": [f"{one}.cpp" for one in order] if str(path).endswith("/parts") else listdir(path)
    sources = [f"parts/{one}.cpp" for one in os.environ.get("GIVEN", order)]
    result(load("ext", [*sources, "ext.cpp"]).value())
"""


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
