"""Machines that are really broken. A stock job fails on each; `explain` reads its log, and `doctor` the machine."""

import shutil
import signal
import sysconfig

import pytest
from harness import BIN, KERNEL, conda_gcc, cuda_toolkit, eventually, module

NEW_CXX = "#include <vector>\nvoid f(void (*g)()) noexcept { try { g(); } catch (int) {} }"
BINARY = "extensions/ext/ext.so"


@pytest.fixture
def site(site):
    site.extension()
    site.write("job.toml", '[[extension]]\nname = "ext"\nsources = ["src/ext.cpp"]')
    site.env["TORCH_EXTENSIONS_DIR"] = str(site.folder / "extensions")
    (site.folder / "extensions/ext").mkdir(parents=True)
    return site


def explained(site, log):
    site.write("job.log", log)
    return [cause["id"] for cause in site.opcache("explain", "--json", "job.log").json["causes"]]


def doctor(site, *words, under=(), status=0):
    selectors = words or ("--recipe", "job.toml")
    found = site.call(*under, "opcache", "doctor", "--json", "--timeout", "300", *selectors, status=status).json
    return {finding["id"]: finding["severity"] for finding in found["findings"]}


def old_gcc(site):
    site.first_on_path(*conda_gcc("gcc-old"))
    site.extension(1, "#include <c10/util/ArrayRef.h>")


def new_gcc(site):
    site.first_on_path(*conda_gcc("gcc-new"))
    site.extension(1, NEW_CXX)


def no_cc1plus(site):
    return site.mounting(f"mount --bind /dev/null {site.call('g++', '-print-prog-name=cc1plus').out.strip()}")


def no_python_h(site):
    return site.mounting(f"mount -t tmpfs none {sysconfig.get_path('include', scheme='posix_prefix')}")


def no_libc_headers(site):
    return site.mounting("mount -t tmpfs none /usr/include")


def ninja_of_another_python(site):
    site.write("first/bin/ninja", f"#!{BIN}/python -S\nfrom ninja import ninja", executable=True)
    site.before_on("PATH", site.folder / "first/bin")


def no_ninja(site):
    for name in ("python", "opcache"):
        site.write(f"first/{name}", f'#!/bin/sh\nexec {BIN / name} "$@"', executable=True)
    site.env["PATH"] = site.env["PATH"].replace(str(BIN), str(site.folder / "first"))
    others = filter(None, [shutil.which("ninja", path=site.env["PATH"])])
    return site.mounting(*(f"mount --bind /dev/null {other}" for other in others))


def read_only_cache(site):
    return site.read_only(site.folder / "extensions")


def noexec_cache(site):
    return site.mounting("mount -t tmpfs -o noexec none extensions")


def full_disk(site):
    site.env["TMPDIR"] = str(site.node)
    return site.mounting(f"mount -t tmpfs -o size=64k,mode=700 none {site.node}", f"fallocate -l 64k {site.node}/x")


def leftover(site, source, *flags):
    """Of another environment. ninja takes it for up to date."""
    site.call("python", "job.py")
    site.write("other.cpp", module(1, source))
    include = f"-I{sysconfig.get_path('include', scheme='posix_prefix')}"
    site.call("g++", "-shared", "-fPIC", include, "-DTORCH_EXTENSION_NAME=ext", "other.cpp", "-o", BINARY, *flags)


def binary_of_another_torch(site):
    leftover(site, "namespace c10 { extern int removed; }\nint* used = &c10::removed;")


def binary_of_another_cuda(site):
    site.call("gcc", "-shared", "-x", "c", "/dev/null", "-Wl,-soname,libcudart.so.11.0", "-o", "old.so")
    leftover(site, "", "-Wl,--no-as-needed", "old.so")


