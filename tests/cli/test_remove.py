"""`verify`, `rm` and `gc`."""

import os
import time

import pytest
from harness import eventually
from samples import add, archive, kernels, request

from opcache.cli import quantities
from opcache.store import bundles, open_store
from opcache.store.layout import builds_in

OLD, MIDDLE, NEW = (archive(request(name)) for name in ("old", "middle", "new"))


def age(path, days):
    os.utime(path, (time.time() - days * 86_400,) * 2)
    return path


def names(location):
    return {stored.build.parts[1] for stored in builds_in(open_store(str(location), 30))}


@pytest.fixture
def store(site):
    store = open_store(str(site.store), 30)
    for one, days in ((OLD, 100), (MIDDLE, 10), (NEW, 0)):
        add(store, one)
        age(site.store / one.build.path, days)
    return store


def test_verify_names_each_kind_of_damage_and_removes_only_that(site, locations):
    site.use_store(locations[0])
    store = open_store(locations[0], 30)
    flipped = MIDDLE.data[:50] + bytes([MIDDLE.data[50] ^ 4]) + MIDDLE.data[51:]
    empty = archive(request("empty"))
    add(store, NEW, OLD._replace(data=OLD.data[:-9]), MIDDLE._replace(data=flipped), empty._replace(data=b""))
    found = {build["name"]: build["status"] for build in site.opcache("verify", "--json", status=1).json["builds"]}
    assert found == {"new": "ok", "old": "damaged", "middle": "damaged", "empty": "damaged"}
    assert site.opcache("verify", "--remove").out.count("yes") == 3
    assert site.opcache("verify").out == "1 of 1 build verified\n"


def test_verify_reports_an_unsigned_build_and_keeps_it_and_fails_on_a_store_that_is_not_there(site, store):
    public = site.opcache("keygen", "key").out.strip()
    assert site.opcache("verify", "--remove", "--trusted-key", public, status=1).out.count("it is unsigned") == 3
    assert len(names(site.store)) == 3
    assert "nothing to verify" in site.opcache("verify", "--store", "typo", status=1).err


def test_rm_takes_names_and_digests_and_removes_nothing_if_one_is_unknown(site, store):
    assert "Did you mean middle" in site.opcache("rm", "old", "midle", status=2).err
    assert "Would remove 1 build" in site.opcache("rm", "old", "--dry-run").out
    assert "marked read-only" in site.opcache("rm", "old", "--store", f"ro:{site.store}", status=1).err
    assert len(names(site.store)) == 3
    site.opcache("rm", "old", NEW.build.digest[:8])
    assert [path.name for path in site.store.glob("v1/*/*")] == ["middle"]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("", "old middle new"),
        ("--older-than 8w", "middle new"),
        ("--older-than 12h", "new"),
        (f"--max-size {len(MIDDLE.data) + len(NEW.data)}B", "middle new"),
        (f"--max-size {len(NEW.data)}B --older-than 365d", "new"),
        ("--max-size 0", ""),
    ],
)
def test_gc_removes_the_least_recently_used_and_a_dry_run_tells_the_same(site, store, flags, left):
    planned = site.opcache("gc", "--json", "--dry-run", *flags.split()).json
    assert len(names(site.store)) == 3
    assert site.opcache("gc", "--json", *flags.split()).json == planned
    assert names(site.store) == set(left.split())


def test_gc_clears_what_was_abandoned_and_nothing_that_is_young_or_foreign(site, store):
    folder = f"store/{NEW.build.folder}"
    abandoned = [age(site.write(f"{folder}/{name}", ""), 1) for name in (f".{'a' * 16}.tmp", "any.3.claim")]
    abandoned += [age(site.write(f"{site.node}/scratch/opcache-1-abcdefgh/x.o", ""), 1)]
    foreign = ["store/notes.tmp", "store/v1/mine.zip", f"{folder}/.nfs0001", "store/v2/a/b/c/any-0.zip"]
    foreign += [f"{site.node}/{name}" for name in ("data", "scratch/mine/x", "logs/train.log", "builds/x/v1/a/b/c/d/e")]
    staying = [site.write(f"{folder}/.{'b' * 16}.tmp", ""), *(age(site.write(name, ""), 999) for name in foreign)]
    ran = site.opcache("gc", "--older-than", "1d")
    assert "v2: it has a newer format than v1" in ran.err
    assert [path for path in abandoned + staying if path.exists()] == staying


