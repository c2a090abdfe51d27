"""Tell the user's folders, whose files belong in a key, from the toolchain's, which a node may lack."""

from __future__ import annotations

import os
import re

_SYSTEM = re.compile(r"/usr/(include|lib|lib64)(/|$)|/lib(64)?(/|$)")
_PYTHON_PACKAGE = re.compile(r"/(site|dist)-packages/")
_TORCH = re.compile(r".*/(site|dist)-packages/torch/")
# NVIDIA's other wheels, such as mathdx, cudnn and nvshmem, have versions of their own, and so count as the user's.
_TOOLKIT = re.compile(
    r"(/usr/local/cuda|/opt/cuda|/opt/rocm)(-[\d.]+)?(/(include|lib|lib64|targets)(/.*)?)?$"
    r"|.*/(site|dist)-packages/nvidia/"
    r"(cu\d+|cuda_\w+|cublas|cufft|cufile|curand|cusolver|cusparse|npp|nvfatbin|nvjitlink|nvjpeg|nvml_dev|nvtx)(/|$)"
    r"|.*/toolchains/[0-9a-f]{16}/(include|lib|lib64)(/|$)"  # a home that opcache has composed
)
_PYTHON_MARKS = ("Python.h", "patchlevel.h")
# A folder that has all of one group holds a GPU toolkit. A conda prefix holds other libraries beside it.
_TOOLKIT_MARKS = (
    ("cuda_runtime.h", "cuda_runtime_api.h", "driver_types.h"),
    ("hip/hip_runtime.h", "hip/hip_version.h"),
    ("libcudadevrt.a", "libcudart_static.a"),
)
_TOOLKIT_ALONE = r"/targets/\w+-linux/(include|lib)/?$"
# Libraries that get installed into a toolkit's own folders, but are released apart from it.
_ADDED_TO_A_TOOLKIT = (
    r"(lib)?(\w+dx\b|cudnn_frontend|cudss|cusparseLt|cutensor|cutlass|cute$|cuquantum|custatevec|nvcomp|nvshmem"
    r"|NvInfer|(cudnn|nccl)\w*\.h$)"
)
# A toolkit's own headers and libraries. A name that is missing here only causes a miss on a node without the toolkit.
_TOOLKIT_NAMES = (
    r"(cccl|cooperative_groups|crt|cub|cuda|nv|nvfunctional|nvtx3|thrust|Openacc|Openmp)"
    r"|(cooperative_groups|mma|cuComplex|cudalibxt|cudart_platform|fatbinary_section|nv_decode|nvblas|nvFatbin|nvJitLink"
    r"|nvjpeg|nvml|nvPTXCompiler|nvrtc|nvvm|nvToolsExt\w*|nvperf_\w+|generated_\w+_meta|sm_\d\d_\w+|cupti(_\w+)?"
    r"|cuda((D3D\d+|EGL|GL|Profiler|VDPAU)?(Typedefs)?)|cublas(Lt|Xt|_api|_v2)?|cufft(Xt|w)?|cufile|curand(_\w+)?"
    r"|cusolver(Dn|Mg|Rf|Sp|_common)\w*|cusparse(_v2)?|npp([is](_\w+)?|core|defs)?"
    r"|cuda_(awbarrier\w*|bf16|fp\d+|\w+_interop|occupancy|pipeline\w*|runtime|stdint|surface_types|texture_types"
    r"|(device_runtime|profiler|runtime)_api)"
    r"|(builtin|device|driver|library|surface|texture|vector)_types|channel_descriptor|device_launch_parameters"
    r"|(common|device|device_atomic|device_double|driver|math|surface|surface_indirect|texture_fetch|texture_indirect"
    r"|vector)_functions|host_config|host_defines|math_constants)\.(h|hpp)"
    r"|lib(cuda|cudadevrt|cudart|cublas(Lt)?|cufftw?|cufile(_rdma)?|cufilt|culibos|cupti|curand|cusolver(Mg|_lapack)?"
    r"|cusparse|npp\w+|nvblas|nvfatbin|nvJitLink|nvjpeg|nvperf_\w+|nvptxcompiler|nvrtc(-builtins)?|nvToolsExt|nvvm)"
    r"(_static\w*)?\.(a|so[.\d]*)"
    r"|(lib)?(amdhip64|hsa|hsa-runtime64|miopen|MIOpen|rccl|rocm[\w-]*"
    r"|hip(blas|blaslt|cub|fft|rand|rtc|solver|sparse|sparselt)?"
    r"|roc(blas|fft|prim|rand|solver|sparse|wmma))(\.(h|hpp|a|so[.\d]*))?"
)


def is_system(folder: str) -> bool:
    """Return True for a folder that is the same place on every machine. A key holds its name, and none of its files."""
    return _SYSTEM.match(folder) is not None and not _PYTHON_PACKAGE.search(folder)


def is_toolkit(folder: str) -> bool:
    """Return True for one of a GPU toolkit's own folders."""
    if _TOOLKIT.match(folder):
        return True
    return holds_toolkit(folder) and re.search(_TOOLKIT_ALONE, os.path.realpath(folder)) is not None


def in_toolkit(folder: str) -> str | None:
    """Return where one of a toolkit's own folders is in a home that opcache composes, or None for any other folder."""
    found = re.fullmatch(r".*/(include|lib|lib64)(/.*)?", folder) if is_toolkit(folder) else None
    return found and (f"include{found[2] or ''}" if found[1] == "include" else "lib64")


def as_toolkits(folder: str) -> str:
    """Return the toolkit's own folder in place of conda's `include`, if that has nothing but parts of it."""
    own = f"{os.path.dirname(folder)}/targets/{os.uname().machine}-linux/include"
    is_prefix = os.path.basename(folder) == "include" and os.path.isdir(folder) and not is_toolkit(folder)
    return own if is_prefix and holds_toolkit(own) and all(map(is_toolkits, os.listdir(folder))) else folder


def may_hold_users(folder: str) -> bool:
    if is_system(folder) or _TORCH.match(folder) or not os.path.isdir(folder) or _has(folder, _PYTHON_MARKS):
        return False
    return not is_toolkit(folder)


def holds_toolkit(folder: str) -> bool:
    return any(_has(folder, group) for group in _TOOLKIT_MARKS)


def is_toolkits(name: str) -> bool:
    """Return True for a toolkit's file, by its name under a folder that holds a toolkit beside other libraries."""
    return re.fullmatch(_TOOLKIT_NAMES, name.partition("/")[0]) is not None


def is_added_to_toolkit(name: str) -> bool:
    """Return True for another library's file, by its name under a toolkit's own folder."""
    return re.match(_ADDED_TO_A_TOOLKIT, name.partition("/")[0]) is not None


def is_users_file(path: str) -> bool:
    folder, name = os.path.split(path)
    if not os.path.isfile(path):
        return False
    if not may_hold_users(folder):
        return is_toolkit(folder) and is_added_to_toolkit(name)
    return not (holds_toolkit(folder) and is_toolkits(name))


def lies_in_users(path: str) -> bool:
    """Return True if no folder above a file is the system's, Python's, torch's or a toolkit's."""
    folder = os.path.dirname(path)
    while folder != "/":
        if not may_hold_users(folder) or holds_toolkit(folder):
            return False
        folder = os.path.dirname(folder)
    return True


def is_torchs(folder: str) -> bool:
    return _TORCH.match(folder) is not None


def _has(folder: str, names: tuple[str, ...]) -> bool:
    return all(os.path.exists(f"{folder}/{name}") for name in names)
