"""Another library's run of a compiler is a build like any other: in its key, its verdicts, its store and its recipe."""

import shutil

import pytest
from compiling import COMPILE, outcomes, write_library
from harness import conda_gcc, cuda_toolkit

from opcache.host.cpu import levels

GENERATING = """
    import tempfile
    cache = os.path.expanduser("~/.cache/library")
    os.makedirs(cache, exist_ok=True)
    open(f"{cache}/settings.h", "w").write(f"#define SETTING {os.environ.get('SETTING', 5)}\\n")
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile("w", suffix=".cpp") as source:
        source.write(f'#include "{cache}/settings.h"\\n#include <value.h>\\n')
        source.write('extern "C" int value() { return VALUE + SETTING; }\\n'), source.flush()
        made = f"{folder}/{os.urandom(4).hex()}.so"
        subprocess.run(["g++", "-shared", "-fPIC", "-Iinclude", f"-I{folder}", source.name, "-o", made], check=True)
        shutil.copy(made, "out/lib.so")
"""


def compiling(site, flags, **options):
    write_library(site, f"subprocess.run('gcc {COMPILE} {flags}', shell=True, check=True)", **options)


def missed(site, **options):
    site.new_node()
    return site.run("never", status=1, **options).err


def test_a_key_holds_no_path_and_no_compiler(site, new_site, bare):
    write_library(site, GENERATING)
    site.first_on_path(*conda_gcc("gcc-new"))
    site.record(env={"HOME": str(site.folder / "home")})
    other = new_site()
    other.use_store(site.store)
    write_library(other, GENERATING)
    assert other.run(under=bare, env={"HOME": str(other.folder / "another home")}).result == 47


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda site: site.write("include/value.h", "#define VALUE 1\n"), "value.h"),
        (lambda site: compiling(site, "-O3"), "-O3"),
        (lambda site: site.env.update(SOURCE_DATE_EPOCH="1"), "SOURCE_DATE_EPOCH"),
    ],
)
def test_a_miss_says_what_differs(site, change, told):
    compiling(site, "-O2")
    site.record()
    change(site)
    assert told in missed(site).partition("Fill it")[0].partition("opcache: no build of")[2]


def test_native_becomes_a_level_that_a_lesser_cpu_refuses(site):
    compiling(site, "-march=native", value="\\\n(sizeof(__BIGGEST_ALIGNMENT__) * 0 + __BIGGEST_ALIGNMENT__)")
    site.record("--cpu", "x86-64-v3")
    site.new_node()
    assert site.run(under=site.with_cpu("x86-64-v3")).result == 32
    said = missed(site, under=site.with_cpu("x86-64-v2"))
    assert "x86-64-v3" in said and "--cpu x86-64-v2" in said


def test_a_library_that_the_node_lacks_is_a_miss(site):
    site.write("deps/dep.c", "int dep(void) { return 3; }")
    site.call("gcc", "-shared", "-fPIC", "deps/dep.c", "-Wl,-soname,libdep.so.1", "-o", "deps/libdep.so.1")
    (site.folder / "deps/libdep.so").symlink_to("libdep.so.1")
    compiling(site, f"-Ldeps -ldep -Wl,-rpath,{site.folder}/deps", value="dep()\nint dep(void);")
    site.record()
    site.new_node()
    assert site.run().result == 3
    shutil.rmtree(site.folder / "deps")
    assert "libdep" in missed(site)


def test_a_program_is_served_and_runs(site, bare):
    site.write("main.c", "int main(void) { return 7; }")
    site.script("result(os.system('rm -f a.out; cc main.c && ./a.out') >> 8)")
    site.record()
    site.new_node()
    assert site.run(under=bare).result == 7


def test_the_job_gets_the_list_of_what_was_read(site, bare):
    write_library(site, f"subprocess.run('gcc -MMD -MF out/read.d {COMPILE}'.split(), check=True)")
    site.record()
    site.new_node()
    site.run(under=bare)
    target, _, read = (site.folder / "out/read.d").read_text().partition(":")
    assert target == "out/lib.so" and f"{site.folder}/include/value.h" in read.split()


