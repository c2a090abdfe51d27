"""library_jobs.py NAME: have a published library compile and load its native code, and print what shows that it did.

With REAL_GPU set, FlashInfer and TileLang run their kernels too. Otherwise no device code runs.
"""

import json
import os
import shutil
import sys
import types
from importlib.machinery import PathFinder
from importlib.util import find_spec

import torch

if not (ON_GPU := "REAL_GPU" in os.environ) and "STAND_IN_GPUS" in os.environ:
    import show_gpu  # noqa: F401


def without_running(*packages):
    """Make packages importable without their `__init__.py`, which would import much that has no part in the build."""
    for name in packages:
        parent = name.rpartition(".")[0]
        module = sys.modules[name] = types.ModuleType(name)
        spec = PathFinder.find_spec(name, sys.modules[parent].__path__ if parent else None)
        module.__path__, module.__file__ = list(spec.submodule_search_locations), spec.origin


def refusal(call):
    """Return the last line of what a kernel says about tensors that are on no GPU."""
    try:
        call()
    except Exception as error:
        return str(error).strip().splitlines()[-1]
    return None


def flashinfer_page():
    from flashinfer.jit.page import gen_page_module

    module, x = gen_page_module().build_and_load(), torch.zeros(1, dtype=torch.int32)
    return "CUDA tensor" in refusal(lambda: module.append_paged_kv_cache(*[x] * 9, 0))


def flashinfer_silu():
    from flashinfer.jit.activation import gen_act_and_mul_module

    module = gen_act_and_mul_module("silu").build_and_load()
    if not ON_GPU:
        return callable(module.silu_and_mul)
    x = torch.randn(8, 256, dtype=torch.half, device="cuda")
    out = torch.empty_like(x[:, :128])
    module.silu_and_mul(out, x, False)
    return torch.allclose(out, torch.nn.functional.silu(x[:, :128]) * x[:, 128:], atol=0.02)


def flashinfer():
    return [flashinfer_page(), flashinfer_silu()]


ADD_ONE = """
void add_one(tvm::ffi::TensorView x) {
    for (int i = 0; i < x.size(0); ++i) static_cast<float*>(x.data_ptr())[i] += 1;
}
"""


def tvm_ffi():
    from tvm_ffi.cpp import load_inline

    x = torch.arange(3.0)
    load_inline("adding", cpp_sources=ADD_ONE, functions="add_one").add_one(x)
    if torch.version.cuda:
        kernel = "__global__ void fill(float* x) { *x = 1; }\nvoid* volatile kept = (void*)fill;\n"
        load_inline("on_device", cuda_sources=kernel + ADD_ONE, functions="add_one").add_one(x)
    return x.tolist()


def sglang():
    without_running("sglang", "sglang.kernels", "sglang.srt", "sglang.srt.utils")
    from sglang.kernels.jit.utils.compile.loader import load_jit

    with open("adding.h", "w") as file:
        file.write(f"#include <tvm/ffi/container/tensor.h>\n{ADD_ONE}")
    x = torch.arange(3.0)
    load_jit("adding", cpp_files=[os.path.abspath("adding.h")], cpp_wrappers=[("add_one", "add_one")]).add_one(x)
    return x.tolist()


def tilelang():
    import tilelang
    import tilelang.language as T

    @T.prim_func
    def double(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                y[i] = 2 * x[i]

    kernel = tilelang.compile(double, out_idx=[1], target={"kind": "cuda", "arch": os.environ.get("ARCH", "sm_90")})
    if not ON_GPU:
        return "double_kernel" in kernel.get_kernel_source()
    x = torch.randn(128, device="cuda")
    return torch.equal(kernel(x), 2 * x)


def gsplat():
    from gsplat.cuda._backend import _C

    return hasattr(_C, "spherical_harmonics_fwd")


def nerfacc():
    from nerfacc.cuda._backend import _C

    return hasattr(_C, "traverse_grids")


def xlstm():
    without_running("xlstm")
    from xlstm.blocks.slstm.cell import sLSTMCellConfig, sLSTMCellCUDA

    return hasattr(sLSTMCellCUDA.instance(sLSTMCellConfig(hidden_size=64, num_heads=2)), "sLSTMFunc")


def colossalai():
    without_running("colossalai", "colossalai.kernel")
    from colossalai.kernel.extensions.pybind.cpu_adam.cpu_adam_x86 import CpuAdamX86Extension

    extension = CpuAdamX86Extension()
    extension.assert_compatible()
    weight, others = torch.ones(64), [torch.ones(64), torch.zeros(64), torch.zeros(64)]
    optimizer = extension.load().CPUAdamOptimizer(0.1, 0.9, 0.999, 1e-8, 0, True)
    optimizer.step(1, 0.1, 0.9, 0.999, 1e-8, 0, True, weight, *others, -1)
    return round(weight.mean().item(), 4)


def rwkv():
    from transformers.models.rwkv import RwkvConfig, modeling_rwkv

    modeling_rwkv.RwkvSelfAttention(RwkvConfig(hidden_size=8, context_length=16))
    return hasattr(modeling_rwkv.rwkv_cuda_kernel, "forward")


# Megatron's wheel has the helper's source and the call to make, but not the Makefile of its repository.
MAKEFILE = """
helpers_cpp$(shell python3 -c "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))"): helpers.cpp
\t$(CXX) -O3 -Wall -shared -std=c++17 -fPIC -fdiagnostics-color $(shell python3 -m pybind11 --includes) $< -o $@
"""


def megatron():
    import numpy

    datasets = f"{find_spec('megatron').submodule_search_locations[0]}/core"
    shutil.rmtree("checkout", ignore_errors=True)
    shutil.copytree(datasets, "checkout/megatron/core", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    with open("checkout/megatron/core/datasets/Makefile", "w") as file:
        file.write(MAKEFILE)
    sys.path.insert(0, os.path.abspath("checkout"))
    from megatron.core.datasets.utils import compile_helpers

    compile_helpers()
    from megatron.core.datasets import helpers_cpp

    chosen, places = numpy.zeros(4, numpy.int16), numpy.zeros(4, numpy.int64)
    helpers_cpp.build_blending_indices(chosen, places, numpy.array([0.75, 0.25]), 2, 4, False)
    return sorted(chosen.tolist())


print("RESULT", json.dumps(globals()[sys.argv[1]]()))
