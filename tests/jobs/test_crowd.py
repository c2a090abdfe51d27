"""64 processes on an empty store, on real NFS and on real MinIO, while builders are killed."""

import threading
from contextlib import contextmanager, nullcontext

import pytest
from harness import ROOT, module

slow = pytest.mark.slow


@contextmanager
def collecting(site):
    """`gc`, with no room for any build, on the store and on each node's folder in turn."""
    done, runs = threading.Event(), []

    def collect():
        while not done.wait(1):
            node = {"OPCACHE_NODE_DIR": str(site.folder / f"nodes/{len(runs) % 8}")}
            runs.append(site.call("opcache", "gc", "--max-size", "0", "--json", status=None, env=node))

    collector = threading.Thread(target=collect)
    collector.start()
    try:
        yield
    finally:
        done.set()
        collector.join()
    assert [ran.text for ran in runs if ran.status] == []
    assert runs


@pytest.mark.parametrize(
    ("server", "with_gc", "seed"),
    [
        pytest.param("nfs", True, 1, marks=slow),
        ("s3", False, 2),
        pytest.param("nfs", False, 3, marks=slow),
        pytest.param("s3", True, 4, marks=slow),
        *(pytest.param(server, seed % 2, seed, marks=slow) for server in ("nfs", "s3") for seed in (5, 6)),
    ],
)
def test_every_survivor_loads_the_right_module_and_the_store_verifies(site, request, server, with_gc, seed):
    stores = request.getfixturevalue("nfs") if server == "nfs" else [request.getfixturevalue("s3").url()]
    site.use_store(stores[0])
    site.write("src/ext.cpp", module("WANTED"))
    with collecting(site) if with_gc else nullcontext():
        ran = site.call("python", ROOT / "tests/data/crowd.py", seed, *stores)
    assert [(wanted, got) for wanted, got in ran.result if got not in (wanted, "killed")] == [], ran.err
    assert len(list(site.folder.glob("killed at *"))) == 3
    assert 2 <= sum(got == "killed" for _, got in ran.result) < 32
    builds = [event for event in site.events() if event["event"] == "build"]
    print(f"{sum(got == 'killed' for _, got in ran.result)} killed, {len(builds)} builds")
    for store in stores:
        verified = site.opcache("verify", "--json", "--store", store).json["builds"]
        assert with_gc or len({build["key"] for build in verified}) == 2
    assert with_gc or len(builds) <= 4, "the nodes did not wait for each other"
