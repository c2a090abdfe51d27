"""`--compile missing`, and `warm -- COMMAND`."""

import shutil

import pytest

RANKS = ("torchrun", "--standalone", "--nproc_per_node", "3", "job.py")


def test_one_rank_builds_and_publishes_and_the_node_prints_one_summary(site):
    site.extension(3)
    with (site.folder / "job.py").open("a") as job:
        job.write(
            "\nimport torch.distributed as d; d.init_process_group('gloo'); d.barrier(); d.destroy_process_group()"
        )
    ran = site.opcache("run", "--compile", "missing", "--", *RANKS)
    assert sorted(event["event"] for event in site.events()) == ["build", "hit", "hit"]
    assert len(site.archives()) == 1
    assert ran.err.count("loaded from the cache") == 1
    assert "0 loaded from the cache, 1 compiled (ext), 0 missed" in ran.err


@pytest.mark.slow
def test_every_waiting_rank_gets_the_compilers_own_error(site):
    site.extension("undeclared_name")
    site.script("""
        import torch.distributed as d
        from torch.utils.cpp_extension import load
        d.init_process_group("gloo")
        d.barrier()
        try:
            load("ext", ["src/ext.cpp"])
        except RuntimeError as error:
            open("error" + os.environ["RANK"], "w").write(str(error))
        d.barrier()
        d.destroy_process_group()
    """)
    site.opcache("run", "--compile", "missing", "--", *RANKS)
    errors = [path.read_text() for path in site.folder.glob("error?")]
    assert len(errors) == 3
    assert all("error: 'undeclared_name' was not declared" in error for error in errors)
    assert len(list(site.node.glob("logs/*"))) == 1


def test_with_no_writable_store_the_build_is_kept_on_the_node(site):
    site.extension(4)
    site.store.mkdir()
    ran = site.run("missing", under=site.read_only(site.store))
    assert (ran.result, site.archives()) == (4, [])
    assert "kept for this node alone" in ran.err
    assert site.run().result == 4


def test_a_recording_fills_the_store_even_if_the_node_has_the_build_and_the_job_then_fails(site):
    site.extension()
    assert site.record().statuses == {"ext": "built"}
    assert site.record().statuses == {"ext": "cached"}
    shutil.rmtree(site.store)
    with (site.folder / "job.py").open("a") as job:
        job.write("\nsys.exit(9)")
    ran = site.record(status=1)
    assert (ran.statuses, ran.json["exit_status"], len(site.archives())) == ({"ext": "built"}, 9, 1)
    assert not list(site.node.glob("scratch/*"))


def test_a_recording_for_a_target_that_this_node_cannot_run_also_builds_for_the_node(site):
    site.extension(5, extra_cflags=["-march=native"])
    site.call(*site.with_cpu("x86-64-v2"), "opcache", "warm", "--cpu", "x86-64-v3", "--", "python", "job.py")
    assert sorted(archive.name[:9] for archive in site.archives()) == ["x86-64-v2", "x86-64-v3"]


def test_a_store_that_fails_does_not_end_the_job(site):
    site.extension(4)
    site.write("bad/v1", "not a folder")
    ran = site.run("missing", env={"OPCACHE_STORE": f"{site.store},{site.folder}/bad"})
    assert (ran.result, len(site.archives())) == (4, 1)
    assert "warning: cannot write to the store" in ran.err


def test_a_build_that_does_not_load_is_not_published(site):
    site.extension("never_defined", "extern int never_defined;")
    assert "undefined symbol: never_defined" in site.run("missing", status=1).err
    assert site.archives() == []


def test_what_the_audit_refuses_is_built_by_torch_in_a_job_and_fails_a_recording(site):
    site.write("one.c", "int one(void) { return 8; }")
    site.call("sh", "-c", "gcc -fPIC -c one.c && mkdir lib && ar rcT lib/libthin.a one.o")
    site.extension("one()", 'extern "C" int one();', extra_ldflags=[f"-L{site.folder}/lib", "-lthin"])
    site.script(
        f"""
        import torch.distributed as d
        from torch.utils.cpp_extension import load
        d.init_process_group("gloo")
        d.barrier()
        result(load("ext", ["src/ext.cpp"], extra_ldflags=["-L{site.folder}/lib", "-lthin"]).value())
        d.barrier()
        d.destroy_process_group()
    """,
        "ranks.py",
    )
    ran = site.opcache("run", "--compile", "missing", "--", *RANKS[:-1], "ranks.py")
    assert (ran.out.count("RESULT 8"), site.archives()) == (3, [])
    assert len(list(site.node.glob("logs/*"))) == 1
    assert "one.o, which opcache's scan did not find" in ran.err
    assert site.record(status=1).statuses == {"ext": "failed"}


def test_a_response_file_is_read_for_its_objects_and_for_native(site):
    site.write("flags.rsp", "-march=native")
    site.write("objects.rsp", f"{site.folder}/one.o")
    flags = {"extra_cflags": [f"@{site.folder}/flags.rsp"], "extra_ldflags": [f"@{site.folder}/objects.rsp"]}
    site.extension("one()", 'extern "C" int one();', **flags)
    for value in (1, 2):
        site.write("one.c", f"int one(void) {{ return {value}; }}")
        site.call("gcc", "-fPIC", "-c", "one.c")
        assert site.run("missing").result == value
    assert all(archive.name.startswith("x86-64") for archive in site.archives())


def test_a_job_that_names_another_store_does_not_get_what_the_node_holds(site):
    site.extension()
    site.record()
    site.miss(env={"OPCACHE_STORE": str(site.folder / "fresh")})


def test_a_command_that_drops_the_loader_is_warned_of(site):
    ran = site.opcache("warm", "--", "sh", "-c", "PYTHONPATH=. python -c pass")
    assert "it must keep the old value" in ran.err


def test_the_fill_command_has_the_variables_that_shaped_the_key(site):
    site.write("headers/value.h", "#define FROM_HEADER 5")
    site.extension("FROM_HEADER", "#include <value.h>")
    env = {"CPATH": str(site.folder / "headers")}
    site.fill(site.miss(env=env))
    assert site.run(env=env).result == 5


def test_a_store_that_does_not_answer_is_announced_and_waited_for_once(site):
    site.extension()
    site.script(f"""
        import threading, opcache
        from torch.utils.cpp_extension import load
        scandir, waits = os.scandir, []
        def hanging(path):
            if str(path).startswith({str(site.store)!r}):
                waits.append(path)
                threading.Event().wait()
            return scandir(path)
        os.scandir = hanging
        for name in ("one", "two"):
            try:
                load(name, ["src/ext.cpp"])
            except opcache.CacheMiss:
                pass
        result(len(waits))
    """)
    ran = site.run(env={"OPCACHE_STORE_TIMEOUT": "3"})
    assert ran.result == 1
    assert f"waiting up to 3 s for the store {site.store}" in ran.err
