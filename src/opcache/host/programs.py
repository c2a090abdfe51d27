"""Tell from its name and arguments whether a program compiles. This is asked of every process that a job starts."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

# What a tool is, whatever it is called. OTHER is a compiler whose runs are counted, and never cached.
C, CXX, NVCC, NINJA, OTHER = "cc", "c++", "nvcc", "ninja", "other"
LAUNCHERS = ("ccache", "sccache", "distcc", "icecc")
STAND_IN_MARK = "stand-in-for"  # a file in a CUDA home that opcache offers; it holds the path of the real one, if any

SOURCES = (".c", ".cc", ".cp", ".cpp", ".cxx", ".c++", ".C", ".CPP", ".cu", ".S", ".i", ".ii")
LINKED = (".o", ".a", ".obj")
# A compiler takes these too, but what it reads for them cannot be audited, or its output fits only that compiler.
OTHER_INPUTS = tuple(
    ".s .sx .ptx .cubin .fatbin .hip .cl .ll .bc .cppm .ixx .m .mm .M .d .go .h .hh .hpp .hxx .H .tcc .cuh .f .for "
    ".ftn .fpp .f90 .f95 .f03 .f08 .F .FOR .FTN .FPP .F90 .F95 .F03 .F08".split()
)
STDIN = ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")
# The options whose value may be the next word.
WITH_VALUE = frozenset(
    "-o -x -I -L -l -D -U -B -T -e -u -z -t -include -imacros -include-pch -isystem -iquote -idirafter -isysroot -MF "
    "-MT -MQ -Xlinker -Xassembler -Xpreprocessor -Xclang -Xcompiler -Xptxas -Xcudafe -Xnvlink -Xfatbin -ccbin -arch "
    "-code -gencode -std -rdc -cudart -optf -odir -target --param --sysroot --output-file --x --include-path "
    "--library-path --library --system-include --pre-include --define-macro --undefine-macro --compiler-options "
    "--linker-options --ptxas-options --compiler-bindir --dependency-output --dependency-target-name --generate-code "
    "--gpu-architecture --gpu-code --options-file --threads --std --cudart".split()
)

_ROLES = {"cc": C, "gcc": C, "clang": C, "c++": CXX, "g++": CXX, "clang++": CXX, "nvcc": NVCC, "ninja": NINJA}
_ROLES.update({"ninja-build": NINJA, **dict.fromkeys(("hipcc", "nvc++", "icx", "icpx", "amdclang++"), OTHER)})
_NO_CODE = frozenset(
    "-E -M -MM -### -fsyntax-only -dryrun --dryrun --preprocess --generate-dependencies --version -V --help "
    "--help=target".split()
)


def role_of(program: str) -> "str | None":
    """Return the role of a tool such as `/usr/bin/g++-12` or `x86_64-conda-linux-gnu-cc`, or None for anything else."""
    name = program.rpartition("/")[2]
    if name in _ROLES:
        return _ROLES[name]
    stem, _, version = name.rpartition("-")
    triplet, _, last = (stem if version.replace(".", "").isdigit() else name).rpartition("-")
    if last not in _ROLES or (triplet and "-linux" not in triplet):
        return None
    is_native = not triplet or triplet.partition("-")[0] == os.uname().machine
    return _ROLES[last] if is_native else OTHER


def without_launcher(words: "Sequence[str]") -> "Sequence[str]":
    """Return a command without a ccache or the like before its compiler."""
    has_launcher = len(words) > 1 and words[0].rpartition("/")[2] in LAUNCHERS and role_of(words[1])
    return words[1:] if has_launcher else words


def operands(arguments: "Sequence[str]") -> "list[int]":
    """Return the places of a compiler's arguments that are neither options nor their values."""
    places, is_value = [], False
    for place, word in enumerate(arguments):
        if not is_value and (word == "-" or not word.startswith("-")):
            places.append(place)
        is_value = not is_value and word in WITH_VALUE
    return places


def is_question(role: str, arguments: "Sequence[str]") -> bool:
    """Return True if a run leaves no code behind, as with `--version`, or a test of a flag that writes to /dev/null."""
    if role == NINJA:
        return any(word in ("--version", "-h", "--help", "-n") or word.startswith("-t") for word in arguments)
    if not _NO_CODE.isdisjoint(arguments) or ("-o", os.devnull) in zip(arguments, arguments[1:]):
        return True
    takes_any = any(word.startswith(("-x", "--x")) or word in ("-o", "-c", "-shared") for word in arguments)
    inputs = [word for place in operands(arguments) if (word := arguments[place]) != os.devnull]
    return not any(takes_any or word[:1] == "@" or word.endswith(SOURCES + LINKED + OTHER_INPUTS) for word in inputs)


def is_stand_in(home: str) -> bool:
    """Return True for a folder of tools that opcache has offered to a job."""
    return os.path.exists(f"{home}/{STAND_IN_MARK}")


def real_home(home: str) -> str:
    """Return the home itself, or if opcache has offered it to the job, the one that it stands in for, if any."""
    if not is_stand_in(home):
        return home
    with open(f"{home}/{STAND_IN_MARK}", "rb") as mark:
        return os.fsdecode(mark.read())
