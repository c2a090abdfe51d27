"""tests/data/store-v1 is what users have stored. It is never made again: every later release must read it as it is."""

import shutil
import sys

import pytest
from harness import ROOT
from samples import Node, request, search

from opcache.environment.torch import torch_if_any
from opcache.store import open_store
from opcache.store.bundles.cache import BundleCache
from opcache.store.search import Search

FIXTURE = ROOT / "tests/data/store-v1"
KEY = (FIXTURE / "key.pub").read_text().strip()


@pytest.fixture
def site(site):
    shutil.copytree(FIXTURE, site.folder, dirs_exist_ok=True)
    return site


def test_all_of_it_is_listed_verified_and_copied(site):
    found = site.opcache("verify", "--json", "--trusted-key", "key.pub", status=1).json["builds"]
    assert {build["name"]: build["status"] for build in found} == {
        **dict.fromkeys(["ext", "kernel0", "kernel1", "triton"], "ok"),
        "unsigned op": "untrusted",
    }
    assert [build["error"] for build in site.opcache("ls", "--json").json["builds"]] == [None] * 5
    site.opcache("copy", "store", "copied")
    site.call("diff", "-r", "store", "copied")


def test_its_targets_and_libraries_are_matched(site):
    def causes(node):
        found = Search(request("unsigned op"), node, [open_store(str(site.store), 30)], None, print)
        return [one.archive.files for one in found.accepted()], [verdict.cause for verdict in found.rejected]

    libraries = {"libc.so.6": ["GLIBC_2.17"]}
    assert causes(Node(["8.6", "9.0"], libraries=libraries)) == ([{"op.so": b"binary"}], [])
    assert causes(Node(["7.5"], libraries=libraries)) == ([], ["gpu"])
    assert causes(Node(["8.0", "9.0"])) == ([], ["library"])


def test_its_pointer_leads_to_its_bundle(site):
    store, bundle_cache = open_store(str(site.store), 30), BundleCache(str(site.node), 30, print)
    for number, stores in enumerate([[store], []]):
        found, _ = search(
            *stores, wanted=request(f"kernel{number}", {}, "triton-kernel"), trusted=[KEY], bundle_cache=bundle_cache
        )
        assert next(found.accepted()).archive.files == {"op.so": b"%d" % number}


def test_its_extension_keeps_its_key_and_loads(site):
    if sys.version_info[:2] != (3, 11) or torch_if_any(None).version != "2.13.0+cpu":
        pytest.skip("it was built for Python 3.11 and torch 2.13.0+cpu")
    site.loader_script()
    assert site.run(env={"OPCACHE_TRUSTED_KEYS": "key.pub"}).result == 1
