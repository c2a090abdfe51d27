"""Small values of the model, for tests that need no compiler."""

from opcache.model.build import Manifest, Needs
from opcache.model.request import Inputs, Request, digest_of
from opcache.model.target import Target
from opcache.store.archive import pack
from opcache.store.search import Search


def request(name="op", sources=None, kind="deepspeed-op", **fields):
    sources = {"a.cpp": "1" * 64} if sources is None else sources
    inputs = Inputs(kind, name, {"torch": "2.5.1", **fields}, sources)
    return Request(inputs, inputs.key(), {"variables": {}}, {label: f"/here/{label}" for label in sources}, True)


def archive(of=None, cpu=None, gpu=None, exact=False, libraries=None, content=b"binary", sign_key=None):
    of = of or request()
    needs = Needs(Target(cpu, gpu), exact, libraries or {}, ())
    return pack(
        Manifest(of.inputs, of.key, needs, {"op.so": digest_of(content)}, "op.so", {}), {"op.so": content}, sign_key
    )


def kernels(count, **options):
    return [archive(request(f"kernel{n}", {}, "triton-kernel"), content=b"%d" % n, **options) for n in range(count)]


def add(store, *made):
    for one in made:
        store.create(one.build.path, one.data)


def search(*stores, wanted=None, trusted=None, bundle_cache=None):
    warnings = []
    return Search(wanted or request(), Node(), stores, trusted, warnings.append, bundle_cache), warnings


class Node:
    def __init__(self, gpus=(), levels=("x86-64", "x86-64-v2", "x86-64-v3"), libraries=None):
        self._gpus, self._levels, self._libraries = gpus, levels, libraries or {}

    def cpu_levels(self):
        return self._levels

    def gpus(self):
        if isinstance(self._gpus, Exception):
            raise self._gpus
        return self._gpus

    def missing_versions(self, library, versions, runpath):
        return [v for v in versions if v not in self._libraries[library]] if library in self._libraries else None
