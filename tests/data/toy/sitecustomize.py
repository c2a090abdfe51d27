"""Add the toy's lines to the registry, as an adapter in the source would have them."""

from opcache import loader
from opcache.adapters import registry

registry.ADAPTERS["toylib"] = "toy_adapter"
registry.WATCHED["toylib"] = loader.WATCHED["toylib"] = "toylib"  # the loader has its own copy
registry.KINDS["toy-library"] = "toylib"
