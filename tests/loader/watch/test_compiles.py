"""Every compile that a job starts is seen, counted, and refused under `never`."""

import json
import shutil

import pytest
from compiling import COMPILE, WAYS, outcomes, summaries, write_library
from harness import BIN

BY_PATH_FROM_C = f"assert ctypes.CDLL(None).system(b'/usr/bin/gcc {COMPILE}') == 0"


@pytest.mark.parametrize("way", WAYS)
def test_a_compile_is_refused_then_recorded_then_served_on_a_bare_node(site, bare, way):
    write_library(site, way)
    refused = site.run("never", status=1)
    assert "opcache: no build of" in refused.err and "1 missed" in summaries(refused)[0]
    assert not list(site.folder.glob("out/lib.*"))

    site.fill(refused)
    site.new_node()
    served = site.run("never", under=bare)
    assert served.result == 42 and set(outcomes(site)) == {"hit"}
    assert [summary.partition("), ")[2] for summary in summaries(served)] == ["0 compiled, 0 missed"]


@pytest.mark.parametrize("mode", ["kernels", "missing"])
def test_a_node_with_the_tools_compiles_and_publishes(site, mode):
    write_library(site)
    ran = site.run(mode)
    assert ran.result == 42 and summaries(ran) == ["0 loaded from the cache, 1 compiled (gcc lib.so), 0 missed"]
    assert [(one["event"], one["kind"], one["name"]) for one in site.events()] == [
        ("build", "compiler-run", "gcc lib.so")
    ]
    site.new_node()
    assert site.run("never").result == 42


def test_a_miss_is_told_once_even_if_the_library_hides_it(site):
    hidden = f"for _ in 1, 2: subprocess.run('gcc {COMPILE}'.split(), capture_output=True)\nsys.exit()"
    write_library(site, hidden)
    ran = site.run("never")
    assert ran.err.count("opcache: no build of gcc lib.so") == 1 and "warm" in ran.fill_command
    assert summaries(ran) == ["0 loaded from the cache, 0 compiled, 1 missed (gcc lib.so)"]


def test_the_processes_of_a_job_share_one_build_and_one_summary(site):
    write_library(site)
    site.script(
        """
        import subprocess
        compile = "import subprocess, sys; subprocess.run(f'gcc -c lib.c -o {sys.argv[1]}.o'.split(), check=True)"
        result([rank.wait() for rank in [subprocess.Popen([sys.executable, "-c", compile, name]) for name in "abcd"]])
        """
    )
    ran = site.run("kernels")
    assert ran.result == [0] * 4 and sorted(outcomes(site)) == ["build", "hit", "hit", "hit"]
    assert len(summaries(ran)) == 1 and len({path.read_bytes() for path in site.folder.glob("?.o")}) == 1


@pytest.mark.parametrize(
    "way",
    [
        BY_PATH_FROM_C,
        BY_PATH_FROM_C.replace("gcc", "gcc -pipe"),
        f"assert not os.system('C=/usr/bin/gcc; $C {COMPILE}')",
    ],
    ids=["from C", "with -pipe", "from a shell's variable"],
)
def test_a_compiler_that_another_program_starts_by_its_path_is_counted_and_refused(site, way):
    write_library(site, way)
    assert "cannot be cached, and compiling is off" in site.run("never", status=1).err
    assert not (site.folder / "out/lib.so").exists()
    ran = site.run("kernels")
    assert ran.result == 42 and "1 compiled (gcc lib.c)" in summaries(ran)[0]
    assert {event["cause"] for event in site.events()} == {"started-by-path"}


def test_warm_fails_rather_than_say_that_nothing_needs_compiling(site):
    write_library(site, BY_PATH_FROM_C)
    ran = site.opcache("warm", "--", "python", "job.py", status=1)
    assert "Nothing here needs compiling" not in ran.text and "started-by-path" in ran.err


