"""Turn a run of a compiler or of ninja into steps, each of which compiles one source or links, and makes one file."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from opcache.host.programs import (
    CXX,
    LINKED,
    NVCC,
    OTHER_INPUTS,
    SOURCES,
    WITH_VALUE,
    C,
    operands,
    role_of,
    without_launcher,
)
from opcache.model.errors import Uncacheable
from opcache.native import ninja
from opcache.native.flags import with_absolute_paths, with_response_files

STDOUT = "/dev/stdout"
# Each option that stops before the linker, and the ending of the file that it makes.
_PHASES = {
    **dict.fromkeys(("-c", "--compile", "-dc", "--device-c", "-dw", "--device-w"), ".o"),
    **{dashes + name: f".{name}" for name in ("cubin", "ptx", "fatbin") for dashes in ("-", "--")},
    "-S": ".s",
}
# The options that are taken out of a step, by what their values say.
_TAKEN_OUT = {
    **dict.fromkeys(("-o", "--output-file"), "output"),
    **dict.fromkeys(("-MF", "--dependency-output"), "depfile"),
    **dict.fromkeys(("-ccbin", "--compiler-bindir"), "host"),
    **dict.fromkeys(("-MT", "-MQ", "--dependency-target-name"), "targets"),
    **dict.fromkeys(("-x", "--x"), "language"),
}
_LISTS_READS = r"-M?MD|-MP|--generate-(nonsystem-)?dependencies-with-compile"
_OTHER_OUTPUTS = (
    r"--?(save-temps|keep|coverage|odir|output-directory|run|time)\b|-gsplit-dwarf|-f(profile-(arcs|generate)|test-coverage"
    r"|dump-|stack-usage|time-trace|save-optimization-record|opt-info\S*=|modules)|-Wp,-M|(-Wl,.*)?--?(Map|out-implib)\b"
    r"|-Wl,(.*,)?(-o|--dependency-file)\b"
)
_OTHER_READS = (
    r"-f(plugin|pass-plugin|profile-use|profile-sample-use|auto-profile|branch-probabilities)\b|--?specs\b"
    r"|-(B|wrapper$|include-pch|optf|iprefix|iwithprefix)|--(options-file|config)\b|-Wl,(.*,)?@"
)
_FOR_THE_LINKER = (
    "-l",
    "-L",
    "-Wl,",
    "-Xlinker",
    "--linker-options",
    "-shared",
    "--shared",
    "-rdynamic",
    "-static-lib",
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\[^$`]|[^"\\$`])*\"""", re.DOTALL)


class Step(NamedTuple):
    program: str  # as the job named it
    words: list[str]  # with absolute paths, and without those that name its output, its depfile or nvcc's host compiler
    output: str
    depfile: str = ""  # where the job expects a list of what it read
    host: str = ""
    targets: str = ""  # of the depfile's rule, spelled as the job did, since make compares them as text


class Steps(NamedTuple):
    steps: list[Step]  # each after those whose outputs it reads
    results: list[str]  # the outputs that the job is to get
    folder: str
    log: str = ""  # ninja's


def of_compiler(command: Sequence[str], cwd: str) -> Steps:
    """Return the steps of one command. Raise Uncacheable if they would not say all that it does."""
    steps = _split(command, cwd)
    read = {word for step in steps for word in step.words}
    return Steps(steps, [step.output for step in steps if step.output not in read], cwd)


def of_ninja(arguments: Sequence[str], cwd: str) -> Steps:
    """Return the steps of a run of ninja. Raise Uncacheable unless each of its commands is a compiler's."""
    run, steps = ninja.run_of(arguments, cwd), list[Step]()
    made = {path for edge in run.edges for path in edge.outputs}
    for edge in run.edges:
        name, content = edge.response_file
        command = [one for word in _words(edge.command) for one in (_words(content) if word == f"@{name}" else [word])]
        *earlier, last = _split(command, run.folder)
        if edge.outputs != [last.output]:
            raise Uncacheable(f"ninja expects other files of a command than {last.output}", "other-outputs")
        _require_named(made.intersection(edge.inputs), last, made)
        steps += [*earlier, last if edge.keeps_depfile else last._replace(depfile="")]
    return Steps(steps, run.results, run.folder, run.log)