def half_written_binary(site):
    site.call("python", "job.py")
    site.write(BINARY, "\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("breaking", "fault", "severity"),
    [
        (old_gcc, "gcc-too-old", "warning"),
        (new_gcc, "libstdcxx-too-old", "warning"),
        (no_cc1plus, "compiler-missing", "fault"),
        (no_python_h, "python-h-missing", "fault"),
        (no_libc_headers, "system-headers-missing", "fault"),
        (ninja_of_another_python, "ninja-broken", "warning"),
        (no_ninja, "ninja-missing", "warning"),
        (read_only_cache, "cache-not-writable", "warning"),
        (noexec_cache, "noexec-mount", "warning"),
        (full_disk, "disk-full", "fault"),
        (binary_of_another_torch, "stale-binary-abi", "warning"),
        (binary_of_another_cuda, "runtime-lib-missing", "warning"),
        (half_written_binary, "shared-fs-race", "warning"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_both_name_the_fault_and_it_matters_only_if_opcache_has_no_way_round(site, breaking, fault, severity):
    under = breaking(site) or ()
    assert explained(site, site.call(*under, "python", "job.py", status=1).text) == [fault]
    assert doctor(site, under=under, status=int(severity == "fault")) == {fault: severity}


def test_a_lock_is_stale_unless_a_process_holds_it(site):
    with site.write("extensions/ext/lock", "").open():
        assert doctor(site) == {}
    assert doctor(site) == {"stale-lock": "warning"}
    site.script("""
        import time
        from torch.utils.cpp_extension import load
        time.sleep = lambda _, sleep=time.sleep: (open("waiting", "w").close(), sleep(60))
        load("ext", ["src/ext.cpp"])
    """)
    with site.start("python", "job.py") as job:
        eventually((site.folder / "waiting").exists)
        job.send_signal(signal.SIGINT)
        assert explained(site, job.communicate()[1]) == ["stale-lock"]


@pytest.mark.slow
def test_no_libaio_matters_only_to_nvme_offload(site):
    under = site.mounting(
        *(f"mount --bind /dev/null {path}" for path in site.call("find", "/usr/lib", "-name", "libaio.so").out.split())
    )
    site.script("from deepspeed.ops.op_builder import AsyncIOBuilder\nAsyncIOBuilder().jit_load()")
    site.light_deepspeed()
    assert explained(site, site.call(*under, "python", "job.py", status=1).text) == ["libaio-missing"]
    assert doctor(site, "--recipe", "nvme-offload", under=under, status=1) == {"libaio-missing": "fault"}
    assert doctor(site, under=under) == {}


def test_a_compiler_that_is_killed(site):
    site.write("tools/cc1plus", "#!/bin/sh\nkill -9 $$", executable=True)
    log = site.call("python", "job.py", status=1, env={"COMPILER_PATH": str(site.folder / "tools")}).text
    assert explained(site, log) == ["compiler-oom-killed"]


def test_a_miss_of_opcaches_own(site):
    assert explained(site, site.miss().text) == ["cache-miss"]


def too_new_for_nvcc(site):
    site.env.update(zip(("CC", "CXX"), map(str, conda_gcc("gcc-new"))))
    site.write("src/ext.cu", module(1, KERNEL))


def other_cuda(site):
    site.relabel_torch(cuda="11.8")
    site.script("from deepspeed.ops.op_builder import builder\nbuilder.assert_no_cuda_mismatch()")


def no_toolkit(site):
    site.env.update(CUDA_HOME=":/usr/local/cuda")


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize(
    ("breaking", "gpu", "in_the_log", "findings"),
    [
        (id, "9.0", "cuda-headers-missing", {"cuda-headers-missing": "warning", "cuda-lib-not-linkable": "warning"}),
        (too_new_for_nvcc, "9.0", "gcc-too-new-for-nvcc", {"libstdcxx-too-old": "warning"}),
        (id, "3.5", "unsupported-gpu-arch", {"unsupported-gpu-arch": "fault"}),
        (other_cuda, "9.0", "cuda-version-mismatch", {"cuda-version-mismatch": "fault"}),
        (no_toolkit, "9.0", "cuda-toolkit-not-found", {"cuda-toolkit-not-found": "warning"}),
        (id, "", "no-gpu-at-build", {"no-gpu-at-build": "note"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_with_cuda(site, breaking, gpu, in_the_log, findings):
    site.before_on("PATH", cuda_toolkit() / "bin")
    site.write("src/ext.cu", module(1, f"#include <cusparse.h>\n{KERNEL}"))
    site.write("job.toml", '[[extension]]\nname = "ext"\nsources = ["src/ext.cu"]')
    site.loader_script(sources=["src/ext.cu"])
    site.env["TORCH_CUDA_ARCH_LIST"] = gpu
    breaking(site)
    assert explained(site, site.call("python", "job.py", status=1).text) == [in_the_log]
    assert doctor(site, status=int("fault" in findings.values())).items() >= findings.items()