@pytest.mark.parametrize("command", [["sh", "build.sh"], ["make"], ["/usr/bin/gcc", *COMPILE.split()]])
def test_a_job_with_no_python_is_watched_too(site, bare, command):
    write_library(site)
    (site.folder / "out").mkdir()
    site.opcache("warm", "--", *command)
    built = (site.folder / "out/lib.so").read_bytes()
    (site.folder / "out/lib.so").unlink()
    site.new_node()
    site.call(*bare, "opcache", "run", "--compile", "never", "--", *command)
    assert (site.folder / "out/lib.so").read_bytes() == built and outcomes(site) == ["hit"]


def test_an_output_in_shared_memory_is_a_compile(site):
    write_library(site)
    in_memory = (*site.mounting("mount -t tmpfs none /dev/shm"), "opcache", "run", "--compile", "never", "--")
    assert "no build of" in site.call(*in_memory, "gcc", "-c", "lib.c", "-o", "/dev/shm/lib.o", status=1).err


def test_a_tools_name_among_a_wrapped_commands_arguments_stays_an_argument(site):
    site.script("import subprocess; result([sys.argv[1:], subprocess.getoutput(['nice echo gcc'])])")
    ran = site.opcache("run", "--", "timeout", "-s", "9", "99", "env", "CC=gcc", "python", "job.py", "--with", "ninja")
    assert ran.result == [["--with", "ninja"], "gcc"]


def test_a_job_that_calls_activate_is_watched_with_its_own_settings(site):
    write_library(site, before="import opcache; opcache.activate(store='elsewhere', compile=sys.argv[1])")
    site.call("python", "job.py", "never", status=1)
    assert site.call("python", "job.py", "missing").result == 42
    assert list(site.folder.glob("elsewhere/v1/compiler-run/*")) and not site.archives()


def test_a_recording_sees_what_make_would_leave_as_it_is(site):
    write_library(site, "from make")
    site.call("python", "job.py")
    assert site.opcache("warm", "--json", "--", "make").statuses["library"] == "built"


def test_a_folder_that_ninja_has_kept_up_to_date_is_no_miss(site):
    write_library(site, "with ninja")
    site.call("python", "job.py")
    site.opcache("run", "--compile", "never", "--", "ninja", "-C", "out")
    assert outcomes(site) == []


def test_a_compile_error_is_the_compilers_own(site):
    write_library(site, f"ran = subprocess.run('gcc {COMPILE}'.split(), capture_output=True, text=True)", "oops")
    site.write("job.py", (site.folder / "job.py").read_text().replace("result(ctypes", "result(vars(ran)) #"))
    stock, watched = site.call("python", "job.py").result, site.run("kernels").result
    assert watched["returncode"] == stock["returncode"] == 1 and watched["args"] == stock["args"]
    assert stock["stderr"] in watched["stderr"] and not site.archives()


def test_a_hit_prints_the_warnings_that_the_compiler_did(site):
    write_library(site, value='42\n#warning "mind this"')
    site.record()
    site.new_node()
    assert "mind this" in site.run("never").err


PROBES = {
    "find_library": "import ctypes.util; result(ctypes.util._findLib_gcc('m'))",
    "has_function": "import setuptools, distutils.ccompiler as c; result(c.new_compiler().has_function('printf'))",
    "a flag's test": "result(os.system('echo | gcc -fopenmp -x c -c - -o /dev/null'))",
    "a flag's test, by a path": "result(os.system('C=/usr/bin/gcc; echo | $C -x c -c - -o /dev/null'))",
    "the preprocessor": "result(os.popen('echo __GNUC__ | gcc -E -P -').read())",
    "a version": "import subprocess; result(subprocess.check_output(['g++', '-dumpversion'], text=True))",
    "autoconf": "open('conftest.c', 'w').write('int x;'); result(os.system('gcc -c conftest.c'))",
}