@pytest.mark.parametrize("way", [GENERATING, "with ninja", "in two runs", "from stdin"], ids=lambda way: way[:12])
def test_a_recipe_rebuilds_it_after_its_generated_files_are_gone(site, bare, way):
    write_library(site, way)
    site.env["HOME"] = str(site.folder / "home")
    expected = site.call("python", "job.py").result
    site.record("--save-recipe", "job.toml")
    site.record("--save-recipe", "again.toml")
    assert (site.folder / "job.toml").read_text() == (site.folder / "again.toml").read_text()
    for folder in ("store", "home", "out"):
        shutil.rmtree(site.folder / folder, ignore_errors=True)
    site.new_node()
    site.opcache("check", "--recipe", "job.toml", status=3)
    site.opcache("warm", "--recipe", "job.toml")
    site.opcache("check", "--recipe", "job.toml")
    site.new_node()
    assert site.run(under=bare).result == expected and set(outcomes(site)) == {"hit"}


def test_a_recipe_with_accents_gives_the_same_key_in_an_ascii_locale(site):
    write_library(site, "from stdin")
    site.write("lib.c", 'int value(void) { return sizeof "é"; }')
    assert site.opcache("warm", "--save-recipe", "job.toml", "--", "python", "job.py").result == 3
    assert "é" in (site.folder / "job.toml").read_text()
    site.new_node()
    site.opcache("check", "--recipe", "job.toml", env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ('"cc",', '"rm",', "starts with cc, c++ or nvcc"),
        ('"output-0000",', '"../x",', "results must name"),
        ("[[run]]", "[[run]]\nenvironment = { LD_PRELOAD = ['x'] }", "cannot set LD_PRELOAD"),
        ("gcc", "../gcc", "tools must be names"),
    ],
)
def test_a_damaged_recipe_is_refused_with_the_cause(site, old, new, told):
    write_library(site)
    site.record("--save-recipe", "job.toml")
    text = (site.folder / "job.toml").read_text()
    assert old in text, text
    site.write("job.toml", text.replace(old, new))
    assert told in site.opcache("warm", "--recipe", "job.toml", status=2).err


def test_it_is_signed_copied_verified_and_collected(site, bare):
    write_library(site, "in two runs")
    site.opcache("keygen", "key")
    site.env["OPCACHE_TRUSTED_KEYS"] = "key.pub"
    site.record(env={"OPCACHE_TRUSTED_KEYS": None})
    assert "unsigned" in missed(site)
    shutil.rmtree(site.store)
    site.record("--sign-key", "key")
    site.opcache("copy", site.store, "copy")
    site.use_store(site.folder / "copy")
    site.opcache("verify")
    site.new_node()
    assert site.run(under=bare).result == 42
    site.opcache("gc", "--max-size", "0")
    assert site.opcache("ls", "--json").json["builds"] == []


DECLINED = {
    "other-outputs": f"gcc {COMPILE} -save-temps=obj",
    "unknown-inputs": f"gcc {COMPILE} -B/usr/bin",
    "other-inputs": f"echo > empty.s && gcc {COMPILE} empty.s",
    "other-program": "printf 'rule stamp\\n command = touch $out\\nbuild x: stamp\\ndefault x\\n' >> out/build.ninja",
    "shell-syntax": "sed -i 's/-shared/-shared `true`/' out/build.ninja",
    "ninja-file": "printf 'build lib.o2: compile ../lib.c || d\\n dyndep = d\\ndefault lib.o2\\n' >> out/build.ninja; "
    "printf 'ninja_dyndep_version = 1\\nbuild lib.o2: dyndep\\n' > out/d",
}


@pytest.mark.parametrize("cause", DECLINED)
def test_what_has_no_faithful_key_is_declined_with_its_cause(site, cause):
    command = DECLINED[cause] + " && ninja -C out" * ("build.ninja" in DECLINED[cause])
    write_library(site, f"subprocess.run({command!r}, shell=True, check=True)")
    assert f"({cause})" in site.run("never", status=1).err and not (site.folder / "out/lib.so").exists()
    assert site.run("kernels").result == 42
    assert [(event["event"], event["cause"]) for event in site.events()] == [("miss", cause), ("build", cause)]
    assert cause in site.record(status=1).err and not list(site.store.glob("v1/compiler-run/*"))


def test_runs_with_a_precompiled_header_are_left_to_the_job_with_one_warning(site):
    site.script("os.system('for n in a b; do echo int x = 1\\\\; > $n.c; gcc -include first.h -c $n.c; done')")
    site.call("gcc", site.write("first.h", ""))
    ran = site.run("kernels")
    assert ran.err.count("uses a precompiled header") == 1 and "2 compiled" in ran.err and not site.archives()


