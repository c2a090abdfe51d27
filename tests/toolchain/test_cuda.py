"""CUDA builds on a machine with no GPU, with real nvcc and a real CUDA torch. NVML and the device are stand-ins."""

import re
import shutil

import pytest
from harness import KERNEL, ROOT, conda_gcc, cuda_toolkit, meanings, module, package_folder

from opcache.environment.torch import installed_torch

pytestmark = pytest.mark.cuda
V3 = ("--cpu", "x86-64-v3")
LOAD = """
import show_gpu
from deepspeed.ops import op_builder
result(getattr(op_builder, os.environ.get("BUILDER", "FusedAdamBuilder"))().load().value())
"""
STOCK_COMMANDS = ROOT / "tests/data/stock_commands.py"


@pytest.fixture
def site(site):
    site.with_cuda()
    site.env["DS_SKIP_CUDA_CHECK"] = "1"  # for stock's sake: an old release does not know this toolkit's minor version
    return site


def on(site, gpu):
    return {**site.with_gpus(gpu), "DS_ACCELERATOR": "cuda"}


def test_warm_asks_for_a_gpu_rather_than_guess(site):
    assert "Name it with --gpu" in site.opcache("warm", status=2).err


@pytest.mark.slow
def test_real_fused_adam_builds_with_an_nvcc_that_lacks_the_library_headers(site, bare):
    site.script(LOAD.replace(".value()", ".__name__"))
    stock = site.call("python", STOCK_COMMANDS, "FusedAdamBuilder", env=on(site, "9.0")).json["fused_adam"]
    # Stock's own command, without the minute that ninja would go on to spend on the other file.
    failed = site.call("sh", "-c", next(command for command in stock if "multi_tensor_adam.cu " in command), status=1)
    assert "cusparse.h: No such file or directory" in failed.text

    assert site.opcache("warm", "fused_adam", "--gpu", "9.0", "--json").statuses == {"fused_adam": "built"}
    assert site.run(under=bare, env=on(site, "9.0")).result == "fused_adam"
    miss = site.miss(under=bare, env=on(site, "8.0"))
    assert "built for sm_90; this node has sm_80" in miss.err
    assert "warm fused_adam --gpu 8.0 " in miss.fill_command


def test_each_gpu_gets_the_flags_that_deepspeed_would_use_on_it(site):
    site.light_deepspeed()
    ops = {"fused_adam": "FusedAdamBuilder", "cpu_adam": "CPUAdamBuilder", "async_io": "AsyncIOBuilder"}
    site.opcache("warm", *ops, "--gpu", "7.5,9.0", *V3)
    for gpu in ("7.5", "9.0"):
        stock = site.call("python", STOCK_COMMANDS, *ops.values(), env=on(site, gpu)).json
        for op in ops:
            (manifest,) = [m for m in site.manifests(op) if m["needs"]["gpu"] in (gpu, None)]
            # One build serves every GPU if no source of it reads this macro.
            shared = {"-DBF16_AVAILABLE"} if manifest["needs"]["gpu"] is None else set()
            assert meanings(manifest["provenance"]["commands"], shared) == meanings(stock[op], shared)

    def words(op, gpu):
        return next(
            " ".join(m["provenance"]["commands"]).split() for m in site.manifests(op) if m["needs"]["gpu"] == gpu
        )

    assert {"-DBF16_AVAILABLE", "-gencode=arch=compute_90,code=sm_90"} <= set(words("fused_adam", "9.0"))
    assert "-laio" in words("async_io", None)
    assert all("-O3" in m["provenance"]["commands"][0].split() for m in site.manifests("cpu_adam"))


