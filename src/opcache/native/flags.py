"""Split an extension's flags into the text that goes into the key, and the files and folders that they name."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence

from opcache.host.memo import read_bytes
from opcache.model.errors import Uncacheable
from opcache.native.folders import is_system, is_users_file

# Longer spellings come first, since a value may follow without a space.
_FOLDER_OPTIONS = {
    "--system-include": "-isystem",
    "--include-path": "-I",
    "--library-path": "-L",
    "-idirafter": "-idirafter",
    "-isystem": "-isystem",
    "-iquote": "-iquote",
    "-I": "-I",
    "-L": "-L",
}
_HEADER_OPTIONS = {"--pre-include": "-include", "-include": "-include", "-imacros": "-imacros"}
# Options that are kept as text, because their values end up in the binary as they are, or name no file.
_LITERAL = ("-D", "-U", "-l")
_TAKES_NAME = re.compile(r"-[RefhuyF]|--?(rpath|soname|exclude-libs|entry|filter|auxiliary|undefined|wrap)")
_SHELL = re.compile(r"`|\$\$(?!ORIGIN|\{ORIGIN)")
_QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""
# A bracket after "=" is part of a value, as in `-gencode arch=compute_80,code=[sm_80,compute_80]`.
_SHELL_SYNTAX = r"[;&|<>]|(?<!\S)#|(?<!\S)[^-\s=][^\s=]*[\[?]"
# What follows one of these is a list of another program's flags.
_PASSED_ON = ("-Xcompiler", "--compiler-options")
_INNER_FOLDER = r"(?<=[,= ])(-[IL],?|-isystem[, ]|-iquote[, ]|-idirafter[, ])([^, ]+)|^(--include-directory)=(.+)"


def words_of(flags: Sequence[object] | None, base: str) -> list[str]:
    """Return the arguments that a compiler would get, with absolute paths. torch joins flags and runs in `base`."""
    line = " ".join(str(flag).strip() for flag in flags or ())
    try:
        words = with_response_files(shlex.split(line), base)
    except ValueError as error:
        raise Uncacheable(f"its flags cannot be split ({error})") from None
    has_syntax = _SHELL.search(line) or re.search(_SHELL_SYNTAX, re.sub(_QUOTED, "_", line))
    is_pattern = any(_matches_files(word, base) for word in words if "[" in word or "?" in word)
    if has_syntax or is_pattern or any(("*" in word and word[0] != "-") or word[0:1] == "~" for word in words):
        raise Uncacheable("its flags leave something for the shell to expand, so they do not say what is built")
    return with_absolute_paths(words, base)


def with_absolute_paths(words: Sequence[str], base: str) -> list[str]:
    """Return a compiler's arguments as they would have to be in another folder than `base`."""
    result = list[str]()
    for option, value in _parsed(words):
        if option in _FOLDER_OPTIONS:
            folder = value if "$" in value else os.path.join(base, value)
            result += [option + folder] if option in ("-I", "-L") else [option, folder]
        elif option:
            result += [option, _anchored(value, base)]
        elif value.startswith(_LITERAL):
            result.append(value)
        else:
            value = re.sub(_INNER_FOLDER, lambda match: _anchored_folder(match, base), value)
            result.append(_with_paths(value, lambda part: _anchored(part, base), result))
    return result


