"""`opcache explain`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from opcache.cli.status import DONE
from opcache.cli.text import say, show, show_json, wrapped
from opcache.diagnose.logs.judging import explain
from opcache.diagnose.logs.reading import STDIN, blocks
from opcache.diagnose.logs.sightings import sightings_in
from opcache.host.deadline import on_path
from opcache.model.errors import UsageError


def run(arguments: Namespace) -> int:
    paths = list(dict.fromkeys(arguments.logs)) or [STDIN]
    if STDIN in paths and (sys.stdin is None or (sys.stdin.isatty() and not arguments.logs)):
        raise UsageError("name a log, or pipe one in; `opcache explain -` reads what you paste")
    logs = [sightings_in(path, _blocks_of(path)) for path in paths]
    found = explain(logs).to_json()
    show_json(found) if arguments.json else show("\n".join(_lines(found, len(paths) > 1)))
    return DONE


def _blocks_of(path: str) -> Iterator[bytes]:
    """Read a log, with a time limit for each block of a named one. stdin may take as long as it likes."""
    rest = blocks(path, lambda message: say(f"warning: {message}"))
    try:
        yield from rest if path == STDIN else iter(lambda: on_path(path, lambda: next(rest, None)), None)
    except TimeoutError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _lines(found: dict[str, Any], several: bool) -> Iterator[str]:
    def quoted(entry: dict[str, Any]) -> str:
        places = [entry["file"] * several, f"line {entry['line']}", entry["host"]]
        places += [] if entry["rank"] is None else [f"rank {entry['rank']}"]
        return f"  {', '.join(filter(None, places))}: {entry['evidence']}"

    def cause(title: str, entry: dict[str, Any]) -> list[str]:
        title = f"Probable {title.lower()}" if entry["probable"] else title
        head = f"{title}: {entry['summary']} ({entry['id']})"
        return [head, quoted(entry), wrapped(entry["cause"]), wrapped(f"Fix: {entry['fix']}")]

    def listed(title: str, entries: list[dict[str, Any]]) -> Iterator[str]:
        yield from ["", title] if entries else []
        for entry in entries:
            yield f"{quoted(entry)}\n    {entry['summary']}"

    failure = found["failure"]
    if found["causes"]:
        yield from cause("Cause", found["causes"][0])
    elif failure and failure["summary"]:
        yield from (f"This is no build fault that opcache knows: {failure['summary']}.", quoted(failure))
    elif failure:
        yield from (
            "A build failed, with an error that opcache does not know. It may be the source's.",
            quoted(failure),
        )
    else:
        yield "No build fault is in this log."
    yield from listed("Only symptoms:", found["symptoms"])
    for entry in found["causes"][1:]:
        yield from ["", *cause("Second fault", entry)]
    yield from listed("Earlier, and not what stopped this run:", found["earlier"])
    yield from listed("Harmless:", found["harmless"])
