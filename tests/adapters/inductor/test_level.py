"""The CPUs that no test machine need have. torch's own classes choose the ISA, from what the CPU is said to offer."""

import pytest

from opcache.adapters.inductor import level
from opcache.host import cpu, features

AMX = "avx512_vnni avx512_bf16 amx_tile amx_bf16 amx_int8"
PICK = """
    import torch
    from opcache.host import cpu
    flags = {*cpu.features_of("x86-64-v4"), *os.environ["FLAGS"].split()}
    cpu.features = lambda: frozenset(flags)
    cpu.levels.cache_clear()
    has = dict(avx2="avx2", avx512="avx512f", vnni="avx512_vnni", avx512_bf16="avx512_bf16", amx_tile="amx_tile")
    for owner in (torch.cpu, torch._C._cpu):
        owner._init_amx, owner._is_amx_fp16_supported = lambda: True, lambda: False
        for name, flag in has.items():
            setattr(owner, f"_is_{name}_supported", lambda flag=flag: flag in flags)
    from torch._inductor import cpu_vec_isa
    from opcache.adapters.inductor import level
    from opcache.adapters.inductor.compiler import _for_compiler
    from opcache.loader.cache import current_cache
    fields, compiler = level.fields(), current_cache({}).toolchain(None).compiler
    given = ["-march=native", *cpu_vec_isa.pick_vec_isa().build_arch_flags().split()]
    words = _for_compiler(given, fields["cpu"], compiler)
    result([fields["cpu"], fields["vector ISA"], words])
"""


@pytest.mark.inductor
@pytest.mark.parametrize(
    ("flags", "named", "march", "isa", "has", "lacks"),
    [
        (AMX, None, "x86-64-v4", "amx_tile (512", {"-mamx-tile", "-mavx512bf16"}, {"-mamx-fp16"}),
        ("", None, "x86-64-v4", "avx512 (512", {"-mavx512f"}, {"-mamx-tile", "-mavx512bf16", "-mavx512vnni"}),
        (AMX, "x86-64-v4+noamx-tile", "x86-64-v4", "avx512", {"-mavx512bf16"}, {"-mamx-tile", "-mamx-bf16"}),
        (AMX, "x86-64-v3", "x86-64-v3", "avx2 (256", {"-mavx2"}, {"-mavx512f", "-mavx512bf16", "-mamx-tile"}),
        (AMX, "x86-64-v2", "x86-64-v2", "none", set(), {"-mavx2", "-mavx512f"}),
    ],
)
def test_a_level_sets_march_the_isa_and_the_key_together(site, flags, named, march, isa, has, lacks):
    site.script(PICK)
    key, picked, words = site.run(env={"FLAGS": flags, "OPCACHE_RECORDING_CPU": named}).result
    assert (key.partition("+")[0], words[0], isa in picked) == (march, f"-march={march}", True)
    assert ("+amx-tile" in key) == ("amx_tile" in picked) == ("-mamx-tile" in has)
    assert has <= set(words)
    assert lacks.isdisjoint(words)


@pytest.fixture
def with_amx(monkeypatch):
    monkeypatch.setattr(cpu, "features", lambda: frozenset([*cpu.features_of("x86-64-v4"), *AMX.split()]))
    monkeypatch.setattr(cpu, "levels", lambda: tuple(cpu.X86_LEVELS))
    level._exact.cache_clear()
    yield
    level._exact.cache_clear()


def test_a_job_that_is_held_to_avx2_shares_the_builds_of_a_cpu_with_no_more(with_amx):
    assert level.current(with_avx2=True) == "x86-64-v3"
    own = level.current(with_avx2=False)
    assert own == "x86-64-v4+amx-bf16+noamx-fp16+amx-int8+amx-tile+avx512bf16+avx512vnni"
    assert features.can_run(own)
    assert not features.can_run("x86-64-v4+amx-fp16")
    assert level.is_meant_by("x86-64-v4", own)
    assert not level.is_meant_by("x86-64-v4+noamx-tile", own)
    assert not level.is_meant_by("x86-64-v3", own)
