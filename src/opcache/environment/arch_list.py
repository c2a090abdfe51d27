"""The GPUs that TORCH_CUDA_ARCH_LIST names."""

from __future__ import annotations

import os

from opcache.model.target import PTX

VARIABLE = "TORCH_CUDA_ARCH_LIST"
# The names that the variable may hold, as in torch's `_get_cuda_arch_flags`. A name comes before any part of it.
_FAMILIES = {
    "kepler+tesla": "3.7",
    "kepler": "3.5+ptx",
    "maxwell+tegra": "5.3",
    "maxwell": "5.0 5.2+ptx",
    "pascal": "6.0 6.1+ptx",
    "volta+tegra": "7.2",
    "volta": "7.0+ptx",
    "turing": "7.5+ptx",
    "ampere+tegra": "8.7",
    "ampere": "8.0 8.6+ptx",
    "ada": "8.9+ptx",
    "hopper": "9.0+ptx",
    "blackwell+tegra": "11.0",
    "blackwell": "10.0 10.3 12.0 12.1+ptx",
}


def listed() -> list[str]:
    """Return the variable's entries, with each family's name spelled out."""
    text = os.environ.get(VARIABLE, "").lower()
    for name, gpus in _FAMILIES.items():
        text = text.replace(name, gpus)
    return [word for word in text.replace("+ptx", PTX).replace(";", " ").split() if word != "native"]
