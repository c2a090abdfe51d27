"""Read a ninja file without ninja, which a node may lack, and list the commands that a run would start from scratch."""

from __future__ import annotations

import getopt
import os
import re
import shlex
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from opcache.host.memo import read_bytes
from opcache.model.errors import Uncacheable

MAX_BYTES = 16 * 2**20  # of a file, and of any text once its variables are expanded
_MOST_FILES = 100
_REFERENCE = re.compile(r"\$(?:([$ :])|\{([\w.-]+)\}|([\w-]+))", re.ASCII)
_PATH = re.compile(r"\|[|@]?|:|(?:\$.|[^$ :|])+")
_BINDING = re.compile(r"([\w.-]+) *= *(.*)", re.ASCII)


class Edge(NamedTuple):
    """One command of a ninja file. Its paths are absolute."""

    command: str
    outputs: list[str]
    inputs: list[str]  # implicit and order-only ones too
    response_file: tuple[str, str]  # the name and the content of one that ninja would write for it
    keeps_depfile: bool  # False if ninja would move the list of what was read into its own log


class Run(NamedTuple):
    folder: str
    edges: list[Edge]  # each after those whose outputs it reads
    results: list[str]  # the outputs that were asked for, and not just needed on the way
    log: str  # where ninja notes the command that has made each file


class _Build(NamedTuple):
    rule: str
    paths: dict[str, list[str]]  # by "out", "in", and "more out" and "more in" for those after a `|`
    own: Mapping[str, str]
    scope: Mapping[str, str]


def run_of(arguments: Sequence[str], cwd: str) -> Run:
    """Return what `ninja ARGUMENTS` builds. Raise Uncacheable if its arguments or its file cannot be followed."""
    try:
        given, targets = getopt.gnu_getopt(list(arguments), "C:f:j:k:l:d:w:v", ["verbose", "quiet"])
        folder = os.path.abspath(os.path.join(cwd, dict(given).get("-C", "")))
        return _File(folder, dict(given).get("-f", "build.ninja")).run(targets)
    except (getopt.GetoptError, OSError, ValueError, CycleError, RecursionError) as error:
        raise Uncacheable(f"opcache cannot follow its ninja file: {error}", "ninja-file") from None