@pytest.mark.matrix
def test_an_op_with_no_cuda_source_needs_no_nvcc_and_deepspeed_imports_on_a_bare_gpu_node(site, bare):
    site.light_deepspeed()
    site.env["PATH"] = site.env["PATH"].partition(":")[2]
    nvccs = {*filter(None, [shutil.which("nvcc"), shutil.which("/usr/local/cuda/bin/nvcc")])}
    no_nvcc = site.mounting(*(f"mount --bind /dev/null {nvcc}" for nvcc in nvccs))
    ran = site.call(
        *no_nvcc, "opcache", "warm", "async_io", "cpu_adam", "fused_adam", "--gpu", "9.0", "--json", *V3, status=1
    )
    # Through 0.14.2, cpu_adam has a kernel of its own.
    has_kernel = (package_folder("deepspeed") / "ops/csrc/common/custom_cuda_kernel.cu").exists()
    expected = {"async_io": "built", "cpu_adam": "failed" if has_kernel else "built", "fused_adam": "failed"}
    assert ran.statuses.items() >= expected.items()
    assert "no working CUDA toolchain for sm_90 was found" in ran.err
    assert ": cuda-toolkit-not-found: " in ran.err
    site.script("""
        from opcache.adapters.deepspeed import selection
        listed = selection.ops_of("cuda")
        selection.ops_of = lambda _: {"fused_adam": listed["fused_adam"]}  # `all`, cut short
        from opcache.cli import main
        sys.exit(main())
    """)
    assert re.search(
        "skipped +- +needs nvcc", site.call(*no_nvcc, "python", "job.py", "warm", "all", "--gpu", "9.0").out
    )
    site.script(LOAD)
    no_df = [*site.mounting(f"mount --bind /dev/null {shutil.which('df')}"), *bare]
    assert site.run(under=no_df, env={**on(site, "9.0"), "BUILDER": "AsyncIOBuilder"}).result == 1


def cuda_extension(site, call="7", **arguments):
    site.write("src/ext.cu", module(call, f"#include <curand.h>\n{KERNEL}"))
    site.loader_script(sources=["src/ext.cu"], **arguments)


def test_a_users_extension_builds_for_named_gpus_and_finds_a_library_that_only_the_wheels_have(site, bare):
    cuda_extension(site, "[] { int v = 0; curandGetVersion(&v); return v > 0; }()", extra_ldflags=["-lcurand"])
    site.write("stock.cpp", "")
    site.script(
        "import torch.utils.cpp_extension as c; c.load('one', ['stock.cpp'], extra_ldflags=['-lcurand'])", "stock.py"
    )
    assert "cannot find -lcurand" in site.call("python", "stock.py", status=1).text

    site.record("--gpu", "8.0,9.0")
    for manifest in site.manifests("ext"):
        assert re.findall(r"code=sm_(\d+)", manifest["provenance"]["commands"][0]) == [
            manifest["needs"]["gpu"].replace(".", "")
        ]
        assert "libcurand.so.10" in manifest["needs"]["libraries"]
    site.new_node()
    assert site.run(under=bare, env=site.with_gpus("9.0")).result == 1
    assert "built for sm_80; this node has sm_86" in site.miss(env=site.with_gpus("8.6")).err

    mixed = site.with_gpus("8.0", "9.0")
    site.fill(site.miss(env=mixed))
    assert site.run(env=mixed).result == 1

    # torch has not loaded it in a process of opcache's own, so there it is found by looking in the wheels.
    site.script("""
        from opcache.environment.torch import installed_torch
        libraries = installed_torch(None).node().libraries
        libraries.preload(["libcurand.so.10"], [])
        result([line.split()[-1] for line in open("/proc/self/maps") if "libcurand" in line][0])
    """)
    assert "/nvidia/" in site.call("python", "job.py").result


def test_a_leftover_binary_of_another_cuda_is_never_loaded(site):
    site.light_deepspeed()
    site.script(LOAD)
    site.write("old.c", "void cudaOld(void) {}")
    site.write("leftover.c", "void cudaOld(void); void PyInit_fused_adam(void) { cudaOld(); }")
    lock = site.write("extensions/fused_adam/lock", "")
    site.call("gcc", "-shared", "-fPIC", "old.c", "-Wl,-soname,libcudart.so.11.0", "-o", "old.so")
    site.call("gcc", "-shared", "-fPIC", "leftover.c", "old.so", "-o", "extensions/fused_adam/fused_adam.so")
    env = {**on(site, "9.0"), "TORCH_EXTENSIONS_DIR": str(site.folder / "extensions")}
    # What a waiting rank does when the building rank has failed and let go of the lock.
    waiting = "import torch.utils.cpp_extension as c; "
    waiting += "c._import_module_from_library('fused_adam', 'extensions/fused_adam', True)"
    assert "libcudart.so.11.0: cannot open shared object file" in site.call("python", "-c", waiting, status=1).err
    assert site.run("missing", env=env).result == 1
    assert lock.exists()


def test_a_gcc_that_is_too_new_for_nvcc_is_passed_over_and_nvcc_is_found_through_a_link(site):
    cuda_extension(site)
    site.first_on_path(*conda_gcc("gcc-new"))
    env = {"TORCH_CUDA_ARCH_LIST": "9.0"}
    assert "unsupported GNU version" in site.call("python", "job.py", env=env, status=1).text
    (site.folder / "first/nvcc").symlink_to(cuda_toolkit() / "bin/nvcc")
    # As in a conda environment, whose Python has the libstdc++ that this gcc needs.
    site.before_on("LD_LIBRARY_PATH", conda_gcc("gcc-new")[0].parents[1] / "lib")
    ran = site.run("missing", env=env)
    assert "first/cc: gcc-too-new-for-nvcc: " in ran.err
    assert ran.result == 7


