import os
import subprocess

import pytest

from opcache.model.shell import joined
from opcache.model.text import printable

WORDS = ["a b", "é", "a\u00a0b", "a\u3000b", "it's\t%s\\n!", "-\x1b[0m", "a\nb\n\n", os.fsdecode(b"\xff$(x)`y`"), ""]


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_any_word_reaches_a_program_as_it_was_after_being_printed_and_pasted(shell):
    printed = printable(joined(["printf", "%s\\0", *WORDS]))
    assert printed.isprintable()
    assert subprocess.check_output([shell, "-c", printed]).split(b"\0")[:-1] == list(map(os.fsencode, WORDS))


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_command_of_a_miss_works_whatever_its_paths_hold(site, encoding):
    folder = "my\u3000prøject\u00a0'\t1"
    site.write(f"{folder}/a.cpp", "")
    site.write(f"{folder}/r.toml", 'format=1\n[[extension]]\nname="a"\nsources=["${here}/a.cpp"]\n')
    flags = ("--recipe", f"./{folder}/r.toml", "--store", f"{folder}/store")
    miss = site.opcache("check", *flags, env={"PYTHONIOENCODING": encoding}, status=None)
    assert site.call("sh", "-c", f"{miss.fill_command} --dry-run --json").statuses == {"a": "planned"}