class _File:
    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._files = folder, 0
        self._rules: dict[str, dict[str, str]] = {"phony": {}}  # their values are expanded only for a build
        self._builds: list[_Build] = []
        self._defaults: list[str] = []
        self._path, self._scope = self._absolute(name), ChainMap[str, str]()
        self._read(name, self._scope)

    def run(self, targets: Sequence[str]) -> Run:
        builds = self._builds
        makers = {path: number for number, build in enumerate(builds) for path in self._paths(build, "out")}
        if unknown := [target for target in targets if self._absolute(target) not in makers]:
            raise ValueError(f"it has no target {unknown[0]}")
        if self._is_stale(makers):
            raise ValueError("ninja would first have it written again, since what it is made from has changed")
        read = {path for build in builds for path in self._paths(build, "in")}
        wanted = [*map(self._absolute, targets or self._defaults)] or [path for path in makers if path not in read]
        results = []
        for path in wanted:  # which grows by what each phony target stands for
            if path in makers and builds[makers[path]].rule == "phony":
                wanted += [one for one in self._paths(builds[makers[path]], "in") if one not in wanted]
            elif path in makers:
                results.append(path)

        needs: dict[int, list[int]] = {}
        pending = [makers[path] for path in results]
        while pending:
            if (number := pending.pop()) not in needs:
                needs[number] = [makers[path] for path in self._paths(builds[number], "in") if path in makers]
                pending += needs[number]
        ordered = (builds[number] for number in TopologicalSorter(dict(sorted(needs.items()))).static_order())
        log = self._absolute(os.path.join(self._scope.get("builddir", ""), ".ninja_log"))
        return Run(self._folder, [self._edge(build) for build in ordered if build.rule != "phony"], results, log)

    def _is_stale(self, makers: Mapping[str, int]) -> bool:
        """Return True unless the file is newer than all that it is made from, where CMake or the like writes it."""
        sources = self._paths(self._builds[makers[self._path]], "in") if self._path in makers else []
        for path in sources:
            maker = self._builds[makers[path]] if path in makers else None
            if not os.path.exists(path) or (maker and (maker.rule != "phony" or self._paths(maker, "in"))):
                return True
        return any(os.stat(path).st_mtime_ns > os.stat(self._path).st_mtime_ns for path in sources)

    def _read(self, name: str, scope: ChainMap[str, str]) -> None:
        self._files += 1
        if self._files > _MOST_FILES or os.path.getsize(self._absolute(name)) > MAX_BYTES:
            raise ValueError(f"it is more than {_MOST_FILES} files, or one has more than {MAX_BYTES >> 20} MiB")
        for line, bindings in _statements(os.fsdecode(read_bytes(self._absolute(name)))):
            keyword, _, rest = line.partition(" ")
            if binding := _BINDING.fullmatch(line):
                scope[binding[1]] = _expanded(binding[2], scope.get)
            elif keyword == "rule" and rest.strip() not in self._rules:
                self._rules[rest.strip()] = bindings
            elif keyword == "build":
                own = {name: _expanded(text, scope.get) for name, text in bindings.items()}
                self._builds.append(self._build(rest, own, scope))
            elif keyword == "default":
                self._defaults += [_expanded(word, scope.get) for word in _PATH.findall(rest)]
            elif keyword in ("include", "subninja"):
                self._read(_expanded(rest.strip(), scope.get), scope if keyword == "include" else scope.new_child())
            elif keyword != "pool":
                raise ValueError(f"it has the line {line[:80]!r}")

    def _build(self, text: str, own: dict[str, str], scope: ChainMap[str, str]) -> _Build:
        paths: dict[str, list[str]] = {"out": [], "more out": [], "in": [], "more in": []}
        part, rule, words = "out", "", iter(_PATH.findall(text))
        for word in words:
            if word == ":":
                part, rule = "in", next(words, "")
            elif word[0] == "|":
                part = f"more {part.removeprefix('more ')}"
            else:
                paths[part].append(os.path.normpath(_expanded(word, scope.new_child(own).get)))
        if rule not in self._rules:
            raise ValueError(f"it has no rule {rule!r}")
        return _Build(rule, paths, own, scope)

    def _edge(self, build: _Build) -> Edge:
        rule = self._rules[build.rule]

        def value(name: str, quote: Callable[[str], str] = shlex.quote) -> str:
            if name in ("in", "out", "in_newline"):
                return ("\n" if name == "in_newline" else " ").join(map(quote, build.paths[name.partition("_")[0]]))
            if name in rule and name not in build.own:
                return _expanded(rule[name], lambda inner: value(inner, quote))
            return build.own.get(name, build.scope.get(name, ""))

        if value("dyndep"):
            raise ValueError("it finds its dependencies while it runs")
        response_file = (value("rspfile", str), value("rspfile_content"))
        outputs, inputs = self._paths(build, "out"), self._paths(build, "in")
        return Edge(value("command"), outputs, inputs, response_file, keeps_depfile=not value("deps"))

    def _paths(self, build: _Build, side: str) -> list[str]:
        return [self._absolute(path) for path in (*build.paths[side], *build.paths[f"more {side}"])]

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._folder, path))


def _statements(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each line that is not indented, with the bindings that are indented under it."""
    # A comment ends at its line's end, even after a $. Elsewhere, $ joins the next line, unless it is escaped.
    joined = re.sub(r"(?m)^ *#.*\n?|(\$\$)|\$\n *", lambda found: found[1] or "", text.replace("\r\n", "\n"))
    for statement in filter(str.strip, re.split(r"\n(?=[^ \n])", joined)):
        line, *indented = filter(str.strip, statement.split("\n"))
        bindings = [_BINDING.fullmatch(one.lstrip(" ")) for one in indented]
        if not all(bindings):
            raise ValueError(f"it has a line that is no binding under {line[:80]!r}")
        yield line, {binding[1]: binding[2] for binding in bindings if binding}


def _expanded(text: str, value_of: Callable[[str], str | None]) -> str:
    room = MAX_BYTES

    def replacement(found: re.Match[str]) -> str:
        nonlocal room
        value = found[1] or value_of(found[2] or found[3]) or ""
        if (room := room - len(value)) < 0:
            raise ValueError(f"a variable grows to more than {MAX_BYTES >> 20} MiB")
        return value

    return _REFERENCE.sub(replacement, text)
