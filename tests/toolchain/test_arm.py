"""Builds for Arm, with Debian's cross compilers, run under qemu. Nothing here runs on an Arm CPU."""

import shutil

import pytest
from samples import request

from opcache.builder.features import Features
from opcache.host import features
from opcache.model.features import ARM, mentions_in
from opcache.model.target import Target
from opcache.toolchain.march import cpu_flags
from opcache.toolchain.parts import Compiler, Toolchain
from opcache.toolchain.retarget import retarget

SOURCE = """
#if defined(__SVE__) && defined(__ARM_FEATURE_SVE)
#include <arm_sve.h>
int main() { return svcntb(); }
#else
int main() { return 1; }
#endif
"""
FLAGS_OF_DEEPSPEED = """
    import re
    from opcache.adapters.deepspeed import build, request
    from opcache.host import cpu
    from opcache.model.target import Target
    wanted = request.request_for({"name": "cpu_adam", "accelerator": "cpu"}, None)
    build.prepare(wanted.spec)
    cpu.machine, found = lambda: "aarch64", {}
    for described in sys.argv[1:]:
        os.mkdir(described)
        commands = build.commands(wanted, Target(described), os.path.abspath(described))
        found[described] = [re.findall("-D__(SVE|NEON)__", commands.compiles[0].command), commands.tested]
    result(found)
"""


def cross(version):
    cxx = shutil.which(f"aarch64-linux-gnu-g++-{version}")
    if not (cxx and shutil.which("qemu-aarch64")):
        pytest.skip(f"needs g++-{version}-aarch64-linux-gnu and qemu-user")
    return Compiler(cxx, cxx, "gcc", f"{version}.2", (), False, True)


@pytest.mark.parametrize(
    ("version", "described", "march", "chosen", "status"),
    [
        (12, "armv9.0a", "-march=armv9-a", {}, 32),
        (11, "armv9.0a", "-march=armv8.5-a+fp16+sve+sve2", {}, 32),
        (11, "armv8.4a+sve", "-march=armv8.4-a+fp16+sve", {"fp16": True, "sve": True}, 32),
        (11, "armv8.2a", "-march=armv8.2-a", {"sve": False}, 1),
    ],
)
def test_native_code_is_built_with_sve_where_the_cpu_has_it(site, version, described, march, chosen, status):
    compiler, wanted = cross(version), request()._replace(paths={"a.cpp": str(site.write("a.cpp", SOURCE))})
    assert Features(wanted, described, Toolchain("", compiler)).chosen() == chosen
    on = [name for name in chosen if chosen[name]]
    command = retarget(f"{compiler.cxx} -march=native -D__SVE__ -static a.cpp", Target(described), compiler, False, on)
    assert march in command.split()
    site.call("sh", "-c", command)
    site.call("qemu-aarch64", "-cpu", "neoverse-n1" if status == 1 else "max,sve256=on", "a.out", status=status)


def test_deepspeed_picks_sve_for_a_cpu_that_has_it(site):
    site.script(FLAGS_OF_DEEPSPEED)
    found = site.call("python", "job.py", "armv9.0a", "armv8.4a+sve", "armv8.2a").result
    sve, neon = [["SVE"], ["sve"]], [["NEON"], ["sve"]]
    assert found == {"armv9.0a": sve, "armv8.4a+sve": sve, "armv8.2a": neon}


def test_the_features_of_each_level_and_flag_are_the_compilers(site):
    def defined(level, *names):
        flags = cpu_flags(level, names, compiler)
        macros = site.call(compiler.cxx, *flags, "-E", "-dM", "-x", "c++", "/dev/null").out
        return {name for name, _ in mentions_in(macros.encode(), level)}

    compiler = cross(12)
    for level in ("aarch64", "armv8.2a", "armv8.4a", "armv8.6a", "armv9.0a"):
        assert defined(level) - {"fp16fml"} == features.in_level(level)
    for name, feature in ARM.items():
        assert name in defined(feature.level, name)
