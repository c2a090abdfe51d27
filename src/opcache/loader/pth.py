"""The .pth file through which the loader reaches every Python of an environment."""

from __future__ import annotations

import os
import site
import sysconfig
from collections.abc import Mapping
from typing import Any

from opcache.host.folder import replace_file
from opcache.loader.activation import BOOTSTRAP
from opcache.model.errors import OpcacheError

_PTH = "opcache-enable.pth"


def pth_file() -> str:
    # An opcache installed with --user cannot write to the system's folder, and should not act for other users.
    in_user_site = site.ENABLE_USER_SITE and BOOTSTRAP.startswith(site.getusersitepackages() + os.sep)
    return os.path.join(site.getusersitepackages() if in_user_site else sysconfig.get_path("purelib"), _PTH)


def enable(settings: Mapping[str, Any]) -> str:
    # If opcache is uninstalled first, the file must do nothing. Bytecode that pip leaves behind still makes
    # `import opcache.loader` succeed, so it imports the function.
    code = f"try:\n from opcache.loader import install\nexcept ImportError:\n pass\nelse:\n install({dict(settings)!a})"
    path = pth_file()
    try:
        replace_file(path, f"import sys; exec({code!a}, {{}})\n".encode())
        os.chmod(path, 0o644)  # an image's jobs run as other users
    except OSError as error:
        raise OpcacheError(f"cannot write {path}: {error.strerror}. `opcache run` needs no write access.") from None
    return path


def disable() -> str | None:
    """Remove the file. Return its path, or None if there was none."""
    path = pth_file()
    if not os.path.exists(path):
        return None
    try:
        os.unlink(path)
    except OSError as error:
        raise OpcacheError(
            f"cannot remove {path}: {error.strerror}. OPCACHE_DISABLE=1 turns it off for a job."
        ) from None
    return path
