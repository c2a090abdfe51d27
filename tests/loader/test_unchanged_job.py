"""What a job does to its descriptors, and what happens to its node folder and settings, harms neither side."""

import shutil
import sys
import textwrap

import pytest
from harness import ROOT, module

LOADS = """
import ctypes, shutil, subprocess
from torch.utils.cpp_extension import load, load_inline
def one(): return load("one", ["one.cpp"]).value()
def library():
    path = load("library", ["library.cpp"], is_python_module=False)
    return ctypes.CDLL(path).value()
def inline(): return load_inline("inlined", open("inlined.txt").read(), extra_include_paths=["light"]).value()
def program(): return subprocess.call([load("program", ["program.cpp"], is_python_module=False, is_standalone=True)])
"""
REUSE = """
def reuse(prefix):
    os.closerange(3, 256)
    files = [open(f"{prefix}{n}.own", "w+") for n in range(20)]
    for file in files:
        file.write("results")  # it reaches the disk only if the descriptor is still open at the end
    return files
"""


@pytest.fixture(scope="module")
def warmed(new_site):
    site = new_site()
    site.write("one.cpp", module(1))
    site.write("library.cpp", 'extern "C" int value() { return 2; }')
    site.write("inlined.txt", module(3))
    site.write("program.cpp", "int main() { return 4; }")
    site.write("light/torch/extension.h", "")  # in place of torch's, which takes a minute
    site.write("loads.py", LOADS)
    site.script("from loads import *\nresult([one(), library(), inline(), program()])")
    assert site.run("missing").result == [1, 2, 3, 4]
    return site


