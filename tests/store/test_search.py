import os
import threading
import time

import pytest
from samples import add, archive, kernels, request, search

from opcache.model.errors import StoreDown
from opcache.store import bundles, open_store
from opcache.store.bundles.cache import BundleCache
from opcache.store.layout import builds_in, is_bundle
from opcache.store.tier import Outages


def path_of(store, made):
    return f"{store.location}/{made.build.path}"


@pytest.mark.parametrize("spoil", [lambda data: data + b"x", lambda data: data[:-9], lambda _: b""])
def test_a_damaged_build_is_skipped_with_a_warning_and_the_next_is_taken(store, spoil):
    best = archive(cpu="x86-64-v3")
    add(store, best._replace(data=spoil(best.data)), archive(cpu="x86-64-v2"))
    found, warnings = search(store)
    assert next(found.accepted()).verdict.build.target == "x86-64-v2"
    assert "does not match the digest" in warnings[0]


@pytest.mark.parametrize("wrong", [archive(request(torch="2.6.0")), archive(cpu="x86-64-v4")])
def test_a_build_moved_under_another_key_or_target_is_not_taken(store, wrong):
    store.create(archive().build._replace(digest=wrong.build.digest).path, wrong.data)
    found, warnings = search(store)
    assert not list(found.accepted())
    assert "renamed" in warnings[0]


def test_a_miss_is_explained_by_the_nearest_other_key_first(store):
    add(store, archive(request(torch="2.4.0", python="3.9")), archive(request(torch="2.6.0")))
    assert search(store)[0].explanation()[0].reason == "built for torch 2.6.0; this is 2.5.1"


def test_a_build_that_is_replaced_between_the_listing_and_the_read_is_found(store, monkeypatch):
    old, new, read = archive(content=b"old"), archive(content=b"new"), store.read
    add(store, old)
    monkeypatch.setattr(store, "read", lambda *what: (store.delete(old.build.path), add(store, new), read(*what))[2])
    found, warnings = search(store)
    assert ([one.archive for one in found.accepted()], warnings) == ([new], [])


def test_a_fetch_refreshes_an_old_builds_age_and_leaves_a_young_one_alone(store):
    add(store, archive())
    for age, refreshed in ((3600, False), (3 * 86_400, True)):
        os.utime(path_of(store, archive()), (then := int(time.time() - age), then))
        next(search(store)[0].accepted()).refresh_age()
        assert (next(builds_in(store)).used > then) == refreshed


@pytest.fixture
def dead(tmp_path, monkeypatch):
    """A folder that does not answer, and the times that it was asked."""
    release, asked, scandir = threading.Event(), [], os.scandir

    def hanging(path):
        if "/dead/" in str(path):
            asked.append(path)
            release.wait()
        return scandir(path)

    monkeypatch.setattr(os, "scandir", hanging)
    yield str(tmp_path / "dead"), asked, release
    release.set()


def test_a_store_that_does_not_answer_costs_one_bounded_wait_and_the_next_is_read(store, dead):
    add(store, archive())
    silent = open_store(dead[0], 0.5)
    for _ in range(2):
        found, warnings = search(silent, store)
        assert next(found.accepted()).store is store
        assert "no answer within 0.5 s" in warnings[0]
    assert len(dead[1]) == 1


def test_a_jobs_other_ranks_do_not_ask_a_store_that_is_down_and_the_next_job_does(dead, tmp_path):
    location, asked, release = dead

    def rank(job, timeout=0.5):
        return open_store(location, timeout, outages=Outages(str(tmp_path), job)).names("v1", 1)

    for _ in range(3):
        with pytest.raises(StoreDown, match="no answer"):
            rank("first")
    assert len(asked) == 1
    release.set()
    assert rank("first", timeout=30) == []  # what the job cannot do without gets the rest of its longer wait
    assert rank("second") == rank("first") == []


class TestBundles:
    @pytest.fixture
    def made(self, store):
        made = kernels(40)
        add(store, *made)
        bundles.publish(store, [one.build for one in made], 4)
        return made

    @pytest.fixture
    def bundle_cache(self, tmp_path):
        return BundleCache(str(tmp_path / "node"), 30, print)

    def fetched(self, store, bundle_cache, made, **options):
        """The store that each kernel came from."""
        sources = []
        for one in made:
            wanted = request(one.manifest.inputs.name, {}, "triton-kernel")
            found = next(search(store, wanted=wanted, bundle_cache=bundle_cache, **options)[0].accepted(), None)
            assert found is None or found.archive == one
            sources.append(found and found.store)
        return sources

    def test_the_first_kernel_brings_all_the_rest(self, store, bundle_cache, made):
        assert self.fetched(store, bundle_cache, made) == [bundle_cache.store] * 40

    def test_a_job_that_asks_in_another_order_soon_meets_a_pointer(self, store, bundle_cache, made):
        assert self.fetched(store, bundle_cache, made[::-1]).count(store) == 7

    @pytest.mark.parametrize("spoil", [os.unlink, lambda path: os.truncate(path, 99)])
    def test_a_lost_bundle_costs_only_time_and_is_made_again(self, store, bundle_cache, made, spoil):
        (bundle,) = [one for one in builds_in(store) if is_bundle(one.build)]
        spoil(path_of(store, bundle))
        assert self.fetched(store, bundle_cache, made) == [store] * 40
        bundles.publish(store, [one.build for one in made], 4)
        assert os.path.getsize(path_of(store, bundle)) == bundle.size

    def test_a_bundle_is_no_way_past_the_trusted_keys(self, store, bundle_cache, made, key):
        assert self.fetched(store, bundle_cache, made, trusted=[key[1]]) == [None] * 40

    def test_too_much_for_one_bundle_makes_several(self, store, bundle_cache, monkeypatch):
        made = kernels(40)
        monkeypatch.setattr(bundles, "_MOST_BYTES", 11 * len(made[0].data))
        add(store, *made)
        bundles.publish(store, [one.build for one in made], 4)
        assert sum(is_bundle(one.build) for one in builds_in(store)) in (4, 5)
        assert self.fetched(store, bundle_cache, made) == [bundle_cache.store] * 40

    def test_what_a_nodes_ranks_publish_between_them_is_bundled(self, store, bundle_cache, tmp_path):
        made, ranks = kernels(70), [BundleCache(str(tmp_path / "first node"), 30, print) for _ in range(8)]
        for number, one in enumerate(made):
            add(store, one)
            ranks[number % 8].published(one.build, [store])
        assert self.fetched(store, bundle_cache, made) == [bundle_cache.store] * 64 + [store] * 6
