"""Rewrite upstream's command lines, so that the code depends on the target and not on the machine that builds it."""

from __future__ import annotations

import re
from collections.abc import Collection

from opcache.host import cpu
from opcache.model.target import Target, level_of, split_gpus
from opcache.toolchain.march import cpu_flags
from opcache.toolchain.parts import Compiler

_NATIVE_CPU = re.compile(r"-m(?:arch|cpu)=native\b((?:\+[\w-]+)*)")
_FEATURE_FLAG = re.compile(r"(?<![\w/.-])-m(?:no-)?(?:avx|s?sse|aes|pclmul|fma|f16c|xsave|amx)[\w.-]*")
_NATIVE_GPU = re.compile(r"(?<![\w-])(?:-arch|--gpu-architecture|--offload-arch|--amdgpu-target)[= ]native\b")
_NAMES_GPU = re.compile(r"(?<![\w-])--?(gencode|generate-code|arch|gpu-architecture|offload-arch|amdgpu-target)\b")


def depends_on_cpu(text: str) -> bool:
    return _NATIVE_CPU.search(text) is not None


def retarget(text: str, target: Target, compiler: Compiler, nvcc: bool, features: Collection[str] = ()) -> str:
    """Replace each `native` in a command line, or a variable's flags, with the target's level and these features."""

    def flags(native: re.Match[str]) -> str:
        # As with `native`, a later -march undoes the features, and so does a -mno- flag wherever it stands.
        kept = [name for name in features if not re.search(rf"-mno-{name}(?![\w-])", text)]
        kept = [] if re.search(r"-march=(?!native)", text[native.end() :]) else kept
        march, *rest = cpu_flags(level_of(target.cpu or cpu.levels()[0]), kept, compiler)
        # An earlier -mno-avx512f outranks `native`, so it must outrank the features that build on it too.
        earlier = _FEATURE_FLAG.findall(text, 0, native.start())
        rest += earlier if kept and any(flag.startswith("-mno-") for flag in earlier) else []
        # nvcc hands these to the host compiler as one comma-separated argument.
        return ("," if nvcc else " ").join([march + native[1], *rest])

    text = _NATIVE_CPU.sub(flags, text.replace("-mtune=native", "-mtune=generic"))
    return _NATIVE_GPU.sub(lambda _: _gpu_flags(target, nvcc), text)


def complete(command: str, output: str, target: Target, compiler: Compiler, device: bool, nvcc: bool) -> str:
    """Add flags so that a compile command leaves no target to the compiler's defaults, and lists all that it reads."""
    command = command.replace(
        " -MMD ", " -MD ", 1
    )  # -MMD omits what a system header includes, even if it is the user's
    if f" -MF {output}.d " not in command:
        command += f" -MD -MF {output}.d"
    if device and not _NAMES_GPU.search(command):
        # torch names no GPU if any flag contains "arch", be it -march or -I/home/research.
        if nvcc and target.gpu and target.gpu[-1].isdigit():  # nvcc's default has PTX too, which a newer GPU needs
            command += " -gencode=arch=compute_{0},code=compute_{0}".format(split_gpus(target.gpu)[-1].replace(".", ""))
        command += " " + _gpu_flags(target, nvcc)
    if compiler.tuned and "-march=" not in command and (nvcc or not device):
        command += " -Xcompiler -march=x86-64" if nvcc else " -march=x86-64"
    return command


def _gpu_flags(target: Target, nvcc: bool) -> str:
    gpus = [gpu.replace(".", "") for gpu in split_gpus(target.gpu)]
    return " ".join(f"-gencode=arch=compute_{gpu},code=sm_{gpu}" if nvcc else f"--offload-arch={gpu}" for gpu in gpus)
