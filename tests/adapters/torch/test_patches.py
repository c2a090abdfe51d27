"""A job that changes cpp_extension in its own process, or has flags inside CXX, gets what it asked for."""

import pytest
from harness import KERNEL, module

VALUE = "#if __has_include(<v.h>)\n#include <v.h>\n#else\n#define V 1\n#endif"
ADD_FOLDER = """
    from torch.utils import cpp_extension
    usual = cpp_extension.include_paths
    if "PATCH" in os.environ:
        cpp_extension.include_paths = lambda *a, **k: [*usual(*a, **k), os.path.abspath("inc")]
"""
# The job's requests, with the fields that they have beyond those of a job that changes nothing.
FIELDS = """
    from torch.utils import cpp_extension
    {before}
    import opcache
    opcache.activate()
    from opcache.adapters.torch.request import request_for, spec_of
    from opcache.model.errors import Uncacheable
    def added(source):
        arguments = dict.fromkeys(["extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths"])
        arguments.update(name="a", sources=[source], with_cuda=None, is_standalone=False, build_directory=".")
        try:
            fields = request_for(spec_of(arguments), None).inputs.fields
        except Uncacheable as error:
            return str(error)
        return {{name: text for name, text in fields.items() if "job's" in name or "CXX" in name}}
    found = [added("a.cpp"), added("a.cu")]
    for change in {changes!r}:
        stock = {{name: list(value) if type(value) is list else value for name, value in vars(cpp_extension).items()}}
        exec(change, vars(cpp_extension))
        found.append([added("a.cpp"), added("a.cu")])
        vars(cpp_extension).update(stock)
    result(found)
"""


def fields(site, before="", changes=()):
    for name in ("a.cpp", "a.cu"):
        site.write(name, "")
    site.script(FIELDS.format(before=before, changes=list(changes)))
    return site.call("python", "job.py").result


@pytest.mark.matrix
def test_a_change_is_in_the_key_of_the_builds_that_it_reaches_or_is_declined(site):
    declined = "the job has changed torch's cpp_extension.{}, which opcache cannot follow"
    cases = {
        "COMMON_NVCC_FLAGS[:] = ['-DX']": [{}, {"the job's own COMMON_NVCC_FLAGS": "-DX"}],
        "COMMON_NVCC_FLAGS = []": [{}, {"the job's own COMMON_NVCC_FLAGS": "[]"}],
        "_get_cuda_arch_flags = lambda *_: ['-arch=sm_75']": [
            {},
            {"the job's own _get_cuda_arch_flags": "-arch=sm_75"},
        ],
        "get_cxx_compiler = lambda: 'g++ -DX'": [{"flags in CXX": "-DX"}] * 2,
        "get_cxx_compiler = lambda: 'clang++'": [{}, {}],
        "CUDA_HOME = '/opt/x'; verify_ninja_availability = CUDAExtension = library_paths = print": [{}, {}],
        "SHARED_FLAG = '-shared -s'": [declined.format("SHARED_FLAG")] * 2,
        "_write_ninja_file = lambda **_: None": [declined.format("_write_ninja_file")] * 2,
    }
    assert fields(site, changes=cases) == [{}, {}, *cases.values()]


@pytest.mark.matrix
def test_a_change_that_was_made_before_the_loader_started_is_seen_too(site):
    before = "cpp_extension.COMMON_NVCC_FLAGS[:] = ['-DX']; usual = cpp_extension.include_paths; "
    before += "cpp_extension.include_paths = lambda *a, **k: [os.getcwd(), usual(*a, **k)[0], usual(*a, **k)[-1]]"
    host, device = fields(site, before)
    assert host["the job's own include_paths"].startswith("<yours> <torch>/include <torch>/include/")
    assert device == {
        "the job's own COMMON_NVCC_FLAGS": "-DX",
        "the job's own include_paths": "<yours> <torch>/include <toolkit>/include",
    }


@pytest.mark.matrix
def test_a_patched_include_paths_is_built_and_survives_a_recipe(site, bare):
    site.write("inc/v.h", "#define V 2")
    site.write("ext.cpp", module("V", VALUE))
    site.script(ADD_FOLDER + '    result(cpp_extension.load("ext", ["ext.cpp"]).value())')
    site.record("--save-recipe", "job.toml", env={"PATCH": "1"})
    assert "${here}/inc" in (site.folder / "job.toml").read_text()
    site.use_store(site.folder / "rebuilt")
    site.opcache("warm", "--recipe", "job.toml", "--gpu", "none")
    assert site.run(under=bare, env={"PATCH": "1"}).result == 2
    assert "built for the job's own include_paths" in site.miss().err


@pytest.mark.slow
def test_flags_inside_cxx_and_a_patch_reach_deepspeeds_ops(site):
    source = site.light_deepspeed() / "ops/csrc/adam/cpu_adam.cpp"
    source.write_text(module("V", VALUE))
    site.write("inc/v.h", "#define V 2")
    load = "    from deepspeed.ops.op_builder import CPUAdamBuilder\n    result(CPUAdamBuilder().load().value())"
    site.script(ADD_FOLDER + load)
    flags = {"CXX": f"g++ -I{site.folder}/inc"}
    assert site.run("missing").result == 1
    site.fill(site.miss(env=flags))
    assert site.run(env=flags).result == 2
    site.write("inc/v.h", "#define V 3")
    site.miss(env=flags)
    assert site.run("missing", env={"PATCH": "1"}).result == 3


@pytest.mark.cuda
def test_nvcc_gets_the_jobs_own_flags(site):
    site.with_cuda()
    checks = "#ifdef __CUDA_NO_HALF_OPERATORS__\n#error\n#endif\n"
    site.write("ext.cu", module("IN_LIST * 10 + IN_CC", checks) + KERNEL)
    site.script("""
        from torch.utils import cpp_extension
        kept = [flag for flag in cpp_extension.COMMON_NVCC_FLAGS if "NO_HALF" not in flag]
        cpp_extension.COMMON_NVCC_FLAGS = [*kept, "-DIN_LIST=4"]
        result(cpp_extension.load("ext", ["ext.cu"]).value())
    """)
    assert site.run("missing", env={**site.with_gpus("8.0"), "CC": "gcc -pthread -DIN_CC=2"}).result == 42
