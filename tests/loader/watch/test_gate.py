"""A node that lacks a tool answers a look for it as the recording's machine did, and only then."""

import shutil

import pytest
from compiling import outcomes, write_library
from harness import conda_gcc

# Each is true or says something where the tool is, and is false or empty where it is not.
LOOKS = {
    "shutil.which": "bool(shutil.which('ninja'))",
    "which": "subprocess.run(['which', 'ninja'], capture_output=True).returncode == 0",
    "which in a shell": "bool(os.popen('which ninja').read())",
    "command -v": "bool(os.popen('command -v ninja && ninja --version').read().count('.'))",
    "a version": "said(['ninja', '--version'])",
    "a version on stderr": "said(['gcc', '-v'])",
    "by the path that was found": "said([shutil.which('g++') or 'none', '--version'])",
    "by an absolute path": "said(['/usr/bin/g++', '-dumpmachine'])",
    "a flag that is refused": "said(['g++', '-fno-such-flag', '-x', 'c++', '-c', os.devnull, '-o', os.devnull])",
    "from C": "ctypes.CDLL(None).system(b'ninja --version > said') == 0 and open('said').read()",
    "the preprocessor": "os.popen('echo __GNUC__ | gcc -E -P - 2>/dev/null').read()",
}
START = """
import ctypes, shutil, subprocess
def said(command):
    try:
        ran = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        return None
    return ran.returncode, ran.stdout, ran.stderr
"""


def looking(site, look, name="job.py"):
    site.script(f"{START}result({LOOKS.get(look, look)})", name)


@pytest.mark.parametrize("look", LOOKS)
def test_a_bare_node_answers_as_the_recording_did(site, bare, look):
    looking(site, look)
    stock = site.call("python", "job.py").result
    assert stock and not site.run(under=bare).result
    site.record()
    site.new_node()
    ran = site.run(under=bare)
    assert ran.result == stock and "looked for" not in ran.err


def test_a_look_in_vain_is_told_once_with_the_packages_name(site, bare):
    site.write("shy/__init__.py", "import shutil\nfound = [shutil.which(name) for name in ('nvcc', 'nvcc', 'ls')]")
    site.script("import shy; result(shy.found[:2])")
    ran = site.run("kernels", under=bare)
    assert ran.result == [None, None] and ran.err.count("shy looked for nvcc, which this node lacks") == 1


def test_only_the_tools_that_a_recording_used_are_offered(site, bare):
    looking(site, "a version")
    site.record()
    looking(site, "[bool(shutil.which(name)) for name in ('ninja', 'nvcc', 'g++')] + [os.environ.get('CUDA_HOME')]")
    site.new_node()
    assert site.run(under=bare).result == [True, False, False, None]


def test_a_recording_in_another_environment_offers_nothing(site, bare):
    looking(site, "shutil.which")
    site.record()
    site.new_node()
    site.relabel_torch(__version__="0.1")
    assert site.run(under=bare).result is False


def test_a_question_that_was_never_asked_fails_and_is_told(site, bare):
    looking(site, "said(['g++', '--version'])")
    site.record()
    looking(site, "said(['g++', '-dumpversion'])[:2]")
    site.new_node()
    ran = site.run(under=bare)
    assert ran.result == [1, ""] and "no recording has the answer to `g++ -dumpversion`" in ran.err


def test_each_job_gets_the_answers_of_its_own_builder(site, bare):
    """The answer becomes a flag, so a job that got the other's would miss."""
    flag = 'f\'-DFLAG={subprocess.check_output(["gcc", "-dumpversion"], text=True).split(".")[0]}\''
    write_library(site, f"subprocess.run(['gcc', {flag}, *'-shared lib.c -o out/lib.so'.split()], check=True)", "FLAG")
    shutil.copy(site.folder / "job.py", site.folder / "other.py")
    usual, path = site.call("python", "job.py").result, site.env["PATH"]
    site.record()
    site.first_on_path(*conda_gcc("gcc-new"))
    site.opcache("warm", "--", "python", "other.py")
    site.env["PATH"] = path
    for under in (bare, ()):
        site.new_node()
        assert [site.run(script=script, under=under).result for script in ("job.py", "other.py")] == [usual, 16]


def test_the_latest_recording_of_a_job_counts(site, bare):
    looking(site, "said(['gcc', '-dumpversion'])")
    usual, path = site.call("python", "job.py").result, site.env["PATH"]
    site.first_on_path(*conda_gcc("gcc-new"))
    newer, with_newer = site.call("python", "job.py").result, site.env["PATH"]
    for recorded_with, expected in ((path, usual), (with_newer, newer), (path, usual)):
        site.record(env={"PATH": recorded_with})
        site.new_node()
        assert site.run(under=bare, env={"PATH": path}).result == expected


def test_a_node_that_has_seen_the_job_needs_no_store(site, bare):
    write_library(site, "with ninja", before="assert shutil.which('ninja')")
    site.record()
    site.new_node()
    site.run(under=bare)
    site.store.rename(site.folder / "away")
    site.store.write_text("a store that cannot be read")
    assert site.run(under=bare).result == 42


def test_answers_that_are_not_signed_are_not_given(site, bare):
    looking(site, "a version")
    site.opcache("keygen", "key")
    site.record()
    site.new_node()
    ran = site.run(under=bare, env={"OPCACHE_TRUSTED_KEYS": "key.pub"})
    assert ran.result is None and "unsigned" in ran.err
    site.record("--sign-key", "key")
    site.new_node()
    assert site.run(under=bare, env={"OPCACHE_TRUSTED_KEYS": "key.pub"}).result[0] == 0


def test_a_recording_has_a_working_compiler_where_the_jobs_own_is_broken(site, bare):
    write_library(site, before="subprocess.run(['gcc', '--version'], check=True)")
    site.write("broken/gcc", "#!/bin/sh\necho 'gcc: fatal error: cannot execute cc1' >&2; exit 1\n", executable=True)
    broken = {"PATH": f"{site.folder}/broken:{site.env['PATH']}"}
    site.call("python", "job.py", env=broken, status=1)
    site.record(env=broken)
    site.new_node()
    assert site.run(under=bare).result == 42 and outcomes(site) == ["hit"]


def test_an_installer_is_not_offered_a_stand_in(site, bare):
    looking(site, "a version")
    site.record()
    site.write("setup.py", "import shutil; print(shutil.which('ninja'))")
    looking(site, "[bool(shutil.which('ninja')), said([sys.executable, 'setup.py'])[1]]")
    site.new_node()
    assert site.run(under=bare).result == [True, "None\n"]


def test_the_answers_survive_a_recipe(site, bare):
    looking(site, "a version")
    site.record("--save-recipe", "job.toml")
    shutil.rmtree(site.store)
    site.call(*bare, "opcache", "warm", "--recipe", "job.toml")
    site.new_node()
    assert site.run(under=bare).result == site.call("python", "job.py").result


@pytest.mark.parametrize("start", [[], ["sh", "launch.sh"], ["python", "job.py"]])
def test_a_slurm_node_is_not_shown_the_tools_of_the_node_that_started_it(site, bare, start):
    """A script takes srun's place, and hands its variables to a bare node as srun does."""
    task = ["srun", "sh", "task.sh"]
    site.before_on("PATH", site.write("bin/srun", f'#!/bin/sh\nexec {bare[0]} "$@"\n', executable=True).parent)
    site.write("task.sh", "command -v g$(echo ++) || echo none")
    site.write("launch.sh", " ".join(task))
    site.script(f"import subprocess; subprocess.run({task!r})")
    assert site.opcache("run", "--", *(start or task)).out == site.call(*task).out
