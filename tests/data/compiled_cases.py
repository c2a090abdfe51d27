"""Small functions under torch.compile. Each case gives a digest of its outputs and gradients, or its miss's message.

A case is a word of `CASES` with changes after it, as in `sums+two_threads`.
"""

import contextlib
import hashlib
import json
import os
import sys
from unittest import mock

import torch
from torch._inductor import config
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

KNOBS = {"factor": 2.0, "slope": 3.0, "width": 64, "kept": 1}


@torch.library.custom_op("cases::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return (x * KNOBS["factor"]).repeat(1, KNOBS["kept"])


scaled.register_fake(lambda x: x.new_empty(x.shape[0], x.shape[1] * KNOBS["kept"]))
scaled.register_autograd(lambda _, grad: grad[:, :64] * KNOBS["slope"])


def data(rows=8, grad=False):
    return torch.randn(rows, KNOBS["width"], dtype=torch.float32, requires_grad=grad)


def sums():
    activation = torch.tanh if KNOBS.get("edited") else torch.sin

    def reduce(x):
        return (activation(x) * torch.full((1,), 0.1)).sum(1)

    return [torch.compile(reduce)(data())]


def trained(function, x):
    (y := torch.compile(function)(x)).float().sum().backward()
    return [y, x.grad]


def custom():
    return trained(lambda x: scaled(x).sum(1), data(grad=True))


def autocast():
    weight = data(KNOBS["width"])
    with torch.autocast("cpu", torch.bfloat16, enabled=not KNOBS.get("plain")):
        return trained(lambda x: (x @ weight).relu(), data(grad=True))


def attention():
    return trained(lambda x: F.scaled_dot_product_attention(*[x.view(1, 1, 8, -1)] * 3), data(grad=True))


def broken():
    def halves(x):
        x = x.cos()
        torch._dynamo.graph_break()
        return x.exp().sum(0)

    return [torch.compile(halves)(data())]


def dynamic():
    def by_size(x):
        return x.sum(0) + (x.shape[0] > 100) * 0

    compiled = torch.compile(by_size, dynamic=True)
    return [compiled(data(rows)) for rows in KNOBS.get("rows", (8, 9))]


def tuned():
    left, right = data(32).view(2, 16, -1), data(64).view(2, -1, 32)
    with torch.no_grad():
        return [torch.compile(lambda x, y: torch.bmm(x, y).relu(), mode="max-autotune")(left, right)]


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    yield
    put(before)


def knobs(**values):
    return lambda: mock.patch.dict(KNOBS, values)


CASES = {case.__name__: case for case in (sums, custom, autocast, attention, broken, dynamic, tuned)}
CHANGES = {
    "no_vectors": lambda: config.patch({"cpp.simdlen": 1}),
    "lower_isa": lambda: mock.patch.dict(os.environ, ATEN_CPU_CAPABILITY="default"),
    "avx2": lambda: mock.patch.dict(os.environ, ATEN_CPU_CAPABILITY="avx2"),
    "two_threads": lambda: setting(torch.get_num_threads, torch.set_num_threads, 2),
    "doubles": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "unsafe_math": lambda: config.patch({"cpp.enable_unsafe_math_opt_flag": True}),
    "suppressed": lambda: torch._dynamo.config.patch(suppress_errors=True),
    "math_attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "edited": knobs(edited=True),
    "wider": knobs(width=96),
    "plain": knobs(plain=True),
    "other_body": knobs(factor=5.0),
    "other_backward": knobs(slope=7.0),
    "other_output": knobs(kept=2),
    "other_rows": knobs(rows=(12, 31)),
    "many_rows": knobs(rows=(200,)),
}


def outcome(words):
    name, *changes = words.split("+")
    torch._dynamo.reset(), torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(CHANGES[change]())
        try:
            tensors = CASES[name]()
        except RuntimeError as error:
            if type(error).__name__ != "CacheMiss":
                raise
            return str(error)
    return hashlib.sha256(repr([(one.dtype, one.tolist()) for one in tensors]).encode()).hexdigest()[:16]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("RESULT", json.dumps({words: outcome(words) for words in sys.argv[1:]}))
