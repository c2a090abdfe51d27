"""Reach the internals of an imported Triton, in ways that work in every release from 2.1 on."""

from __future__ import annotations

import sys
from typing import Any

Namespace = dict[str, Any]


def backend_namespaces(part: str) -> dict[str, Namespace]:
    """Return the globals of each backend's `driver` or `compiler` module. Through 3.3 sys.modules lacks these."""
    backends = getattr(sys.modules.get("triton.backends"), "backends", {})
    constructors = {name: getattr(backend, part).__init__ for name, backend in backends.items()}
    return {name: getattr(constructor, "__globals__", {}) for name, constructor in constructors.items()}


def lookup(name: str, *modules: str) -> Any:
    """Return a function from the first of these modules that has it, or None. Releases keep it in different ones."""
    return next((vars(sys.modules[m])[name] for m in modules if name in vars(sys.modules.get(m, sys))), None)


def build_function() -> Any:
    return lookup("_build", "triton.runtime.build", "triton.common.build")


def rebind(name: str, original: object, replacement: object) -> None:
    """Replace a function in each of Triton's modules, since they import one another's by name."""
    modules = [module for path, module in list(sys.modules.items()) if path.partition(".")[0] == "triton" and module]
    for namespace in (*map(vars, modules), *backend_namespaces("driver").values()):
        if namespace.get(name) is original:
            namespace[name] = replacement


def jit_function(kernel: Any) -> Any:
    """Return the JITFunction inside any autotuner and heuristics, or None if this is not a kernel."""
    for _ in range(16):
        if isinstance(kernel, sys.modules["triton"].JITFunction):
            return kernel
        kernel = getattr(kernel, "fn", None)
    return None


def code_variables() -> dict[str, str]:
    """Return the environment variables that Triton itself counts as changing a kernel's code."""
    read = lookup("get_cache_invalidating_env_vars", "triton.compiler.compiler")
    return dict(read()) if read else {}
