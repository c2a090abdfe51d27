import os

import pytest

from opcache.host.programs import CXX, NINJA, NVCC, OTHER, C, is_question, role_of

HERE = os.uname().machine


@pytest.mark.parametrize(
    ("role", "names"),
    [
        (C, ["cc", "/usr/bin/gcc-12", f"{HERE}-conda-linux-gnu-cc", "clang-17"]),
        (CXX, ["c++", "g++-4.8", f"/opt/bin/{HERE}-linux-gnu-g++-12", "clang++"]),
        (NVCC, ["/usr/local/cuda/bin/nvcc"]),
        (NINJA, ["ninja", "ninja-build"]),
        (OTHER, ["hipcc", "riscv64-linux-gnu-gcc"]),
        (None, ["gcc-ar", "c++filt", "clang-format", "nvidia-smi", "my-cc", "ptxas", "gcc/python", "", "-"]),
    ],
)
def test_a_tool_is_known_by_its_name(role, names):
    assert [role_of(name) for name in names] == [role] * len(names)


def test_a_question_leaves_no_code_behind():
    questions = ["--version", "-v", "-print-file-name=libc.so", "-E a.c", "-c a.c -o /dev/null", "-xc /dev/null -c"]
    compiles = ["-v a.c", "-c a.cu", "a.o -o a.so", "-xc - -o a", "@flags", "-c -x c++ text"]
    compiles += ["-S a.c -o -", "a.c -o /dev/shm/a", "a.os -o a.so", "a.sx"]
    assert [line for line in (*questions, *compiles) if is_question(C, line.split())] == questions
    assert is_question(NINJA, ["-t", "deps"]) and not is_question(NINJA, ["-v", "-C", "out"])
