"""Public keys as text: `ed25519:` and 32 bytes in base64."""

from __future__ import annotations

import binascii

PREFIX = "ed25519:"


def key_text(raw: bytes) -> str:
    return PREFIX + binascii.b2a_base64(raw, newline=False).decode()


def key_bytes(text: str) -> bytes:
    return binascii.a2b_base64(text.removeprefix(PREFIX))


def public_keys(text: str) -> list[str]:
    """Parse one key per line; `#` starts a comment. A ValueError never quotes the text, which may be a secret."""
    if "PRIVATE KEY" in text:
        raise ValueError("it is a private key; its public key is in the file that ends in .pub")
    keys = []
    for number, line in enumerate(text.split("\n"), 1):
        if key := line.partition("#")[0].strip():
            try:
                whole = len(key_bytes(key)) == 32 and key_text(key_bytes(key)) == key
            except ValueError:
                whole = False
            if not whole:
                raise ValueError(f"line {number} is not {PREFIX} and 44 characters, as `opcache keygen` prints")
            keys.append(key)
    if not keys:
        raise ValueError("it has no key in it")
    return keys
