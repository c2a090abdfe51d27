"""opcache reads a ninja file as ninja does."""

import random
import shlex
import subprocess

import pytest
from harness import BIN

from opcache.model.errors import Uncacheable
from opcache.native import ninja

TEXTS = ["a", "$x", "${y}", "$x.$y", "$$x", "b$ c", "$:", "$\n    d", "'q'", "#", "$unset", "é", "-x=$x-y"]
NAMES = ["p", "q$ r", "s$:t", "./u", "v/../w", "$x", "k$$", "it's"]


def generated(chance, folder):
    def text(*more):
        return " ".join(chance.choices([*TEXTS, *more], k=chance.randint(1, 4)))

    lines, outputs = ["x = one", "# a comment $", "pool some\n  depth = 1"], ["source"]
    for number in range(3):
        lines += [f"rule r{number}\n  command = c{number} {text('$in', '$out', '$depfile')} $out"]
        lines += [f"  depfile = {text('$out')}"] * chance.randint(0, 1)
    lines += ["y = top"]
    for number in range(8):
        output = f"{chance.choice(NAMES)}.{number}"
        inputs = " ".join(f"{chance.choice(['', '', '| ', '|| '])}{one}" for one in chance.sample(outputs, 1))
        edge = f"build {output}{chance.choice(['', f' | extra{number}'])}: {chance.choice(['r0', 'r1', 'r2', 'phony'])}"
        edge += f" source {inputs}" + chance.choice(["", f"\n  y = {text()}", "\n  # inside\n  y = $y $x"])
        if way := chance.choice([None, None, "include", "subninja"]):
            (folder / f"{number}.ninja").write_text(f"y = {text()}\n{edge}\n")
        lines += [f"{way} {number}.ninja" if way else edge, chance.choice(["", f"y = {text()}"])]
        outputs.append(output)
    lines += [f"default {' '.join(chance.sample(outputs[1:], 2))}"] * chance.randint(0, 1)
    (folder / "build.ninja").write_bytes(
        ("\n".join(lines) + "\n").replace("\n", chance.choice(["\n", "\r\n"])).encode()
    )


@pytest.mark.parametrize("seed", range(40))
def test_the_commands_are_those_that_ninja_lists(tmp_path, seed):
    generated(random.Random(seed), tmp_path)
    listed = subprocess.check_output([BIN / "ninja", "-t", "commands"], cwd=tmp_path, text=True).splitlines()
    run = ninja.run_of(["-v", "-j", "2", "-C", tmp_path.name], str(tmp_path.parent))
    assert sorted(shlex.split(edge.command) for edge in run.edges) == sorted(map(shlex.split, listed))
    for place, edge in enumerate(run.edges):
        assert not any(set(later.outputs) & set(edge.inputs) for later in run.edges[place:])


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("build a: unknown b", "no rule"),
        ("rule r\n  command = x\nbuild a: r b\nbuild b: r a\ndefault a", "cycle"),
        ("include build.ninja", "more than 100 files"),
        ("a = 0123456789\n" + "a = $a$a$a$a\n" * 40, "grows to more than"),
        ("rule r\n  command = $command\nbuild a: r", "recursion"),
        ("nonsense here", "nonsense"),
    ],
)
def test_a_file_that_cannot_be_followed_is_declined(tmp_path, text, told):
    (tmp_path / "build.ninja").write_text(f"{text}\n")
    with pytest.raises(Uncacheable, match=told) as raised:
        ninja.run_of([], str(tmp_path))
    assert raised.value.cause == "ninja-file"