def source_in(words: Sequence[str]) -> int | None:
    """Return the place of a step's source among its words, or None if it only links."""
    named = (place + 2 for place, word in enumerate(words) if word == "-x")  # a step has that just before its source
    return next(named, next((place for place in operands(words) if words[place].endswith(SOURCES)), None))


def links(words: Sequence[str]) -> bool:
    return not any(option in _PHASES for option, _ in _options(words))


def quoted_for_make(path: str) -> str:
    return re.sub(r"([ #])", r"\\\1", path).replace("$", "$$")


def _split(command: Sequence[str], cwd: str) -> list[Step]:
    """Return a command's steps. One that links a source with other files is split, so that a step has one depfile."""
    program, *arguments = without_launcher(command) or [""]
    if role_of(program) not in (C, CXX, NVCC):
        raise Uncacheable(f"it runs {os.path.basename(program)}, whose runs opcache does not cache", "other-program")
    taken, items = _parsed(with_response_files(arguments, cwd), cwd, is_nvcc=role_of(program) == NVCC)
    ending = next((_PHASES[words[0]] for words, _ in items if words[0] in _PHASES), None)
    sources = [item for item in items if item[1] is not None]
    links_files = any(words[0][0] == "/" and language is None for words, language in items)

    def step(some: Sequence[tuple[list[str], str | None]], output: str, listed: bool) -> Step:
        words = [word for words, language in some for word in (["-x", language] if language else []) + words]
        targets = taken.get("targets") or quoted_for_make(output)
        output = STDOUT if output == "-" and ending else os.path.normpath(os.path.join(cwd, output))
        depfile = taken.get("depfile") or ("lists" in taken and f"{os.path.splitext(output)[0]}.d")
        depfile = os.path.join(cwd, depfile) if depfile and listed else ""
        return Step(program, with_absolute_paths(words, cwd), output, depfile, taken.get("host", ""), targets)

    def alone(source: tuple[list[str], str | None]) -> list[tuple[list[str], str | None]]:
        return [item for item in items if item is source or item[1] is None]

    if ending and sources and (len(sources) == 1 or "output" not in taken):
        stems = (os.path.splitext(os.path.basename(words[0]))[0] for words, _ in sources)
        return [step(alone(one), taken.get("output") or stem + ending, True) for one, stem in zip(sources, stems)]
    if ending:
        raise Uncacheable("it names one output for several sources, or has none to compile", "other-outputs")
    output = taken.get("output", "a.out")
    if len(sources) + links_files <= 1:
        return [step(items, output, True)]
    objects = [f"{os.path.join(cwd, output)}.opcache-{number}.o" for number in range(len(sources))]
    compiles = []
    for source, path in zip(sources, objects):
        own = [item for item in alone(source) if item is source or not item[0][0].startswith(("/", *_FOR_THE_LINKER))]
        compiles.append(step([*own, (["-c"], None)], path, False))
    remaining = iter(objects)
    link = [item if item[1] is None else ([next(remaining)], None) for item in items]
    return [*compiles, step(link, output, True)]


