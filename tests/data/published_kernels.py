"""Run kernels that nobody here wrote, and print a digest of each output. The argument is the number of rows."""

import hashlib
import json
import os
import sys

if "STAND_IN_GPUS" in os.environ:
    import stand_in_device  # noqa: F401
import torch
from awq_gemm import awq_gemm_triton
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

device, rows, found = "cpu" if "STAND_IN_GPUS" in os.environ else "cuda", int(sys.argv[1]), {}
torch.manual_seed(0)
if device == "cpu":  # the stand-in writes no output, and this makes `torch.empty` the same in each run
    torch.use_deterministic_algorithms(True)


def normal(*shape):
    return torch.randn(*shape).to(device, torch.bfloat16).requires_grad_()


def whole(most, *shape):
    return torch.randint(0, most, shape).to(device)


def note(name, *tensors):
    found[name] = [hashlib.sha256(t.detach().float().cpu().numpy().tobytes()).hexdigest()[:12] for t in tensors]


def both_ways(name, output, *inputs):
    note(name, output.clone(), *torch.autograd.grad(output, inputs, torch.ones_like(output)))


x, weight = normal(rows, 256), normal(256)
both_ways("rms_norm", LigerRMSNormFunction.apply(x, weight, 1e-6), x, weight)
a, b = normal(rows, 256), normal(rows, 256)
both_ways("swiglu", LigerSiLUMulFunction.apply(a, b), a, b)
logits = normal(rows, 512)
both_ways("cross_entropy", 2 * LigerCrossEntropyFunction.apply(logits, whole(512, rows), None)[0], logits)
packed, zeros = whole(2**31, 128, 8).int(), whole(2**31, 1, 8).int()
note("awq", awq_gemm_triton(normal(rows, 128).half(), packed, normal(1, 64).half(), zeros, 1))
print("RESULT", json.dumps(found))
