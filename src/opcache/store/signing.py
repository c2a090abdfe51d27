"""Sign manifests with Ed25519. That covers the whole build: a manifest has its key, target and files' digests."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from opcache.model.errors import Damaged, OpcacheError, Untrusted, UsageError
from opcache.model.public_keys import key_bytes, key_text
from opcache.settings import Settings

SIGNATURE_BYTES = 32 + 64  # the public key, then the signature
_PURPOSE = b"opcache manifest 1\n"  # a prefix, so that no other signed message can pass for a manifest


def generate(path: str) -> str:
    """Write a private key, and its public key beside it. Return the public key."""
    ed25519, serialization = _cryptography()
    private = ed25519.Ed25519PrivateKey.generate()
    pem = private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = key_text(_public_bytes(private))
    made: list[str] = []
    try:
        for name, data, mode in ((path, pem, 0o600), (f"{path}.pub", f"{public}\n".encode(), 0o644)):
            with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                made.append(name)
                file.write(data)
    except OSError as error:
        for name in made:
            with suppress(OSError):
                os.unlink(name)
        exists = isinstance(error, FileExistsError)
        reason = "it exists, and a key is never replaced" if exists else str(error.strerror).lower()
        raise UsageError(f"cannot write {error.filename or path}: {reason}") from None
    return public


def sign(manifest: bytes, key_file: str) -> bytes:
    private = _private_key(key_file)
    return _public_bytes(private) + bytes(private.sign(_PURPOSE + manifest))


def check(manifest: bytes, signature: bytes | None, trusted: Sequence[str]) -> None:
    """Raise Untrusted if no trusted key signed the manifest, or Damaged if the signature does not match it."""
    if signature is None:
        raise Untrusted("it is unsigned, and only signed builds are trusted")
    signer = key_text(signature[:32])
    if signer not in trusted:
        raise Untrusted(f"it is signed by {signer}, which is not a trusted key")
    key = _cryptography()[0].Ed25519PublicKey.from_public_bytes(key_bytes(signer))
    from cryptography.exceptions import InvalidSignature

    try:
        key.verify(signature[32:], _PURPOSE + manifest)
    except InvalidSignature:
        raise Damaged("it was altered after it was signed") from None


def public_key(key_file: str) -> str:
    return key_text(_public_bytes(_private_key(key_file)))


def trusting_own_key(settings: Settings) -> Settings:
    """Add the signing key to the trusted ones. A builder signs only what it made, so it must redo unsigned builds."""
    if not settings.sign_key:
        return settings
    return settings._replace(trusted_keys=tuple({*(settings.trusted_keys or ()), public_key(settings.sign_key)}))


def unfit_to_publish(settings: Settings) -> str | None:
    """Return why readers with these settings would reject what is built with them, or None."""
    if settings.trusted_keys and not settings.sign_key:
        return "trusted keys are set, and there is no key to sign with (--sign-key)"
    if settings.trusted_keys and settings.sign_key and public_key(settings.sign_key) not in settings.trusted_keys:
        return f"the key {settings.sign_key} is not among the trusted keys"
    return None


@cache
def _private_key(path: str) -> Any:
    from opcache.host.textfile import read_text

    ed25519, serialization = _cryptography()
    text = read_text(path)
    key = None
    with suppress(Exception):  # hide its errors, which are of many kinds and could quote the file
        key = serialization.load_pem_private_key(text.encode(errors="replace"), None)
    if not isinstance(key, ed25519.Ed25519PrivateKey):
        raise UsageError(f"{path} is not a private key as `opcache keygen` writes: Ed25519, in PEM, with no password")
    return key


def _public_bytes(private: Any) -> bytes:
    serialization = _cryptography()[1]
    return bytes(private.public_key().public_bytes(serialization.Encoding.Raw, serialization.PublicFormat.Raw))


def _cryptography() -> tuple[Any, Any]:
    try:
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise OpcacheError("signatures need the cryptography package; `pip install 'opcache[sign]'` adds it") from None
    return ed25519, serialization