@pytest.mark.parametrize("probe", PROBES)
def test_a_probe_passes_uncounted(site, probe):
    site.script(PROBES[probe])
    ran = site.run("never")
    assert ran.result == site.call("python", "job.py").result and "opcache" not in ran.err and outcomes(site) == []


@pytest.mark.parametrize(
    "command",
    [
        ["python", "-m", "pip", "install", "--no-build-isolation", "--no-index", "--target", "made", "./package"],
        ["sh", "-c", "cd package && python setup.py build_ext --build-lib ../made"],
    ],
)
def test_an_installer_compiles_uncounted(site, command):
    site.write("package/ext.c", "int value(void) { return 1; }")
    site.write("package/setup.py", "from setuptools import *\nsetup(name='p', ext_modules=[Extension('e', ['ext.c'])])")
    site.script(f"import subprocess; subprocess.run({command!r}, check=True)")
    assert "opcache:" not in site.run("never").err
    assert list(site.folder.glob("made/e.*.so")) and outcomes(site) == []


def test_a_job_that_asks_for_no_tool_is_unchanged_and_asks_no_store(site, s3):
    site.use_store(s3.url("store"))
    site.script(
        """
        import shutil, subprocess
        ran = subprocess.run(["echo", "a b"], capture_output=True, text=True)
        try:
            subprocess.run(["no-such-program"])
        except OSError as error:
            raised = repr(error), error.filename
        tools = [name for name in sys.modules if name.startswith(("opcache.store", "opcache.loader.cache"))]
        seen = {name: os.environ.get(name) for name in ("PATH", "COMPILER_PATH", "_OPCACHE_PYTHON")}
        result([vars(ran), raised, os.system("exit 3"), shutil.which("ls"), dict(os.environ)["PATH"], seen, tools])
        """
    )
    ran = site.run("never")
    assert ran.result == site.call("python", "job.py").result and ran.err == "" and not s3.requests


def test_a_disabled_loader_watches_nothing(site):
    write_library(site)
    assert site.run("never", env={"OPCACHE_DISABLE": "1"}).result == 42 and outcomes(site) == []


def test_a_stand_in_runs_the_real_tool_when_opcaches_python_is_gone(site):
    write_library(site)
    (site.folder / "out").mkdir()
    site.script("result(os.popen('env -0').read().split('\\0'))")
    inherited = dict(entry.split("=", 1) for entry in site.run("never").result if entry)
    site.call("sh", "build.sh", env={**inherited, "_OPCACHE_PYTHON": "/nonexistent"})
    assert (site.folder / "out/lib.so").exists()


def test_text_in_a_path_stays_text(site, bare):
    name = "a b;$(touch ran) 'é\x1b[31m"
    command = ["gcc", "-shared", "-fPIC", f"{name}.c", "-o", f"out/{name}.so"]
    write_library(site, f"subprocess.run({command!r}, check=True); os.rename({command[-1]!r}, 'out/lib.so')")
    shutil.copy(site.folder / "lib.c", site.folder / f"{name}.c")
    said = site.run("never", status=1).err + site.record("--save-recipe", "job.toml").err
    shutil.rmtree(site.store)
    said += site.opcache("warm", "--recipe", "job.toml").text
    site.new_node()
    ran = site.run("never", under=bare)
    assert ran.result == 42 and "\x1b" not in said + ran.err and not list(site.folder.rglob("ran"))


def test_ccache_before_a_compiler_makes_no_difference(site):
    write_library(site)
    site.record()
    site.write("bin/ccache", '#!/bin/sh\ntouch ran; exec "$@"\n', executable=True)
    write_library(site, f"subprocess.run('bin/ccache gcc {COMPILE}'.split(), check=True)")
    assert site.run("never").result == 42 and not (site.folder / "ran").exists()


def test_torchs_own_extensions_do_not_go_through_the_watch(site):
    site.extension(7)
    ran = site.opcache("warm", "--json", "--", BIN / "python", "job.py")
    assert [request["kind"] for request in json.loads(ran.out)["requests"]] == ["torch-extension"]
