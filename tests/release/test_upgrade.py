"""A cluster upgrades one environment at a time, so a release and the checkout must each use what the other wrote."""

import shutil
import sys

import pytest
from adapters.triton.conftest import Triton
from compiling import write_library
from harness import ROOT, launching, module, package_folder
from release.installed import RELEASES, release_folder

pytestmark = [pytest.mark.upgrade, pytest.mark.xdist_group("release")]
NATIVE = f"""
    import opcache
    from deepspeed.ops.op_builder import CPUAdamBuilder
    from torch.utils.cpp_extension import load, load_inline
    link = [f"-L{{os.getcwd()}} -ldep -Wl,-rpath,{{os.getcwd()}}"]
    own = load("ext", ["src/ext.cpp"], ["-march=native"], extra_ldflags=link, extra_include_paths=["include"])
    inline = load_inline("inline", {module(6)!r}, no_implicit_headers=True)
    result([opcache.__file__, CPUAdamBuilder().load().value(), own.value(), inline.value()])
"""
AES = "_mm_cvtsi128_si32(_mm_aesenc_si128(_mm_set1_epi32(1), _mm_set1_epi32(2)))"


class Cluster:
    """A site with a job of each kind, which either side can run."""

    def __init__(self, site, commit):
        self.site, self.release, triton = site, release_folder(commit), Triton()
        site.light_deepspeed()
        site.write("include/value.h", '#define FROM_HEADER 3\nextern "C" int dep();')
        site.write("src/ext.cpp", module("FROM_HEADER + dep()", "#include <value.h>"))
        site.call("gcc", "-shared", site.write("dep.c", "int dep(void) { return 2; }"), "-o", "libdep.so")
        site.script(NATIVE, "native.py")
        site.script(launching("scale[(1,)](x, 20, 2.0, BLOCK=32)"), "kernel.py")
        site.before_on("PYTHONPATH", ROOT / "tests/data")
        if not triton.own:
            site.before_on("PYTHONPATH", triton.folder.parent)
        self.gpu = site.with_gpus("8.0")
        site.call("python", ROOT / "tests/data/make_libcuda.py", self.gpu["LD_LIBRARY_PATH"])
        self.old = {"PYTHONPATH": f"{self.release}:{site.env['PYTHONPATH']}"}

    def record(self, side):
        """Fill a new store, and write a recipe for each job."""
        shutil.rmtree(self.site.store, ignore_errors=True)
        self.site.new_node()
        warm = ("warm", "--save-recipe")
        self.site.opcache(*warm, "kernel.toml", "--", "python", "kernel.py", env={**side, **self.gpu})
        ran = self.site.opcache(*warm, "native.toml", "--", "python", "native.py", env=side)
        assert (str(self.release) in ran.out) == (side == self.old)

    def assert_hits(self, side, bare):
        site = self.site
        site.new_node()
        used, *values = site.run(script="native.py", under=bare, env=side).result
        assert (used.startswith(str(self.release)), values) == (side == self.old, [1, 5, 6])
        assert site.run(script="kernel.py", under=bare, env={**side, **self.gpu}).result == 1
        assert {event["event"] for event in site.events()} == {"hit"}
        assert {event["name"] for event in site.events()} >= {"cpu_adam", "ext", "inline", "cuda_utils", "scale"}

    def files(self):
        return {path: path.read_bytes() for path in self.site.store.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", params=RELEASES)
def cluster(request, new_site):
    return Cluster(new_site(), request.param)


def test_a_releases_store_and_recipe_hit_on_a_bare_node(cluster, bare):
    cluster.record(cluster.old)
    cluster.assert_hits({}, bare)
    check = (*bare, "opcache", "check", "--json", "--recipe")
    native = cluster.site.call(*check, "native.toml", "--gpu", "none").statuses
    assert native == dict.fromkeys(["cpu_adam", "ext", "inline"], "hit")
    assert cluster.site.call(*check, "kernel.toml", "--gpu", "8.0", env=cluster.gpu).statuses["scale"] == "hit"


def test_a_release_reads_and_clears_a_store_that_the_checkout_has_used(cluster, bare):
    site, old = cluster.site, cluster.old
    cluster.record({})
    before = cluster.files()
    listed = site.opcache("ls", "--json", env=old).json["builds"]
    assert [build["error"] for build in listed] == [None] * len(site.archives())
    assert {build["status"] for build in site.opcache("verify", "--remove", "--json", env=old).json["builds"]} == {"ok"}
    # With files old enough that anything it takes for a leftover would go.
    site.call("find", site.store, "-exec", "touch", "-d", "10 days ago", "{}", "+")
    site.opcache("gc", "--older-than", "90d", env=old)
    assert cluster.files() == before
    cluster.assert_hits(old, bare)
    site.opcache("gc", "--max-size", "1B", env=old)
    assert site.archives() == []


@pytest.mark.parametrize("commit", RELEASES)
def test_a_release_keeps_a_build_with_cpu_features_and_never_loads_it_on_a_cpu_without_them(site, commit, bare):
    old = {"PYTHONPATH": str(release_folder(commit))}
    site.extension(AES, "#include <immintrin.h>", extra_cflags=["-march=native"])
    value = site.run("missing").result
    (archive,) = site.archives()
    assert "+aes" in archive.name

    site.call("find", site.store, "-exec", "touch", "-d", "10 days ago", "{}", "+")
    assert [build["name"] for build in site.opcache("ls", "--json", env=old).json["builds"]] == ["ext"]
    site.opcache("verify", "--remove", env=old)
    site.opcache("gc", "--older-than", "90d", env=old)
    assert site.archives() == [archive]
    # The node folder still has its copy, which the release must not take either.
    site.miss(under=site.with_cpu(archive.name.partition("+")[0]), env=old)
    site.new_node()
    assert site.run(under=bare).result == value


@pytest.mark.parametrize("commit", RELEASES)
def test_a_release_keeps_and_copies_the_runs_and_answers_that_it_does_not_know(site, commit, bare):
    old = {"PYTHONPATH": str(release_folder(commit))}
    write_library(site, "with ninja", before="assert shutil.which('ninja')")
    site.record()
    archives = site.archives()
    site.call("find", site.store, "-exec", "touch", "-d", "10 days ago", "{}", "+")
    assert [build["error"] for build in site.opcache("ls", "--json", env=old).json["builds"]] == [None] * len(archives)
    site.opcache("verify", "--remove", env=old)
    site.opcache("gc", "--older-than", "90d", env=old)
    assert site.archives() == archives

    site.opcache("copy", site.store, site.folder / "copied", env=old)
    site.use_store(site.folder / "copied")
    site.new_node()
    assert site.run(under=bare).result == 42


@pytest.mark.parametrize("commit", RELEASES)
def test_the_pth_file_that_a_release_wrote_starts_the_checkout(site, commit, bare):
    site.extension(3)
    site.record()
    site.call(sys.executable, "-m", "venv", "--without-pip", "env")
    packages, python = next(site.folder.glob("env/lib/python*/site-packages")), site.folder / "env/bin/python"
    (packages / "a.pth").write_text(f"{package_folder('torch').parent}\n{package_folder('opcache').parent}\n")
    enable = (python, "-m", "opcache", "enable", "--store", site.store, "--compile", "never")
    site.call(*enable, env={"PYTHONPATH": str(release_folder(commit))})
    (written,) = packages.glob("opcache*.pth")

    site.new_node()
    assert site.call(python, "-c", "import opcache; print(opcache.__file__)").out.startswith(str(ROOT / "src"))
    assert site.call(*bare, python, "job.py", env={"OPCACHE_STORE": None}).result == 3
    site.call(python, "-m", "opcache", "disable")
    assert not written.exists()


@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.parametrize("job_is_old", [True, False])
def test_either_side_records_a_job_whose_environment_has_the_other(site, commit, job_is_old):
    site.extension()
    job = site.folder / "job.py"
    job.write_text(f"import opcache\nopcache.activate()\nprint(opcache.__file__)\n{job.read_text()}")
    old, new = str(release_folder(commit)), str(package_folder("opcache").parent)
    jobs, warms = (old, new) if job_is_old else (new, old)
    command = ("env", f"PYTHONPATH={jobs}", "python", "job.py")
    ran = site.opcache("warm", "--json", "--save-recipe", "job.toml", "--", *command, env={"PYTHONPATH": warms})
    assert (ran.statuses, f"{jobs}/opcache/__init__.py" in ran.err) == ({"ext": "built"}, True)
    assert 'name = "ext"' in (site.folder / "job.toml").read_text()