@pytest.fixture
def site(new_site, warmed):
    site = new_site()
    shutil.copytree(warmed.folder, site.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node*", "*.jsonl"))
    return site


def job(site, code):
    site.script(f"from loads import *\n{REUSE}\n{textwrap.dedent(code)}")


def full(site, options="size=4k"):
    """A command prefix under which the node folder has no room, and the other temporary folder is the site's."""
    site.env["TMPDIR"] = str(site.folder)
    return site.mounting(f"mount -t tmpfs -o {options},mode=700 none {site.node}", f"fallocate -l 4k {site.node}/x")


def own_files(site):
    return {path.read_text() for path in site.folder.glob("*.own")}


@pytest.mark.slow
def test_a_full_stderr_leaves_the_exit_status_0(site):
    assert site.run(under=["sh", "-c", 'exec "$@" 2>/dev/full', "sh"]).result == [1, 2, 3, 4]


@pytest.mark.parametrize("store", ["folder", "zip", "s3"])
def test_descriptors_that_the_job_has_reused_are_left_alone(site, store, request):
    location = {"folder": "store", "zip": "carry.zip"}.get(store) or request.getfixturevalue("s3").url()
    site.use_store(location)
    if store != "folder":
        site.opcache("copy", "store", location)
    job(
        site,
        """
        atexit.register(lambda: [file.flush() for file in last])  # after opcache's own
        values, first = [one()], reuse("first")
        values.append(library())
        [file.close() for file in first]
        last = reuse("last")
        result(values)
        """,
    )
    ran = site.run()
    assert (ran.result, own_files(site)) == ([1, 2], {"results"})
    assert ran.err.endswith("2 loaded from the cache (library, one), 0 compiled, 0 missed\n")


def test_a_lock_whose_number_was_reused_is_not_unlocked_closed_or_replaced_in_a_fork(site):
    site.script(f"""
import fcntl
from opcache.host.node_lock import node_lock
{REUSE}
with node_lock("./lock", 1, print):
    os.unlink("lock")  # so that a new file may get its inode number
    files = reuse("a")
    [fcntl.flock(file, fcntl.LOCK_EX) for file in files]
    if os.fork() == 0:
        os._exit(not all(os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)) for file in files))
    forked = os.wait()[1]
result([forked, all("FLOCK" in open(f"/proc/self/fdinfo/{{file.fileno()}}").read() for file in files)])
""")
    assert site.call("python", "job.py").result == [0, True]


def test_a_build_in_memory_is_not_mistaken_for_one_whose_descriptor_was_closed(site):
    job(site, "values = [library(), program()]\nos.closerange(3, 256)\nresult([*values, one(), library(), program()])")
    assert site.run(under=full(site)).result == [2, 4, 1, 2, 4]


@pytest.mark.parametrize("options", ["size=4k", "nr_inodes=2"])
def test_every_kind_of_load_works_with_a_full_node_folder(site, options):
    assert site.run(under=full(site, options)).result == [1, 2, 3, 4]


def test_every_kind_of_load_works_with_nowhere_to_write(site):
    everything = 'for m in $(findmnt -rno TARGET); do mount -o remount,bind,ro "$m" 2>/dev/null || true; done'
    ran = site.run(under=site.mounting(everything, "cd $PWD"), env={"OPCACHE_LOG": None})
    assert ran.result == [1, 2, 3, 4]


def test_a_deepspeed_op_loads_with_a_full_node_folder(site):
    site.light_deepspeed()
    site.env["DS_ACCELERATOR"] = "cpu"
    site.opcache("warm", "cpu_adam", "--cpu", "x86-64")
    site.script(
        "from deepspeed.ops.op_builder import CPUAdamBuilder\nresult(os.readlink(CPUAdamBuilder().load().__file__))"
    )
    assert site.run(under=full(site)).result == "/memfd:cpu_adam.so (deleted)"


def test_a_node_folder_that_is_cleaned_away_comes_back_private(site):
    node = site.folder / "new/node"
    job(
        site,
        """
        from pathlib import Path
        os.umask(0o002)
        values, modes = [], set()
        for call in (one, library, inline, program, program):
            shutil.rmtree("new")
            values.append(call())
            modes |= {path.stat().st_mode & 0o777 for path in [Path("new"), *Path("new").rglob("*")] if path.is_dir()}
        shutil.rmtree("new")
        os.makedirs(os.environ["TRITON_CACHE_DIR"])  # as DeepSpeed does when it ends
        result([values, sorted(modes)])
        """,
    )
    assert site.run(env={"OPCACHE_NODE_DIR": str(node)}).result == [[1, 2, 3, 4, 4], [0o700]]
    assert {path.stat().st_mode & 0o777 for path in [node, *node.rglob("*")]} == {0o700}


@pytest.mark.parametrize(
    ("setting", "fault"),
    [
        ("os.environ['OPCACHE_COMPILE'] = 'always'", "OPCACHE_COMPILE must be never, kernels or missing"),
        ("open('opcache.toml', 'w').write('stores = 1')", "there is no setting 'stores'"),
        ("saved = {'later': 1}", "the later saved by `opcache enable` is no setting"),
    ],
)
def test_a_bad_setting_is_one_warning_and_an_error_only_for_a_build(site, setting, fault):
    site.script(f"""
        import opcache.loader
        saved = {{}}
        {setting}
        opcache.loader.install(saved)
        from loads import *
        try:
            one()
        except RuntimeError as error:
            result(str(error))
    """)
    ran = site.call("python", "job.py")
    assert fault in ran.result
    assert ran.err.count(fault) == ran.err.count("opcache: warning: ") == 1


def test_an_uninstalled_opcache_leaves_no_noise(site):
    del site.env["OPCACHE_STORE"]
    site.env.update(PYTHONPATH=None, PYTHONDONTWRITEBYTECODE=None)
    site.call(sys.executable, "-m", "venv", "--without-pip", "other")
    package = next(site.folder.glob("other/lib/*/site-packages")) / "opcache"
    shutil.copytree(ROOT / "src/opcache", package, ignore=shutil.ignore_patterns("__pycache__"))
    site.call("other/bin/python", "-m", "opcache", "enable")
    # As pip does, this leaves the bytecode of `python -O`. A Python that was running meanwhile imports torch after it.
    site.write("stand_in/torch.py", "")
    uninstall = f"import pathlib; [path.unlink() for path in pathlib.Path({str(package)!r}).rglob('*.py')]"
    running = site.call("other/bin/python", "-O", "-c", f"{uninstall}; import torch", env={"PYTHONPATH": "stand_in"})
    assert list(package.glob("loader/__pycache__/*.opt-1.pyc"))
    assert running.text + site.call("other/bin/python", "-c", "pass").text == ""
