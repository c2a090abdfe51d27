import random
import zipfile
from contextlib import closing

import pytest
from samples import add, archive, kernels, request

from opcache.builder.needed import needed
from opcache.model.errors import StoreError
from opcache.model.goal import BuildGoal
from opcache.model.target import Target
from opcache.store import bundles, open_store
from opcache.store.protocol import files_in
from opcache.store.single_file import NewSingleFile

ONE, TWO = archive(request("one")), archive(request("two"), content=b"other")


def contents(location):
    store = open_store(str(location), 30)
    return {file.path: store.read(file.path, 2**20) for file in files_in(store, "v1")}


@pytest.fixture
def store(site):
    store = open_store(str(site.store), 30)
    add(store, ONE, TWO)
    return store


def test_every_byte_goes_through_a_bucket_a_single_file_and_nfs(site, store, s3, nfs):
    many = kernels(20)
    add(store, *many)
    bundles.publish(store, [one.build for one in many], 1)
    site.use_store(site.store)
    route = [site.store, s3.url(), "carry.zip", nfs[0]]
    for source, destination in zip(route, route[1:]):
        assert site.opcache("copy", source, destination).out.startswith("Copied 23 builds")
    assert contents(nfs[1]) == contents(site.store)
    assert "; 23 already there" in site.opcache("copy", "carry.zip", s3.url()).out


def test_a_single_file_keeps_what_it_held_is_a_store_and_unzips_to_one(site, store):
    add(open_store(str(site.folder / "other"), 30), third := archive(request("three")))
    site.opcache("copy", "other", "carry.zip")
    site.opcache("copy", "store", "carry.zip")
    assert site.opcache("verify", "--store", "carry.zip").out == "3 of 3 builds verified\n"
    with zipfile.ZipFile(site.folder / "carry.zip") as carried:
        carried.extractall(site.folder / "unzipped")
    assert contents(site.folder / "unzipped") == {one.build.path: one.data for one in (ONE, TWO, third)}
    (site.folder / "carry.zip").rename(site.folder / "attachment")
    assert site.opcache("copy", "attachment", "arrived").out.startswith("Copied 3 builds")


def test_a_file_that_is_no_store_or_is_cut_short_is_neither_replaced_nor_copied(site, store):
    with zipfile.ZipFile(site.folder / "thesis.zip", "w") as thesis:
        thesis.writestr("chapter.tex", "years of work")
    site.opcache("copy", "store", "cut.zip")
    (site.folder / "cut.zip").write_bytes((site.folder / "cut.zip").read_bytes()[:-30])
    before = {path: path.read_bytes() for path in site.folder.glob("*.zip")}
    assert "holds files that are not a store's" in site.opcache("copy", "store", "thesis.zip", status=2).err
    assert "not a whole zip file" in site.opcache("copy", "store", "cut.zip", status=1).err
    assert "not a whole zip file" in site.opcache("copy", "cut.zip", "arrived", status=1).err
    assert "may not be a store" in site.opcache("copy", "thesis.zip", "arrived").err
    assert {path: path.read_bytes() for path in site.folder.glob("*.zip")} == before
    assert not list(site.folder.glob(".*.tmp"))


def test_damage_is_not_passed_on_and_is_mended_in_the_destination(site, store):
    site.write(f"other/{TWO.build.path}", "damaged")
    (site.store / ONE.build.path).write_bytes(b"")
    ran = site.opcache("copy", "store", "other", "--json", status=1)
    assert {build["name"]: build["status"] for build in ran.json["builds"]} == {"one": "failed", "two": "copied"}
    assert contents(site.folder / "other") == {TWO.build.path: TWO.data}


@pytest.mark.parametrize("destination", ["other", "other.zip"])
def test_a_dry_run_writes_nothing(site, store, destination):
    assert site.opcache("copy", "store", destination, "--dry-run").out.startswith("Would copy 2 builds")
    assert not (site.folder / destination).exists()


def test_a_full_disk_is_named_and_leaves_no_part_of_a_file(site, store):
    add(store, archive(request("large"), content=random.Random(1).randbytes(200_000)))
    (site.folder / "small").mkdir()
    for destination in ("small/store", "small/all.zip"):
        command = f"opcache copy store {destination}; echo $?; find small -type f -size +2k"
        ran = site.call(*site.mounting("mount -t tmpfs -o size=64k tmpfs small"), "sh", "-c", command)
        assert (ran.out, ran.err.count("\n")) == ("1\n", 1)
        assert "no space left on device" in ran.err


def test_a_recipe_selects_what_a_job_needs_and_what_is_lacking_is_named(site, store):
    site.extension(7)
    site.record("--save-recipe", "job.toml")
    ran = site.opcache("copy", "store", "carry.zip", "--recipe", "job.toml", "--gpu", "none", "--json")
    assert [build["name"] for build in ran.json["builds"]] == ["ext"]
    site.new_node()
    assert site.run(env={"OPCACHE_STORE": "carry.zip"}).result == 7
    assert "has no build of cpu_adam" in site.opcache("copy", "store", "carry.zip", "cpu_adam", status=1).err


def test_a_damaged_single_file_is_mended(site, store):
    site.opcache("copy", "store", "carry.zip")
    carry = site.folder / "carry.zip"
    carry.write_bytes(carry.read_bytes().replace(ONE.data, ONE.data[::-1]).replace(TWO.data, TWO.data[::-1]))
    assert site.opcache("verify", "--store", carry, status=1).out.count("it was damaged") == 2
    store.delete(TWO.build.path)
    assert "is no longer in it" in site.opcache("copy", "store", carry).err
    assert site.opcache("verify", "--store", carry).out == "1 of 1 build verified\n"


def test_of_two_copies_into_one_file_the_later_does_not_lose_the_others_builds(site, store):
    with closing(NewSingleFile(str(site.folder / "carry.zip"))) as slower:
        site.opcache("copy", "store", "carry.zip")
        with pytest.raises(StoreError, match="run this one again"):
            slower.finish()
    assert site.opcache("verify", "--store", "carry.zip").out == "2 of 2 builds verified\n"


def test_a_source_that_fails_midway_leaves_no_part_of_a_single_file(site, s3):
    site.use_store(s3.url())
    add(open_store(s3.url(), 30), *kernels(40))
    s3.fault = lambda _, path: (503, "SlowDown") if "kernel20" in path else None
    assert "503" in site.opcache("copy", s3.url(), "carry.zip", status=1, env={"AWS_MAX_ATTEMPTS": "1"}).err
    assert [*site.folder.glob("*.zip"), *site.folder.glob(".*.tmp")] == []


@pytest.mark.parametrize(("exact", "lacking"), [(False, []), (True, ["op for sm_86"])])
def test_a_build_for_an_earlier_gpu_serves_a_selector_only_if_it_would_serve_the_job(store, exact, lacking):
    add(store, made := archive(gpu="8.0", exact=exact))
    assert needed([BuildGoal(request(), [Target(gpu="8.6")], "")], store, None, False).lacking({made.build}) == lacking
