"""How a user names a store: `FOLDER` or `s3://bucket/prefix?option=value`, with `ro:` before one that is only read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

READ_ONLY, S3 = "ro:", "s3://"
_SWITCHES = ("anonymous", "requester_pays")  # true or false; the name alone means true
_OPTIONS = ("endpoint", "profile", "region", *_SWITCHES)


class Bucket(NamedTuple):
    name: str
    prefix: str  # with no slash at either end
    options: Mapping[str, str]

    def __str__(self) -> str:
        query = "&".join(f"{name}={value}" for name, value in self.options.items())
        return f"{S3}{self.name}/{self.prefix}".rstrip("/") + (f"?{query}" if query else "")

    @classmethod
    def parse(cls, location: str) -> Bucket:
        """Parse an S3 location, or raise a ValueError that does not quote it, since it may hold a password."""
        # Accept `?` between options too, because `&` would end the command in a launcher's shell line.
        path, _, query = location.removeprefix(S3).partition("?")
        name, _, prefix = path.partition("/")
        pairs = (pair.partition("=") for pair in query.replace("?", "&").split("&") if pair)
        options = {option: value if equals or option not in _SWITCHES else "true" for option, equals, value in pairs}
        if "@" in name or ":" in name or "@" in options.get("endpoint", ""):
            raise ValueError(
                "must hold no credentials or port: AWS's variables and profiles give the first, "
                "and a server is named as in s3://bucket/prefix?endpoint=https://host:9000"
            )
        if not (name.isascii() and name.translate(dict.fromkeys(b"._-")).isalnum()):
            raise ValueError("must start with a bucket's name, as in s3://bucket/prefix")
        parts = [part for part in prefix.split("/") if part]
        if not location.isprintable() or {".", ".."} & set(parts):
            raise ValueError("must have a prefix with no control character, `.` or `..` in it")
        if not options.keys() <= set(_OPTIONS) or not all(options.values()):
            raise ValueError(f"can have only these options, each with a value: {', '.join(_OPTIONS)}")
        if not options.get("endpoint", "http://").startswith(("http://", "https://")):
            raise ValueError("must have an endpoint that starts with https:// or http://")
        for switch in _SWITCHES:
            if options.get(switch, "true") not in ("true", "false"):
                raise ValueError(f"must have {switch}=true or {switch}=false")
        if options.get("anonymous") == options.get("requester_pays") == "true":
            raise ValueError("cannot have both anonymous and requester_pays: a requester pays through its credentials")
        return cls(name, "/".join(parts), options)
