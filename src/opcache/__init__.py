"""A build cache for the native code that DeepSpeed, torch extensions and Triton compile when a job starts.

The public interface is `activate`, `warm` and `CacheMiss`. Everything else is private.
"""

__all__ = ["CacheMiss", "activate", "warm"]

# Every Python under `opcache run` imports this module, so it imports nothing itself, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from opcache.api import activate, warm
    from opcache.model.errors import CacheMiss
    from opcache.model.version import __version__ as __version__


def __getattr__(name: str) -> object:
    homes = {"activate": "api", "warm": "api", "CacheMiss": "model.errors", "__version__": "model.version"}
    if name not in homes:
        raise AttributeError(f"module 'opcache' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"opcache.{homes[name]}"), name)