class Flags:
    """One list of flags from `words_of`, parsed into its folders, files, libraries and remaining text."""

    def __init__(self, words: Sequence[str]) -> None:
        self.folders: dict[str, list[str]] = {option: [] for option in (*_FOLDER_OPTIONS.values(), "-Wa,-I")}
        # Folders in forwarded flags. nvcc puts those of -Xcompiler before its own, and gcc those of -Wp after.
        self.first: dict[str, list[str]] = {option: [] for option in self.folders}
        self.last: dict[str, list[str]] = {option: [] for option in self.folders}
        self.headers: list[str] = []  # included before the source
        self.files: list[str] = []  # objects, static libraries, linker scripts, response files
        self.shared_libraries: list[str] = []  # named by their paths
        self.libraries: list[tuple[str, bool]] = []  # each name of -l, and whether a shared library will do
        text: list[str] = []
        previous = ""
        for option, word in _parsed(words):
            passed_on, value = previous in _PASSED_ON or word.startswith(_PASSED_ON), word
            folders = self.first if passed_on else self.last if previous == "-Xpreprocessor" else self.folders
            previous = word
            if option and passed_on and not os.path.exists(value):
                value, *rest = re.split(r",| +(?=-)", value)  # as in -Xcompiler -I/folder,-O3
                text += rest
                self._add_inner_folders(",".join(["", *rest]), folders)
            if option in self.folders:
                # nvcc takes a list of folders.
                named = [value] if os.path.isdir(value) else value.split(",")
                (self.folders if option == "-L" else folders)[option] += named
                text += [option + value] if is_system(value) else []
            elif option:
                self.headers.append(value)
                text.append(f"{option} {os.path.basename(value)}")
            elif value.startswith(_LITERAL):
                text.append(value)
            else:
                text.append(_with_paths(value, self._path_free, text))
                self._add_inner_folders(value, self.last if value.startswith("-Wp,") else folders)
        self.text = shlex.join(text)
        self._add_libraries(words)

    def _add_inner_folders(self, word: str, folders: dict[str, list[str]]) -> None:
        """Add the folders named in flags that are forwarded to another program, as in -Wp,-I/folder."""
        for inner, folder, _, long in re.findall(_INNER_FOLDER, word):
            option = "-Wa,-I" if word.startswith("-Wa,") else inner.rstrip(", ") or "-I"
            folders[option] += [] if option == "-L" else [folder or long]

    def _add_libraries(self, words: Sequence[str]) -> None:
        for_linker = [part for word in words for part in (word.split(",") if word.startswith("-Wl,") else [word])]
        for_linker = [word for word in for_linker if word not in ("-Wl", "-Xlinker")]
        shared, saved = True, []
        for word, following in zip(for_linker, [*for_linker[1:], ""]):
            word = re.sub(r"^--library(-path)?(=|$)", lambda match: "-L" if match[1] else "-l", word)
            if word.startswith("-l"):
                self.libraries.append((word[2:] or following, shared))
            elif word.startswith("-L"):
                self.folders["-L"].append(word[2:] or following)
            elif word in ("-Bstatic", "-dn", "-non_shared", "-Bdynamic", "-dy", "-call_shared"):
                shared = word in ("-Bdynamic", "-dy", "-call_shared")
            elif word == "--push-state":
                saved.append(shared)
            elif word == "--pop-state" and saved:
                shared = saved.pop()

    def _path_free(self, part: str) -> str:
        if part.startswith("/") and re.search(r"\.so(\.|$)", os.path.basename(part)):
            self.shared_libraries.append(part)  # it may be looked for there at run time, so the path stays
        elif part.startswith("/") and is_users_file(part):
            self.files.append(part)
            return os.path.basename(part)
        return part


def _matches_files(pattern: str, base: str) -> bool:
    import glob

    return any(glob.iglob(os.path.join(glob.escape(base), pattern)))


def with_response_files(words: Sequence[str], base: str) -> list[str]:
    """Return the words with response files expanded, because those may name files or the builder's own CPU."""
    try:
        return list(_expanded(words, base))
    except (ValueError, RecursionError) as error:
        raise Uncacheable(f"its flags cannot be split ({error})") from None


def _expanded(words: Sequence[str], base: str) -> Iterator[str]:
    for word in words:
        path = os.path.join(base, word[1:])
        if word.startswith("@") and os.path.isfile(path):
            yield from _expanded(shlex.split(os.fsdecode(read_bytes(path))), base)
        else:
            yield word


def _parsed(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (option, path) for each option that takes a path, and ("", word) for any other word."""
    options, remaining = {**_FOLDER_OPTIONS, **_HEADER_OPTIONS}, iter(words)
    for word in remaining:
        spelling = next((option for option in options if word.startswith(option)), None)
        if spelling is None or word.startswith("-include-"):
            yield "", word
        else:
            yield options[spelling], word[len(spelling) :].removeprefix("=") or next(remaining, "")


def _with_paths(word: str, change: Callable[[str], str], earlier: Sequence[str]) -> str:
    """Return the word with each part changed that may be a path, and is no name that the linker is to take as it is."""
    before = next((one.rpartition(",")[2] for one in reversed(earlier[-2:]) if one != "-Xlinker"), "")
    parts = []
    for part in re.split(r"([,=]|^@|^-T)", word):
        parts.append(part if _TAKES_NAME.fullmatch(before) else change(part))
        before = before if part in ("", ",", "=", "-Wl") else part
    return "".join(parts)


def _anchored(path: str, base: str) -> str:
    return os.path.join(base, path) if path and os.path.isfile(os.path.join(base, path)) else path


def _anchored_folder(match: re.Match[str], base: str) -> str:
    folder = match[2] or match[4]
    whole = os.path.join(base, folder)
    return match[0].removesuffix(folder) + whole if os.path.isdir(whole) else match[0]
