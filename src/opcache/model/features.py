"""CPU features beyond a level, and how to tell that a source depends on one.

A feature has the name of its compiler flag. A CPU is written as a level and features: `x86-64-v3+aes+nosha`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple


class Feature(NamedTuple):
    kernel: str  # its flags in /proc/cpuinfo
    level: str  # the lowest level that it can go with
    macros: str  # a pattern for the macros that a compiler defines for it
    intrinsics: str  # a pattern for the start of its intrinsics' names


class Mention(NamedTuple):
    """A feature that some code names."""

    feature: str
    tested: bool  # True if named by its macro, so the code may differ without it; False if by an intrinsic


def _x86(kernel: str, level: int, macro: str, intrinsics: str) -> Feature:
    return Feature(kernel, f"x86-64-v{level}", f"__{macro}__", intrinsics)


def _arm(kernel: str, level: str, macros: str, intrinsics: str) -> Feature:
    return Feature(kernel, level, f"__ARM_FEATURE_(?:{macros})", intrinsics)


_ANY = r"_mm\d*_(?:mask[z3]?_)?"  # any width, masked or not
_SHORT = r"_mm(?:256)?_"

X86 = {
    "adx": _x86("adx", 3, "ADX", r"_addcarryx_"),
    "aes": _x86("aes", 2, "AES", r"_mm_aes(?:enc|dec|imc|keygenassist)(?:last)?_si128"),
    "amx-bf16": _x86("amx_bf16", 4, "AMX_?BF16", r"_+tile_dpbf16ps"),
    "amx-complex": _x86("amx_complex", 4, "AMX_?COMPLEX", r"_+tile_cmm"),
    "amx-fp16": _x86("amx_fp16", 4, "AMX_?FP16", r"_+tile_dpfp16ps"),
    "amx-int8": _x86("amx_int8", 4, "AMX_?INT8", r"_+tile_dpb[su][su]d"),
    "amx-tile": _x86("amx_tile", 4, "AMX_?TILE", r"_+tile_(?:loadd|stored|stream_loadd|\w+config|zero|release)$"),
    "avx512bf16": _x86("avx512_bf16", 4, "AVX512BF16", _ANY + r"(?:cvtne\w+_[ps]bh|cvt[ps]bh_|dpbf16_)"),
    "avx512bitalg": _x86("avx512_bitalg", 4, "AVX512BITALG", _ANY + r"(?:popcnt_epi(?:8|16)|bitshuffle_)"),
    "avx512fp16": _x86(
        "avx512_fp16",
        4,
        "AVX512FP16",
        _ANY + r"(?!cvt(?:_round)?(?:ph_ps|ps_ph)$)(?:\w+_[ps]c?h(?:\d+|_mask)?$|(?:cvt|cast)\w*[ps]h\d*_|\w+si16$"
        r"|cvtsi16_)",
    ),
    "avx512ifma": _x86("avx512ifma", 4, "AVX512IFMA", _ANY + r"madd52(?:lo|hi)_epu64"),
    "avx512vbmi": _x86("avx512vbmi", 4, "AVX512VBMI", r"_mm\d*_\w*(?:permutex2?var_epi8|multishift_)"),
    "avx512vbmi2": _x86(
        "avx512_vbmi2", 4, "AVX512VBMI2", _ANY + r"(?:sh[lr]d[iv]_|(?:compress|expand)\w*_epi(?:8|16))"
    ),
    "avx512vnni": _x86("avx512_vnni", 4, "AVX512VNNI", _ANY + r"dp(?:bus|wss)ds?_epi32"),
    "avx512vp2intersect": _x86("avx512_vp2intersect", 4, "AVX512VP2INTERSECT", _ANY + r"2intersect_"),
    "avx512vpopcntdq": _x86("avx512_vpopcntdq", 4, "AVX512VPOPCNTDQ", _ANY + r"popcnt_epi(?:32|64)"),
    "avxvnni": _x86("avx_vnni", 3, "AVXVNNI", _SHORT + r"dp(?:bus|wss)ds?_(?:avx_)?epi32"),
    "cldemote": _x86("cldemote", 2, "CLDEMOTE", r"_(?:mm_)?cldemote"),
    "clflushopt": _x86("clflushopt", 2, "CLFLUSHOPT", r"_mm_clflushopt"),
    "clwb": _x86("clwb", 2, "CLWB", r"_mm_clwb"),
    "clzero": _x86("clzero", 3, "CLZERO", r"_mm_clzero"),
    "fsgsbase": _x86("fsgsbase", 2, "FSGSBASE", r"_(?:read|write)[fg]sbase_"),
    "gfni": _x86("gfni", 2, "GFNI", _ANY + r"gf2p8"),
    "movdir64b": _x86("movdir64b", 2, "MOVDIR64B", r"_movdir64b"),
    "movdiri": _x86("movdiri", 2, "MOVDIRI", r"_directstoreu_"),
    "mwaitx": _x86("mwaitx", 3, "MWAITX", r"_mm_(?:monitorx|mwaitx)"),
    "pclmul": _x86("pclmulqdq", 2, "PCLMUL", r"_mm_clmulepi64_si128"),
    "pku": _x86("pku", 3, "PKU", r"_(?:rdpkru_u32|wrpkru)"),
    "prfchw": _x86("3dnowprefetch", 2, "PRFCHW", r"_m_prefetchw"),
    "rdpid": _x86("rdpid", 2, "RDPID", r"_rdpid_"),
    "rdrnd": _x86("rdrand", 2, "RDRND", r"_rdrand\d+_step"),
    "rdseed": _x86("rdseed", 2, "RDSEED", r"_rdseed\d+_step"),
    "rtm": _x86("rtm", 3, "RTM", r"_x(?:begin|end|abort|test)$"),
    "serialize": _x86("serialize", 3, "SERIALIZE", r"_serialize$"),
    "sha": _x86("sha_ni", 2, "SHA", r"_mm_sha(?:1|256)"),
    "sse4a": _x86("sse4a", 2, "SSE4A", r"_mm_(?:(?:extracti?|inserti?)_si64|stream_s[sd])$"),
    "vaes": _x86("vaes", 3, "VAES", r"_mm(?:256|512)_aes"),
    "vpclmulqdq": _x86("vpclmulqdq", 3, "VPCLMULQDQ", r"_mm(?:256|512)_clmulepi64_"),
    "waitpkg": _x86("waitpkg", 2, "WAITPKG", r"_(?:umonitor|umwait|tpause)$"),
    "xsavec": _x86("xsavec", 2, "XSAVEC", r"_xsavec(?:64)?$"),
    "xsaveopt": _x86("xsaveopt", 2, "XSAVEOPT", r"_xsaveopt(?:64)?$"),
}

ARM = {
    "aes": _arm("aes pmull", "aarch64", "AES|CRYPTO", r"vaes(?:[ed]|i?mc)q_u8|vmull(?:_high)?_p64"),
    "bf16": _arm("bf16", "armv8.2a", r"(?:SVE_)?BF16\w*", r"s?vbf(?:dot|mmla|mlal)|s?vcvt\w*_bf16"),
    "crc": _arm("crc32", "aarch64", "CRC32", r"__crc32c?[bhwd]$"),
    "dotprod": _arm("asimddp", "armv8.2a", "DOTPROD", r"vdotq?_(?:laneq?_)?[su]32"),
    "fp16": _arm(
        "fphp asimdhp", "armv8.2a", r"FP16_\w+_ARITHMETIC", r"v(?:add|sub|mul|div|fm[as]|max|min|sqrt|neg|abs)\w*_f16$"
    ),
    "fp16fml": _arm("asimdfhm", "armv8.2a", "FP16_FML", r"vfml[as]lq?_\w+_f16"),
    "i8mm": _arm("i8mm", "armv8.2a", "(?:SVE_)?MATMUL_INT8", r"s?v(?:us)?mmla|s?v(?:us|su)dot"),
    "rng": _arm("rng", "armv8.4a", "RNG", r"__rndr(?:rs)?$"),
    "sha2": _arm("sha1 sha2", "aarch64", "SHA2|CRYPTO", r"vsha(?:1|256)\w+_u32"),
    "sha3": _arm("sha3 sha512", "armv8.2a", "SHA3|SHA512", r"vsha512\w+_u64|v(?:eor3|rax1|xar|bcax)q_"),
    "sm4": _arm("sm3 sm4", "armv8.2a", "SM3|SM4", r"vsm[34]\w+_u32"),
    "sve": _arm("sve", "armv8.2a", r"SVE\w*", r"sv(?:ptrue|whilel[te])_b|svcnt[bhwd]$|svbool_t"),
    "sve2": _arm("sve2", "armv8.5a", r"SVE2\w*", r"sv(?:match|histcnt|whilege|whilegt|eor3|bcax)(?:_|$)"),
    "sve2-aes": _arm("sveaes svepmull", "armv9.0a", "SVE2_AES", r"svaes"),
    "sve2-bitperm": _arm("svebitperm", "armv9.0a", "SVE2_BITPERM", r"svb(?:dep|ext|grp)(?:_|$)"),
    "sve2-sha3": _arm("svesha3", "armv9.0a", "SVE2_SHA3", r"svrax1"),
    "sve2-sm4": _arm("svesm4", "armv9.0a", "SVE2_SM4", r"svsm4"),
}

# The features that each Arm level adds. A compiler turns them on with the level.
ARM_LEVELS = {
    "armv8.1a": "crc",
    "armv8.4a": "dotprod",
    "armv8.6a": "bf16 i8mm",
    "armv9.0a": "fp16 sve sve2",
    "armv9.2a": "bf16 i8mm",
}

# The features that a compiler turns on with another, or that it demands beside it.
COMPANIONS = {
    "amx-bf16": "amx-tile",
    "amx-complex": "amx-tile",
    "amx-fp16": "amx-tile",
    "amx-int8": "amx-tile",
    "fp16fml": "fp16",
    "sha3": "sha2",
    "sve": "fp16",
    "sve2": "sve fp16",
    "sve2-aes": "aes",
    "sve2-sha3": "sha3 sha2",
    "sve2-sm4": "sm4",
    "vaes": "aes",
    "vpclmulqdq": "pclmul",
}

# Patterns for words that could be a macro or an intrinsic. Each starts with a literal, so a file is searched quickly.
_WORDS = {True: rb"_(?<!\w_)\w{4,}", False: rb"_(?<!\w_)_\w{4,}|v(?<!\wv)\w{4,}|sv(?<!\wsv)\w{3,}"}


def features_beside(level: str) -> dict[str, Feature]:
    """Return the features of this level's architecture."""
    return X86 if level.startswith("x86") else ARM if level.startswith(("arm", "aarch64")) else {}


def with_companions(names: Iterable[str]) -> set[str]:
    return {one for name in names for one in (name, *COMPANIONS.get(name, "").split())}


def mentions_in(text: bytes, level: str) -> set[Mention]:
    """Return the features of this level's architecture whose macros or intrinsics the text names."""
    anything, each = _patterns(level)
    words = filter(anything.match, map(bytes.decode, set(re.findall(_WORDS[level.startswith("x86")], text))))
    return {mention for word in words for mention, pattern in each.items() if pattern.match(word)}


@cache
def _patterns(level: str) -> tuple[re.Pattern[str], dict[Mention, re.Pattern[str]]]:
    """Return a pattern for any mention, and one for each."""
    each = {}
    for name, feature in features_beside(level).items():
        each.update({Mention(name, True): f"{feature.macros}$", Mention(name, False): feature.intrinsics})
    return re.compile("|".join(each.values())), {mention: re.compile(text) for mention, text in each.items()}