def test_kernels_that_jobs_fetch_in_a_bundle_count_as_used(site, store):
    many = kernels(16)
    add(store, *many)
    for one in many:
        age(site.store / one.build.path, 50)
    bundles.publish(store, [one.build for one in many], 1)
    assert [build["name"] for build in site.opcache("gc", "--json", "--older-than", "30d").json["builds"]] == ["old"]


def test_gc_spares_a_recipes_builds_and_a_running_jobs_and_rm_reaches_this_nodes_copy(site, store):
    site.extension(7)
    site.record("--save-recipe", "job.toml")
    ran = site.opcache("gc", "--max-size", "0", "--keep", "job.toml", "--gpu", "none")
    assert (names(site.store), len(list(site.node.rglob("ext.so")))) == ({"ext"}, 1)
    assert "over the limit" in ran.err

    site.write("waiting.py", "import job, sys\nopen('loaded', 'w').close()\nsys.stdin.read()")
    with site.start("opcache", "run", "--", "python", "waiting.py", stdin=-1) as job:
        eventually((site.folder / "loaded").exists)
        ran = site.opcache("gc", "--max-size", "0", "--store", "other")
        assert "is in use by a running job" in ran.out
        assert job.communicate()[0] == "RESULT 7\n"
    site.call("cp", "-r", site.node, "twin")
    site.opcache("gc", "--max-size", "0", "--store", "other", env={"OPCACHE_NODE_DIR": "twin"})
    site.opcache("rm", "ext")
    assert list(site.folder.rglob("ext.so")) == []


@pytest.mark.parametrize(("text", "size"), [("0", 0), ("1.5 GB", 15 * 10**8), ("2GiB", 2**31), ("500m", 5 * 10**8)])
def test_sizes_are_read_as_people_write_them(text, size):
    assert quantities.size(text, "--max-size") == size


def test_a_proxys_page_in_place_of_a_build_is_not_taken_for_damage(site, s3):
    site.use_store(s3.url())
    add(open_store(s3.url(), 30), NEW)
    s3.fault = lambda method, path: (200, "blocked") if path.endswith(".zip") else None
    assert "unreadable" in site.opcache("verify", "--remove", status=1).out
    assert len(s3.paths()) == 1


def test_gc_leaves_alone_a_store_marked_read_only_even_in_a_dry_run_and_all_with_node_only(site, store):
    assert site.opcache("gc", "--json", "--dry-run", "--max-size", "0", "--store", "ro:store").json["builds"] == []
    site.opcache("gc", "--node-only", "--max-size", "0")
    assert len(names(site.store)) == 3


def test_gc_clears_a_node_folder_that_has_no_room_left(site):
    kernel = f"{site.node}/upstream/{'0' * 16}/triton/one"
    mounts = [f"mount -t tmpfs -o nr_inodes=20,mode=700 tmpfs {site.node}", f"mkdir -p {kernel}"]
    mounts += [f"for n in $(seq 20); do echo x 2>&- >{kernel}/$n || break; done"]
    assert site.call(*site.mounting(*mounts), "opcache", "gc", "--max-size", "0", "--json").json["node"]["entries"] == 1


def test_builds_behind_a_link_are_said_to_be_passed_over(site, store):
    (site.store / "v1/deepspeed-op/old").rename(site.folder / "elsewhere")
    (site.store / "v1/deepspeed-op/old").symlink_to(site.folder / "elsewhere")
    assert "old is a link, so the builds behind it are passed over" in site.opcache("verify").err
