"""One real build, loaded under each of the conditions in which a shared TORCH_EXTENSIONS_DIR fails."""

import os
import shutil

import pytest
from harness import eventually


@pytest.fixture(scope="module")
def warmed(new_site):
    site = new_site()
    site.write("src/inc/value.h", "#define ANSWER 42")
    site.extension("ANSWER", "#include <value.h>", extra_include_paths=["src/inc"])
    site.record()
    return site


@pytest.fixture
def site(new_site, warmed):
    """A new node, on which the store and the sources are at other paths than when they were built."""
    site = new_site()
    shutil.copytree(warmed.store, site.store)
    shutil.copytree(warmed.folder / "src", site.folder / "src")
    shutil.copy(warmed.folder / "job.py", site.folder)
    return site


def test_moved_sources_hit_on_a_bare_node_from_a_read_only_store(site, bare):
    ran = site.run(under=[*site.read_only(site.store), *bare])
    assert ran.result == 42
    assert ran.err.endswith(": 1 loaded from the cache (ext), 0 compiled, 0 missed\n")
    assert [(event["event"], event["kind"], event["name"]) for event in site.events()] == [
        ("hit", "torch-extension", "ext")
    ]


def test_a_store_copied_without_its_mtimes_to_a_path_with_a_space_hits(site):
    shutil.copytree(site.store, site.folder / "a, copy", copy_function=shutil.copyfile)
    assert site.opcache("run", "--store", "/nowhere", "--store", "a, copy", "--", "python", "job.py").result == 42


def test_a_node_that_has_seen_a_build_needs_no_store_and_mends_its_own_copy(site):
    site.run()
    copy = next(site.node.rglob("ext.so"))
    whole = copy.read_bytes()
    away = site.store.rename(site.folder / "away")
    assert site.run().result == 42
    away.rename(site.store)
    copy.chmod(0o700)
    copy.write_bytes(whole[:-100] + bytes(100))
    assert site.run().result == 42
    assert copy.read_bytes() == whole


def test_with_nowhere_to_write_a_build_loads_from_memory(site):
    site.script("""
        from torch.utils.cpp_extension import load
        module = load("ext", ["src/ext.cpp"], extra_include_paths=["src/inc"])
        result([module.value(), os.readlink(module.__file__)])
    """)
    everything = 'for m in $(findmnt -rno TARGET); do mount -o remount,bind,ro "$m" 2>/dev/null || true; done'
    ran = site.run(under=site.mounting(everything, "cd $PWD"), env={"OPCACHE_LOG": None, "OPCACHE_NODE_DIR": None})
    assert ran.result == [42, "/memfd:ext.so (deleted)"]


def test_a_noexec_node_folder_is_passed_over(site):
    (site.folder / "tmp").mkdir()
    under = site.mounting(f"mount -t tmpfs -o noexec,mode=700 none {site.node}")
    ran = site.run(under=under, env={"TMPDIR": str(site.folder / "tmp")})
    assert ran.result == 42
    assert "mounted noexec" in ran.err
    assert list((site.folder / "tmp").rglob("ext.so"))


def test_a_full_node_folder_does_not_stop_a_hit(site):
    fill = f"mount -t tmpfs -o size=4k,mode=700 none {site.node}; head -c 4096 /dev/zero > {site.node}/full"
    assert site.run(under=site.mounting(fill)).result == 42


def test_a_damaged_archive_is_a_miss_and_the_next_warm_heals_the_store(site):
    (archive,) = site.archives()
    data = archive.read_bytes()
    archive.chmod(0o644)
    archive.write_bytes(data[:-300] + bytes([data[-300] ^ 1]) + data[-299:])
    miss = site.miss()
    assert "does not match the digest in its name" in miss.err
    site.fill(miss)
    assert site.run().result == 42


def test_the_users_own_cache_folders_are_redirected_and_left_untouched(site):
    leftovers = [site.write(name, "stale") for name in ("old/ext/ext.so", "old/ext/lock", "old-triton/cuda_utils.so")]
    with (site.folder / "job.py").open("a") as job:
        job.write("\nresult([os.environ['TORCH_EXTENSIONS_DIR'], os.environ['TRITON_CACHE_DIR']])")
    ran = site.run(env={"TORCH_EXTENSIONS_DIR": f"{site.folder}/old", "TRITON_CACHE_DIR": f"{site.folder}/old-triton"})
    assert all(folder.startswith(f"{site.node}/") and os.path.isdir(folder) for folder in ran.result)
    assert {path: path.read_text() for path in site.folder.glob("old*/**/*") if path.is_file()} == dict.fromkeys(
        leftovers, "stale"
    )


def test_activate_serves_this_process_and_those_that_it_starts(site):
    site.script(
        """
        import subprocess
        from torch.utils.cpp_extension import load  # bound before the loader is on
        import opcache
        opcache.activate(sys.argv[1], compile="never")
        child = subprocess.check_output([sys.executable, "job.py"], text=True).split()[-1]
        try:
            load("ext", ["src/ext.cpp"], ["-DOTHER"], extra_include_paths=["src/inc"])
        except opcache.CacheMiss as miss:
            value = load("ext", ["src/ext.cpp"], extra_include_paths=["src/inc"]).value()
            result([child, value, isinstance(miss, OSError)])
    """,
        name="main.py",
    )
    ran = site.call("python", "main.py", site.store, env={"OPCACHE_STORE": None})
    assert ran.result == ["42", 42, False]
    assert "Fill it on any machine" in ran.err  # though the job caught the miss


def test_enable_reaches_a_plain_python_until_disable(site, bare):
    python = site.clone_environment("other")
    site.call(python, "-m", "opcache", "enable", "--store", "store")
    del site.env["OPCACHE_STORE"]
    assert site.call(*bare, python, "job.py").result == 42
    assert "ext" in site.call(python, "-m", "opcache", "ls").out
    site.script("result('opcache.loader' in sys.modules and any('opcache' in repr(f) for f in sys.meta_path))", "on.py")
    assert site.call(python, "on.py").result
    assert not site.call(python, "on.py", env={"OPCACHE_DISABLE": "1"}).result
    site.call(python, "-m", "opcache", "disable")
    assert not site.call(python, "on.py").result


def test_a_dead_process_never_holds_up_a_hit(site):
    key = site.archives()[0].parent.name
    site.script(
        f"""
        import time
        from opcache.host.node_lock import node_lock
        with node_lock("{site.node}/locks/{key}", 1, print):
            open("held", "w").close()
            time.sleep(600)
    """,
        "holder.py",
    )
    with site.start("python", "holder.py") as holder:
        eventually((site.folder / "held").exists)
        with site.start("opcache", "run", "--", "python", "job.py") as job:
            waiting = next(line for line in job.stderr if "waiting" in line)
            holder.kill()
            assert job.stdout.read() == "RESULT 42\n"
    assert f"waiting up to 240 s for process {holder.pid}" in waiting