def test_a_header_that_the_scan_cannot_find_is_caught_by_the_audit(site):
    site.write("elsewhere/hidden.h", "")
    computed = "42\n#define TEXT(x) #x\n#define IN(x) TEXT(x/hidden.h)\n#include IN(FOLDER)"
    compiling(site, "-DFOLDER=../../elsewhere", value=computed)
    shutil.move(site.folder / "elsewhere", outside := site.folder.parent / "elsewhere")
    try:
        ran = site.run("kernels")
    finally:
        shutil.rmtree(outside)
    assert ran.result == 42 and "hidden.h" in ran.err and not site.archives()
    assert [event["cause"] for event in site.events()] == ["unlisted-file"]


CUDA_JOB = """
    import shutil, subprocess
    home = os.environ.get("CUDA_HOME") or os.path.dirname(os.path.dirname(shutil.which("nvcc")))
    version = subprocess.check_output([f"{home}/bin/nvcc", "--version"], text=True)
    flags = ["--cubin", f"-arch={os.environ.get('ARCH', 'sm_90a')}", f"-I{home}/include"]
    subprocess.run([f"{home}/bin/nvcc", *flags, "kernel.cu", "-o", "kernel.cubin"], check=True)
    with open("kernel.cubin", "rb") as cubin:
        result([version, b"draw" in cubin.read()])
    os.unlink("kernel.cubin")
"""
KERNEL = (
    "#include <curand_kernel.h>\n__global__ void draw(curandState* state, float* x) { *x = curand_uniform(state); }"
)


@pytest.mark.cuda
def test_nvcc_gets_the_composed_home_and_a_bare_node_needs_none(site, bare):
    site.write("kernel.cu", KERNEL)
    site.script(CUDA_JOB)
    toolkit = {"CUDA_HOME": str(cuda_toolkit())}
    assert "curand_kernel.h" in site.call("python", "job.py", env=toolkit, status=1).err
    site.record("--save-recipe", "job.toml", env=toolkit)
    version = site.call(cuda_toolkit() / "bin/nvcc", "--version").out
    shutil.rmtree(site.store)
    site.opcache("warm", "--recipe", "job.toml", "--cuda-home", cuda_toolkit())
    site.new_node()
    assert site.run(under=bare).result == site.run(env=toolkit).result == [version, True]
    assert "had -arch=sm_90a, and now have -arch=sm_80" in missed(site, under=bare, env={"ARCH": "sm_80"})
    assert "-DMORE" in missed(site, under=bare, env={"NVCC_APPEND_FLAGS": "-DMORE"})


@pytest.mark.cuda
def test_native_code_that_reads_cuda_home_and_starts_nvcc_is_served(site, bare):
    """As DeepGEMM does: Python finds the home and hands it to C++, which asks for the version and then compiles."""
    site.write("kernel.cu", "__global__ void fill(float* x) { *x = 1; }")
    site.script("""
        import ctypes
        nvcc, system = os.environ["CUDA_HOME"] + "/bin/nvcc", ctypes.CDLL(None).system
        commands = [f"{nvcc} --version > version", "$CUDA_HOME/bin/nvcc kernel.cu -cubin -arch=sm_90 -o made"]
        result([[system(command.encode()) for command in commands], open("version").read(), os.path.getsize("made")])
        os.unlink("made")
    """)
    recorded = site.opcache("warm", "--", "python", "job.py", env={"CUDA_HOME": str(cuda_toolkit())}).result
    site.new_node()
    assert site.run(under=bare).result == recorded and recorded[0] == [0, 0] and outcomes(site) == ["hit"]


def test_this_machines_level_is_the_default_for_native(site):
    compiling(site, "-march=native")
    (request,) = [one for one in site.record().json["requests"] if one["kind"] == "compiler-run"]
    assert [target["cpu"].partition("+")[0] for target in request["targets"]] == [levels()[-1]]


@pytest.mark.parametrize(
    ("folder", "include"),
    [("many/thrust", "#include <thrust/entry>"), ("many/own", "#define NAME <own/entry>\n#include NAME")],
)
def test_an_edit_anywhere_in_a_large_folder_of_headers_is_a_miss(site, folder, include):
    for number in range(200):
        site.write(f"{folder}/{number}.h", f"#define IN_FOLDER {number}\n")
    site.write(f"{folder}/entry", '#include <nv/target>\n#include "7.h"\n')
    site.write("many/nv/target", "")
    compiling(site, "-Imany", value=f"IN_FOLDER\n{include}")
    site.record()
    for name in (f"{folder}/entry", f"{folder}/7.h", "many/nv/target"):
        assert site.run().result == 7
        before = (site.folder / name).read_text()
        site.write(name, "#define MORE\n")
        assert name.rpartition("/")[2] in missed(site)
        site.write(name, before)
