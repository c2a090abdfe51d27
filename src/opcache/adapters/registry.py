"""Which adapters there are. Every Python under the loader reads this file, so it is data only, with no imports."""

# Each library, by the name that it is imported under, and its adapter's package.
ADAPTERS = {
    "torch": "opcache.adapters.torch",
    "deepspeed": "opcache.adapters.deepspeed",
    "triton": "opcache.adapters.triton",
    "inductor": "opcache.adapters.inductor",  # a part of torch
    "compilers": "opcache.adapters.compilers",  # stands for every other library
}

# Each module that the loader waits for, and the adapter that hooks it. Any of them redirects the libraries' caches.
WATCHED = {
    "torch": None,
    "torch.utils.cpp_extension": "torch",
    "deepspeed.ops.op_builder.builder": "deepspeed",
    "op_builder.builder": "deepspeed",  # DeepSpeed prefers this copy when it is run from its checkout
    "deepspeed.ops.transformer.inference.triton.matmul_ext": "deepspeed",
    "deepspeed.launcher.multinode_runner": "deepspeed",
    "triton": "triton",
    "triton.runtime.jit": "triton",
    "torch._dynamo.convert_frame": "inductor",
    "torch._functorch._aot_autograd.autograd_cache": "inductor",
    "torch._inductor.codecache": "inductor",
    "torch._inductor.compile_fx": "inductor",
    "torch._inductor.cpp_builder": "inductor",
    "torch._inductor.cpu_vec_isa": "inductor",
    "torch._inductor.pattern_matcher": "inductor",
    "torch._inductor.runtime.triton_heuristics": "inductor",
}

# Each kind of request, by its name in a store, and its adapter.
KINDS = {
    "torch-extension": "torch",
    "deepspeed-op": "deepspeed",
    "triton-module": "triton",
    "triton-kernel": "triton",
    "triton-autotune": "triton",
    "inductor-graph": "inductor",
    "inductor-trace": "inductor",
    "inductor-kernel": "inductor",
    "inductor-timings": "inductor",
    "compiler-run": "compilers",
    "tool-answers": "compilers",
}

# A library with an adapter needs no stand-in for a tool. But these modules look for one on behalf of their callers.
GO_BETWEENS = ("torch.utils.cpp_extension", "opcache.adapters.torch.cuda_home")
