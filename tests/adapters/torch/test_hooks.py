"""Anyone's `load` and `load_inline`: each job runs once to record, then on a new node with compiling off."""

import shutil

import pytest
from harness import module

PYBIND = """
#include <pybind11/pybind11.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.attr("value") = %d; }
"""
TORCH_OPS = """
#include <torch/library.h>
#define EXPAND(name, m) TORCH_LIBRARY(name, m)
EXPAND(TORCH_EXTENSION_NAME, m) { m.def("answer", []() -> int64_t { return ANSWER; }); }
"""


def served(site, under=()):
    site.record()
    site.new_node()
    ran = site.run(under=under)
    assert {event["event"] for event in site.events()} == {"hit"}
    return ran.result


@pytest.mark.matrix
def test_one_name_loaded_twice_with_different_sources_gives_each_its_own_code(site, bare):
    for value in (1, 2):
        site.write(f"{value}.cpp", PYBIND % value)
    site.script("""
        from torch.utils.cpp_extension import load
        result([load("twice", [f"{value}.cpp"]).value for value in os.environ.get("ORDER", "1 2 1").split()])
    """)
    assert served(site, bare) == [1, 2, 1]
    # No `_v1` has leaked into the store: a job that asks in another order hits too.
    assert site.run(env={"ORDER": "2 1"}).result == [2, 1]
    assert len(site.archives()) == 2


def test_load_inline_is_served_and_its_precompiled_header_is_not_built(site, bare):
    site.script(f"""
        from torch.utils.cpp_extension import load_inline
        sources = {[module(5), module(6)]!r}
        modules = [load_inline("inline", source, no_implicit_headers=True, use_pch=True) for source in sources]
        import inline
        result([one.value() for one in (*modules, inline)])
    """)
    assert served(site, bare) == [5, 6, 5]
    assert not list(site.node.glob("scratch/*"))


@pytest.mark.slow
def test_a_library_of_torch_ops_is_loaded_and_renamed_as_torch_would(site, bare):
    site.write("ops.cpp", TORCH_OPS)
    site.script("""
        import torch
        from torch.utils.cpp_extension import load
        paths = [load("lib", ["ops.cpp"], [f"-DANSWER={n}"], is_python_module=False) for n in (41, 42)]
        result([torch.ops.lib.answer(), torch.ops.lib_v1.answer(), all(map(os.path.isfile, paths))])
    """)
    assert served(site, bare) == [41, 42, True]


def test_a_callers_build_directory_gets_the_result_and_its_leftovers_are_ignored(site, bare):
    site.extension(7, build_directory="out")
    site.write("out/lock", "")
    leftover = site.write("out/ext.so", "an old build")
    assert served(site, bare) == 7
    assert leftover.read_bytes() == next(site.node.rglob("ext.so")).read_bytes()
    shutil.rmtree(site.folder / "out")
    (site.folder / "out").mkdir()
    assert site.run(under=site.read_only(site.folder / "out")).result == 7


def test_a_standalone_program_is_served(site, bare):
    site.write("main.cpp", "int main() { return 23; }")
    site.script("""
        import subprocess
        from torch.utils.cpp_extension import load
        result(subprocess.call([load("program", ["main.cpp"], is_python_module=False, is_standalone=True)]))
    """)
    assert served(site, bare) == 23


def test_upstreams_own_errors_and_private_callers_are_kept(site):
    site.write("utils.py", "mine = True")
    site.write("utils.cpp", module(1))
    site.script("""
        from torch.utils.cpp_extension import _jit_compile, load
        def error_of(call):
            try:
                call()
            except Exception as error:
                return f"{type(error).__name__}: {error}"
        errors = [error_of(lambda: _jit_compile("x")), error_of(lambda: load("x", ["absent.cpp"]))]
        flags = ["-lm"]
        load("utils", ["utils.cpp"], extra_ldflags=flags)
        import utils
        result([*errors, flags, utils.mine])
    """)
    old_call, no_file, flags, mine = site.run("missing").result
    assert old_call.startswith("TypeError: _jit_compile() missing")
    assert no_file.startswith("FileNotFoundError")
    assert (flags, mine) == (["-lm"], True)


def test_what_cannot_be_cached_is_a_miss_unless_the_job_may_compile(site):
    site.extension("X", extra_cflags=["`echo -DX=4`"])
    assert "ext cannot be cached: its flags leave something for the shell" in site.run(status=1).err
    assert site.run("missing").result == 4
    assert not site.archives()


def test_a_main_cpp_that_the_user_wrote_is_rebuilt_from_a_recipe_beside_its_headers(site):
    site.write("value.h", "#define OWN 7")
    site.write("main.cpp", module("OWN", '#include "value.h"'))
    site.loader_script(sources=["main.cpp"], build_directory=".")
    site.record("--save-recipe", "job.toml")
    site.use_store(site.folder / "rebuilt")
    site.opcache("warm", "--recipe", "job.toml", "--gpu", "none")
    assert site.run().result == 7