def _parsed(
    arguments: Sequence[str], cwd: str, is_nvcc: bool
) -> tuple[dict[str, str], list[tuple[list[str], str | None]]]:
    """Return the values that are taken out, and the other arguments: each with its language if it is a source."""
    taken: dict[str, str] = {}
    items: list[tuple[list[str], str | None]] = []
    options = list(_options(arguments))
    if is_nvcc:  # its -x applies to every source, wherever it stands
        options.sort(key=lambda pair: _TAKEN_OUT.get(pair[0]) != "language")
    for option, value in options:
        for word in filter(None, (option, value)):
            if re.match(_OTHER_OUTPUTS, word):
                raise Uncacheable(f"{word} has it write other files beside its output", "other-outputs")
            if re.match(_OTHER_READS, word) and (word == option or option.startswith("-X")):
                raise Uncacheable(f"{word} has it read files that opcache cannot list", "unknown-inputs")
        if option == "-include" and os.path.exists(os.path.join(cwd, f"{value}.gch")):
            # It fits one compiler and one set of flags, so the builder would be several times slower than the job.
            raise Uncacheable("it uses a precompiled header", "other-inputs")
        language = taken.get("language", "").removeprefix("none")
        if _TAKEN_OUT.get(option) == "targets":
            target = quoted_for_make(value or "") if option == "-MQ" else value
            taken["targets"] = f"{taken.get('targets', '')} {target}".strip()
        elif option in _TAKEN_OUT:
            taken[_TAKEN_OUT[option]] = value or ""
        elif re.fullmatch(_LISTS_READS, option):
            taken["lists"] = ""
        elif option.startswith("-"):
            items.append(([option] if value is None else [option, value], None))
        elif _is_stream(os.path.join(cwd, option)):
            raise Uncacheable(f"its input {option} is a pipe or an open file", "other-inputs")
        elif language.endswith(("header", "assembler")) or (option.endswith(OTHER_INPUTS) and not language):
            raise Uncacheable(f"its input {os.path.basename(option)} is no C, C++ or CUDA source", "other-inputs")
        elif option.endswith(SOURCES) or (language and _may_be_source(os.path.join(cwd, option))):
            items.append(([os.path.join(cwd, option)], language))
        elif option.endswith(LINKED):
            items.append(([os.path.normpath(os.path.join(cwd, option))], None))
        elif ".so" in os.path.basename(option) and not option.startswith("/"):
            # The linker would write this relative path into the binary, and the builder runs in another folder.
            raise Uncacheable(f"it links {option} by a relative path", "other-inputs")
        else:  # a library, a linker script, or the value of an option that is not known here
            items.append(([option], None))
    return taken, items


def _options(words: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each option or operand, with its value if that is the next word or the option is one that is taken out."""
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if word in WITH_VALUE:
            yield word, next(remaining, "")
        elif equals and name in _TAKEN_OUT:
            yield name, value
        elif joined := re.fullmatch(r"(-M[FTQ]|-x(?=c|assembler|none)|-o(?!dir|ptf|ptix|pt-info|bjtemp))(.+)", word):
            yield joined[1], joined[2]
        else:
            yield word, None


def _is_stream(path: str) -> bool:
    """Return True for an input that the builder would not get by opening the same path."""
    is_special = path != os.devnull and os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or path.startswith(("/dev/fd/", "/proc/"))


def _may_be_source(path: str) -> bool:
    return os.path.isfile(path) and not path.endswith(LINKED) and ".so" not in os.path.basename(path)


def _words(command: str) -> list[str]:
    """Return the words of a shell command. Raise Uncacheable if the shell would do more than split it."""
    command = command.strip().removeprefix(": && ").removesuffix(" && :")  # as CMake writes a link
    if re.search(r"""[;&|<>`$()*"'#]|(?<!\S)~|\{\S*,""", _QUOTED.sub("_", command)):
        raise Uncacheable(f"its command needs a shell: {command[:200]}", "shell-syntax")
    return shlex.split(command)


def _require_named(needed: Collection[str], step: Step, made: Collection[str]) -> None:
    """Raise Uncacheable unless each file that a step gets from another is an object on its command line."""
    searched = {f"lib{word[2:]}{ending}" for word in step.words if word.startswith("-l") for ending in (".so", ".a")}
    hidden = [path for path in needed if path not in step.words or not path.endswith(LINKED)]
    hidden += [path for path in made if path != step.output and os.path.basename(path) in searched] if searched else []
    if hidden:
        raise Uncacheable(f"one of its commands makes {min(hidden)} for another", "other-inputs")
