"""Classify a diagnostic by the lines around it, since the same words can come from a build, a probe or a dataset."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import takewhile

from opcache.diagnose.logs.scanning import Spot

_RANK = re.compile(r"\[(?:[Rr]ank ?|default|\d+,(?=\d+\]<std))(\d+)\]|^ *(\d{1,5}): ")
# The host name that pdsh puts before a line. It must have a digit, which tells it from a tool's name.
_HOST = re.compile(r"(?!(?:collect2|cc1\w*|\S*(?:gcc|\+\+|clang|ld|python)[\d.-]*):)([a-z\d][\w.-]*\d[\w-]*): ")
_FRAME = re.compile(r'File "?[^"\s]+"?,? line \d+|\.py:\d+ in \S|^\W*File \S+\.py:\d+, in ')
_BUILD_FRAME = re.compile(
    r"cpp_extension\.py|file_baton\.py|op_builder/|triton/matmul_ext\.py"
    r"|triton/(runtime/(cache|build)|compiler/|backends/\w+/|common/build)|_inductor/(codecache|runtime/cache_dir)"
)
_BUILT_FILE = re.compile(
    r"torch_extensions|/\.triton\b|triton[/_-]cache|torchinductor_|deepspeed/ops/\S+\.so|(cuda|hip)_utils[\w.-]*\.so"
    r"|__triton_launcher|\b(cpu_(adam|adagrad|lion)|fused_(adam|lamb|lion)|async_io|op)\.so"
)
_STEP_BEGINS = re.compile(r"\bFAILED: (\[code=\d+\] )?\S+\.(o|so)\b")
_STEP_ENDS = re.compile(r"ninja: build stopped|Traceback \(most recent|\[\d+/\d+\] \S")
_TOOL_FAILED = re.compile(
    r"ninja: build stopped|CalledProcessError: Command \W*\S*(cc|\+\+|clang)|error: command \S+ failed|CppCompileError"
)
# Something that a job prints only if the tool before it was a probe, or another tool's turn.
_WENT_ON = re.compile(
    r"\[INFO\]|\[WARNING\]|Running training|PyTorch extensions root|Emitting ninja|Building extension|FAILED: "
)
_SOURCE = re.compile(r"\braise [\w.]+\(|\bassert |\bf[\"']|│ +\d+ │")
_WARNING = re.compile(r"WARN|Warning\b|\bwarning\b|dlerror|Could not load|\bW\d{4} \d|passed over /")


def rank_of(line: str) -> int | None:
    found = _RANK.search(line[:200])
    return int(found[1] or found[2]) if found else None


def host_of(line: str) -> str | None:
    found = _HOST.match(line[:80])
    return found[1] if found else None


def building_rank(spot: Spot) -> int | None:
    """Return the rank that next reports a failed build. It ran the compiler, whose own lines name no rank."""
    reports = (line for line in spot.after if re.search("CalledProcessError|Error building extension", line))
    return next(map(rank_of, reports), None)


def is_source(lead: str) -> bool:
    """Return True if a message is only in code that a traceback quotes. `lead` is the text before the message."""
    return _SOURCE.search(lead[-200:]) is not None


def is_warning(spot: Spot, lead: str) -> bool:
    """Return True if the line is a warning, and not an error from a logger that calls all of stderr warnings."""
    passed_on = "WARN" in lead and "Error: " in spot.plain and any("WARN" in frame for frame in _frames(spot) or ())
    return _WARNING.search(lead[-300:]) is not None and not passed_on


def is_followed_by_silence(spot: Spot) -> bool:
    """Return True if nothing follows but other ranks that get as far, and messages about the job's end."""
    lines = takewhile(lambda line: line.strip(" >") and "```" not in line, spot.after)
    return all(
        re.search(r"extensions root|INFO|[Ww]arn|WARN|srun|slurm|\^C|Terminated|(?i:cancel|kill|limit)", line)
        for line in lines
    )


def in_failed_step(spot: Spot) -> bool:
    """Return True if the line is after ninja's `FAILED:`, or just before the report that a tool has failed."""
    above = next((line for line in _own(spot, above=True) if _STEP_BEGINS.search(line) or _STEP_ENDS.search(line)), "")
    if _STEP_BEGINS.search(above):
        return True
    for line in _own(spot, above=False)[:150]:
        if _TOOL_FAILED.search(line):
            return True
        if _WENT_ON.search(line):
            return False
    return False


def in_build(spot: Spot) -> bool | None:
    """Return whether the line concerns a JIT build's files, or None if neither a path nor a traceback tells."""
    frames = _frames(spot)
    if frames is not None and _is_ignored(spot):
        return False
    if _BUILT_FILE.search(spot.plain):
        return True
    if frames is None or "Error" not in spot.plain:
        return False if "/" in spot.plain.partition("required by")[2] or _names_other_file(spot.plain) else None
    return any(map(_BUILD_FRAME.search, frames)) if frames else None


def in_op_call(spot: Spot) -> bool:
    """Return True if any of the traceback's last frames is in an op. CUDA reports an error a call or two late."""
    return any(re.search(r"deepspeed/ops/|torch_extensions", frame) for frame in (_frames(spot) or ())[:4])


def _names_other_file(line: str) -> bool:
    return re.search(r"site-packages/\S+\.so: ", line) is not None


def _frames(spot: Spot) -> list[str] | None:
    """Return the frames of the traceback that the line ends, innermost first, or None if it ends none."""
    lines = _traceback(spot)
    return [line for line in lines if _FRAME.search(line)] if any(map(_FRAME.search, lines[:30])) else None


def _traceback(spot: Spot) -> list[str]:
    return list(takewhile(lambda line: "Traceback (most recent" not in line, _own(spot, above=True)))


def _is_ignored(spot: Spot) -> bool:
    above = _own(spot, above=True)[len(_traceback(spot)) + 1 :]
    return bool(above) and "atexit" in above[0]


@lru_cache(maxsize=4)
def _own(spot: Spot, above: bool) -> list[str]:
    """Return the lines above or below, without those of other ranks and hosts."""
    lines, rank, host = spot.before if above else spot.after, rank_of(spot.plain), host_of(spot.plain)
    lines = lines if rank is None else [line for line in lines if rank_of(line) in (rank, None)]
    return lines if host is None else [line for line in lines if host_of(line) in (host, None)]
