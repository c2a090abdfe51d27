"""Answer a run of a tool that makes nothing, such as `nvcc --version`: as in the recording, or from the real tool."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from typing import TYPE_CHECKING

from opcache.host.memo import read_bytes
from opcache.host.programs import NINJA, operands, role_of
from opcache.model.errors import CacheMiss
from opcache.model.request import digest_of
from opcache.native.answers import Answer, Answers, question_of
from opcache.native.runs import SEARCHED

if TYPE_CHECKING:
    from opcache.loader.watch.call import Call
    from opcache.loader.watch.gate import Gate

_MOST_BYTES = 2**18  # of an answer that is kept
_FORCED_HEADER = ("-include", "-imacros", "--pre-include")
_HEADER_FOLDER = ("-I", "-isystem", "-idirafter", "--include-path", "--system-include")


def answer(call: Call, gate: Gate) -> int:
    words = _path_free(call)
    found = gate.recorded_answer(call.program, words) if words is not None else None
    if found is None:
        proved = gate.proved(call.name, call.real)
        program = proved.program if proved else call.real
        if program is None:
            question = question_of(call.program, call.arguments)
            gate.cache.summary.remark(
                question, text := f"no recording has the answer to `{question}`, and this node lacks {call.name}"
            )
            raise CacheMiss(text)
        if words is None or not gate.cache.is_recording:
            gate.cache.summary.leave()
            call.pass_on(program)
        ran = subprocess.run(
            call.command(program),
            input=b"" if call.stdin_place is None else call.stdin,
            env={**call.environment, "OPCACHE_DISABLE": "1"},
            capture_output=True,
            timeout=gate.cache.settings.build_timeout,
            check=False,
        )
        found = Answer(
            ran.returncode if ran.returncode >= 0 else 128 - ran.returncode,
            os.fsdecode(ran.stdout),
            os.fsdecode(ran.stderr),
        )
        if ran.returncode >= 0 and len(ran.stdout + ran.stderr) <= _MOST_BYTES:
            gate.tell(Answers([call.name], {question_of(call.program, words): found}))
    for stream, text in ((sys.stdout, found.out), (sys.stderr, found.err)):
        if stream:
            stream.buffer.write(os.fsencode(text))
    return found.status


def _path_free(call: Call) -> list[str] | None:
    """Return the arguments with a digest for each input, or None if the answer rests on this node or on other files."""
    words = list(call.arguments)
    if role_of(call.program) == NINJA:
        return words if words in (["--version"], ["-h"], ["--help"]) else None
    outputs = [
        value for option, value in zip(words, words[1:]) if option in ("-o", "-MF") and value not in ("-", os.devnull)
    ]
    if outputs or any("native" in word or word.startswith((*_FORCED_HEADER, "@")) for word in words):
        return None
    for place in operands(words):
        if place != call.stdin_place and (words[place] == os.devnull or not os.path.exists(words[place])):
            continue
        prints_name = not {"-fsyntax-only", "-o"}.intersection(words) or "-E" in words
        if place != call.stdin_place and (prints_name or not os.path.isfile(words[place])):
            return None
        text = call.stdin if place == call.stdin_place else read_bytes(words[place])
        if _may_include_users(text, call):
            return None
        words[place] = f"<{digest_of(text)[:16]}>"
    return words


def _may_include_users(text: bytes, call: Call) -> bool:
    """Return False only if all the headers that the text names are the toolchain's own."""
    has_folders = any(word.startswith(_HEADER_FOLDER) for word in call.arguments)
    has_folders |= any(call.environment.get(name) for name in SEARCHED if name != "LIBRARY_PATH")
    named = re.findall(rb"(?:#\s*include\w*|__has_include\w*\s*\()\s*(..)", text)
    return any(has_folders or not re.fullmatch(rb"<\w", start) for start in named)
