"""`native` is replaced with flags that combine with the job's own as it does."""

import subprocess

import pytest

from opcache.model.target import Target
from opcache.toolchain.parts import Compiler
from opcache.toolchain.retarget import retarget


@pytest.mark.parametrize(
    ("flags", "on"),
    [("-march=native", True), ("-mno-avx512f -march=native", False), ("-march=native -mno-avx512f", False)],
)
def test_a_flag_that_turns_an_instruction_set_off_also_turns_off_the_features_on_it(flags, on):
    compiler = Compiler("gcc", "g++", "gcc", "11.1", (), tuned=False, openmp=True)
    aimed = retarget(flags, Target("x86-64-v4"), compiler, False, ["avx512vnni"])
    macros = subprocess.check_output(["g++", *aimed.split(), "-dM", "-E", "-xc++", "/dev/null"], text=True)
    assert ("__AVX512F__" in macros, "__AVX512VNNI__" in macros) == (on, on)
