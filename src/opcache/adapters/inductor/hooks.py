"""Hook each of torch's modules once it has been imported. Every job with an optimizer imports the first of them."""

from __future__ import annotations

from functools import wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opcache.adapters.protocol import Cache


def patch(module: ModuleType, cache: Cache) -> None:
    """Apply the module's hooks. Each stands alone, so one that finds no seam leaves only its own part to torch."""
    name, lacking = module.__name__.rpartition(".")[2], []
    if name == "convert_frame":
        from opcache.adapters.inductor import frames

        lacking += [] if frames.patch(module) else ["a miss may be lost in Dynamo's fallback to eager"]
    elif name == "cpu_vec_isa":
        from opcache.adapters.inductor import level

        lacking += [] if level.patch(module) else ["it needs a C++ compiler to probe the CPU"]
    elif name == "cpp_builder":
        from opcache.adapters.inductor import questions

        questions.patch(module)
    elif name == "codecache":
        from opcache.adapters.inductor import graphs, kernels, timings

        lacking += [] if graphs.patch_cache(module, cache) else ["its graphs are not kept in a store"]
        lacking += [] if kernels.patch(module, cache) else ["its C++ kernels are not kept in a store"]
        lacking += [] if timings.patch_choices(module, cache) else ["its timings of matmuls are not kept in a store"]
    elif name == "compile_fx":
        from opcache.adapters.inductor import graphs

        lacking += [] if graphs.patch_lowering(module, cache) else ["it lowers graphs even if compiling is off"]
    elif name == "pattern_matcher":
        from opcache.adapters.inductor import own_code

        lacking += [] if own_code.patch_patterns(module) else ["an edit to one of the job's patterns is not seen"]
    elif name == "autograd_cache":
        from opcache.adapters.inductor import traces

        traces.patch(module, cache)
    elif name == "triton_heuristics":
        from opcache.adapters.inductor import timings

        lacking += [] if timings.patch_kernels(module, cache) else ["its timings of kernels are not kept in a store"]
    for consequence in lacking:
        cache.warn(f"this torch's {module.__name__} is not recognised, so {consequence}")


def stand_aside(module: ModuleType, cache: Cache) -> None:
    """Have the first graph that an older torch lowers say that it is not cached."""
    if lower := vars(module).get("fx_codegen_and_compile"):

        @wraps(lower)
        def saying_so(*args: Any, **kwargs: Any) -> Any:
            cache.warn(
                "torch.compile's graphs and C++ kernels are cached for torch 2.5 and later, and not for this one"
            )
            return lower(*args, **kwargs)

        vars(module)["fx_codegen_and_compile"] = saying_so