def test_a_toolkit_of_another_major_version_is_passed_over_unless_it_is_insisted_on(site):
    site.light_deepspeed()
    other = site.write(
        "cuda11/bin/nvcc", "#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'", executable=True
    )
    evidence = f"{other}: cuda-version-mismatch: it is CUDA 11.8, and torch was built with {installed_torch(None).cuda}"
    assert evidence in site.opcache("warm", "fused_adam", "--gpu", "9.0", "--cuda-home", "cuda11", status=1).err
    ran = site.opcache("warm", "fused_adam", "--gpu", "9.0", env={"CUDA_HOME": f":{site.folder}/cuda11"})
    assert f"passed over {evidence}" in ran.err
    assert ": unsupported-gpu-arch: " in site.opcache("warm", "fused_adam", "--gpu", "19.0", status=1).err


def codes(site):
    """Return what nvcc was told to make, by the GPU of each build."""
    commands = {m["needs"]["gpu"]: m["provenance"]["commands"][0] for m in site.manifests("ext")}
    return {gpu: sorted(re.findall(r",code=(\w+)", command)) for gpu, command in commands.items()}


def test_an_extension_is_compiled_for_the_gpus_that_torch_would_compile_it_for(site):
    site.write("src/ext.cu", module(7, KERNEL))
    site.loader_script(sources=["src/ext.cu"])
    flags = site.call("python", "-c", "import torch; print(torch._C._cuda_getArchFlags())").out
    newest = max(map(int, re.findall(r"sm_(\d+)", flags)))
    if f"compute_{newest}" in site.call("nvcc", "--list-gpu-arch").out:
        site.record("--gpu", "19.1")  # which no nvcc knows
        assert codes(site) == {"19.1": [f"compute_{newest}", f"sm_{newest}"]}
    else:  # the toolkit is older than torch's
        assert f"no working CUDA toolchain for sm_{newest}" in site.record("--gpu", "19.1", status=1).err

    listed = {**site.with_gpus("9.0"), "TORCH_CUDA_ARCH_LIST": "7.5;8.0+PTX"}
    site.fill(site.miss(env=listed))
    assert codes(site)["8.0"] == ["compute_80", "sm_80"]
    site.new_node()
    assert site.run(env=listed).result == 7
    assert "built for sm_80; this node has sm_90" in site.miss(env=site.with_gpus("9.0")).err


def test_a_cpp_extension_finds_cudas_headers_and_libraries_in_the_wheels(site):
    version = "[] { int v = 0; cublasGetProperty(MAJOR_VERSION, &v); return v; }()"
    sources = {
        "blas": module(version, "#include <cuda_runtime.h>\n#include <cublas_v2.h>"),
        "optional": "#if __has_include(<cublas_v2.h>)\n#error stock would not find it\n#endif",
        "apart": "#include <nccl.h>",
    }
    tables = [f'[[extension]]\nname="{name}"\nsources=["${{here}}/{name}.cpp"]\n' for name in sources]
    for name, text in sources.items():
        site.write(f"{name}.cpp", text)
    recipe = site.write("r.toml", "format=1\n" + tables[0] + 'extra_ldflags=["-lcublas"]\n' + "".join(tables[1:]))
    ran = site.opcache("warm", "--recipe", recipe, "--json", *V3, status=1)
    assert ran.statuses == {"blas": "built", "optional": "built", "apart": "failed"}
    assert "nvidia/nccl/include/nccl.h, which opcache's scan did not find" in ran.err
    site.loader_script("blas", sources=["blas.cpp"], extra_ldflags=["-lcublas"])
    assert site.run().result == installed_torch(None).cuda_major

    # With no toolkit at all, the runtime's headers still work. cuBLAS's need CCCL, which torch does not install.
    site.env["PATH"] = site.env["PATH"].partition(":")[2]
    site.write("optional.cpp", "#include <cuda_runtime.h>")
    site.write("blas.cpp", "#include <cublas_v2.h>")
    ran = site.opcache("warm", "--recipe", recipe, "--json", *V3, status=1)
    assert ran.statuses["optional"] == "built"
    assert ran.statuses["blas"] == "built" or "This looks like cuda-headers-missing" in ran.err
