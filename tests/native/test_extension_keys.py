"""What is in an extension's key, and what is not."""

import os
import random
import shutil
import subprocess

import pytest
from harness import cuda_toolkit, package_folder

from opcache.adapters.torch.request import request_for, spec_of
from opcache.host.memo import read_bytes
from opcache.model.errors import Uncacheable
from opcache.model.links import relinked
from opcache.native import directives, trees
from opcache.native.folders import is_toolkit, is_toolkits


def request(folder, **arguments):
    """`@` in an argument stands for the folder."""
    usual = dict.fromkeys(["extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths", "with_cuda"])
    usual.update(name="ext", sources=["@/main.cpp"], is_standalone=False, build_directory=str(folder))
    placed = {
        name: [item.replace("@", str(folder)) for item in value] if isinstance(value, list) else value
        for name, value in {**usual, **arguments}.items()
    }
    return request_for(spec_of(placed), None)


CASES = {
    "beside": ('#include "x.h"', {}, "x.h"),
    "through a parent": ('#include "inc/../x.h"', {}, "x.h"),
    "spaced": ("  #  include /* why */ <x.h>", {"extra_include_paths": ["@/inc"]}, "inc/x.h"),
    "continued": ('#inc\\\nlude "x.h"', {}, "x.h"),
    "after a mark": ('\ufeff#include "x.h"\r\n', {}, "x.h"),
    "after a string": ('auto s = "/*";\n#include "x.h"\n/* */', {}, "x.h"),
    "conditional": ('#if 0\n#include "x.h"\n#endif', {}, "x.h"),
    "tested for": ('#if __has_include("x.h")\n#endif', {}, "x.h"),
    "embedded": ('asm(".incbin \\"table.bin\\"");', {}, "table.bin"),
    "computed": ("#include HEADER", {"extra_include_paths": ["@/inc"]}, "inc/deep/x.h"),
    "-I": ("#include <x.h>", {"extra_cflags": ["-O2 -I @/inc"]}, "inc/x.h"),
    "relative -I": ("#include <x.h>", {"extra_cflags": ["-Iinc"]}, "inc/x.h"),
    "-isystem": ("#include <x.h>", {"extra_cflags": ["-isystem", "@/inc"]}, "inc/x.h"),
    "-iquote": ('#include "x.h"', {"extra_cflags": ["-iquote@/inc"]}, "inc/x.h"),
    "-include": ("", {"extra_cflags": ["-include", "@/x.h"]}, "x.h"),
    "shadowing torch's": ("", {"extra_include_paths": ["@/inc"]}, "inc/pybind11/cast.h"),
    "for nvcc": ("#include <x.h>", {"sources": ["@/main.cu"], "extra_cuda_cflags": ["-I@/inc"]}, "inc/x.h"),
    "object": ("", {"extra_ldflags": ["@/more.o"]}, "more.o"),
    "static library": ("", {"extra_ldflags": ["-L@/inc", "-lmore"]}, "inc/libmore.a"),
    "-l apart": ("", {"extra_ldflags": ["-L", "@/inc", "-l", "more"]}, "inc/libmore.a"),
    "-l for the linker": ("", {"extra_ldflags": ["-L@/inc", "-Wl,--whole-archive,-lmore"]}, "inc/libmore.a"),
    "linker script": ("", {"extra_ldflags": ["-Wl,--version-script=@/exports"]}, "exports"),
    "script for a library": ("", {"extra_ldflags": ["-L@/inc", "-lmore"]}, "inc/libmore.so"),
    "assembler's include": ('asm(".include \\"macros.s\\"");', {"extra_include_paths": ["@/inc"]}, "inc/macros.s"),
    "in a raw string": ('asm(R"(.INCBIN "t.bin")");', {"extra_include_paths": ["@/inc"]}, "inc/t.bin"),
    "after an escape": ('asm("t:\\n\\t.incbin\\t\\"t.bin\\"");', {"extra_cflags": ["-Iinc"]}, "inc/t.bin"),
    "precompiled": ('#include "x.h"', {}, "x.h.gch"),
    "shadowing a standard header": ("", {"extra_include_paths": ["@/inc"]}, "inc/ext/atomicity.h"),
    "in nvcc's list": ("#include <x.h>", {"sources": ["@/main.cu"], "extra_cuda_cflags": ["-I/no,@/inc"]}, "inc/x.h"),
    **{
        name: (f"#include <{name}>", {"extra_include_paths": [f"@/{folder}"]}, f"{folder}/{name}")
        for folder, name in [
            ("site-packages/nvidia/mathdx/include", "commondx/traits.hpp"),
            ("site-packages/nvidia/cudnn/include", "cudnn.h"),
            ("site-packages/nvidia/cu13/include", "cufftdx.hpp"),
        ]
    },
}


@pytest.mark.parametrize(("source", "arguments", "file"), CASES.values(), ids=CASES)
def test_the_key_follows_a_files_content_and_not_its_place(site, source, arguments, file):
    for name, text in {"main.cpp": source, "main.cu": source, "inc/unused.txt": "", file: "// one"}.items():
        site.write(f"first/{name}", text)
    first, second = site.folder / "first", site.folder / "second"
    shutil.copytree(first, second)
    assert request(first, **arguments).key == request(second, **arguments).key
    (second / file).write_text("// two")
    assert request(first, **arguments).key != request(second, **arguments).key


def test_files_that_cannot_be_read_by_the_compiler_stay_out_of_the_key(site):
    site.write("main.cpp", '#include <x.h>\n// #include "old.h"\n/*\n#include OLD\n*/')
    for name in ("a/x.h", "b/x.h", "old.h", "a/train.log"):
        site.write(name, "")
    found = request(site.folder, extra_include_paths=["@/a", "@/b"]).paths.values()
    assert sorted(found) == [f"{site.folder}/a/x.h", f"{site.folder}/main.cpp"]


def test_the_order_of_the_search_is_in_the_key_when_it_matters(site):
    site.write("main.cpp", '#include "a/x.h"\n#include "b/x.h"\n#include <x.h>')
    site.write("a/x.h", "// a")
    site.write("b/x.h", "// b")
    keys = {request(site.folder, extra_include_paths=order).key for order in (["@/a", "@/b"], ["@/b", "@/a"])}
    assert len(keys) == 2


def test_a_toolkit_that_the_node_lacks_leaves_the_key_alone(site):
    site.write("main.cpp", "#include <cuda_runtime.h>")
    absent = request(site.folder, extra_include_paths=["@/cuda"]).key
    for name in ("cuda_runtime.h", "cuda_runtime_api.h", "driver_types.h"):
        site.write(f"cuda/{name}", "")
    assert request(site.folder, extra_include_paths=["@/cuda"]).key == absent


APART = ("cudnn_frontend.h", "cublasdx.hpp", "cusparseLt.h", "nccl.h", "cuda_utils.h", "hippo.h", "common_types.h")


@pytest.mark.cuda
def test_every_header_and_library_of_a_real_toolkit_is_known_as_the_toolkits():
    wheels = [one for one in (package_folder("torch").parent / "nvidia").iterdir() if is_toolkit(f"{one}/include")]
    roots = [*cuda_toolkit().glob("targets/*"), *wheels]
    names = {path.name for root in roots for pattern in ("include/*", "lib/libcu*") for path in root.glob(pattern)}
    assert {"cublas_v2.h", "cuda_fp16.h", "libcudart_static.a"} <= names
    assert {name for name in names if not is_toolkits(name)} <= {"__init__.py", "__pycache__"}


@pytest.mark.parametrize(
    ("file", "keyed"),
    [
        *((name, True) for name in ("include/Eigen/Core", "include/custom.h", "lib/libmore.a", "lib/more.o")),
        *((f"include/{name}", True) for name in APART),
        *((name, False) for name in ("include/cuda_fp16.h", "include/thrust/sort.h", "lib/libcudart_static.a")),
    ],
)
def test_a_library_that_shares_a_prefix_with_the_toolkit_is_in_the_key(site, file, keyed):
    headers = (*APART, "Eigen/Core", "custom.h", "cuda_fp16.h", "thrust/sort.h", "cuda_runtime.h")
    site.write("main.cpp", "".join(f"#include <{name}>\n" for name in headers))
    for name in (*headers, "cuda_runtime_api.h", "driver_types.h"):
        site.write(f"conda/include/{name}", "")
    for name in ("libcudadevrt.a", "libcudart_static.a", "libmore.a", "more.o"):
        site.write(f"conda/lib/{name}", "")
    link = ["-L@/conda/lib", "-lmore", "-lcudart_static", "@/conda/lib/more.o"]
    arguments = {"extra_include_paths": ["@/conda/include"], "extra_ldflags": link}
    before = request(site.folder, **arguments).key
    site.write(f"conda/{file}", "// edited")
    assert (request(site.folder, **arguments).key != before) is keyed


def test_a_header_on_cpath_is_in_the_key(site, monkeypatch):
    site.write("main.cpp", "#include <x.h>")
    monkeypatch.setenv("CPATH", str(site.write("inc/x.h", "").parent))
    assert "x.h" in request(site.folder).paths


@pytest.mark.parametrize(
    ("variable", "value", "changes"),
    [
        ("NVCC_APPEND_FLAGS", "-DX", True),
        ("NVCC_PREPEND_FLAGS", "-ccbin=/conda/bin/c++", False),
        ("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX", False),
        ("TORCH_CUDA_ARCH_LIST", "9.0a", True),
        ("CXX", "clang++", False),
        ("CXX", "ccache g++", False),
        ("CXX", "ccache g++ -DX", True),
        ("CXX", "nice -n 5 g++-12", False),
        ("CXX", "taskset -c 0-3 /opt/bin/g++ -DX", True),
        ("CC", "gcc -DX", True),
        ("PYTORCH_NVCC", "sccache nvcc --use_fast_math", True),
        ("LD_RUN_PATH", "/opt/lib", False),
        ("CPATH", ":", False),
    ],
)
def test_a_variable_is_in_the_key_if_it_changes_the_code(site, monkeypatch, variable, value, changes):
    site.write("main.cu", "")
    before = request(site.folder, sources=["@/main.cu"]).key
    monkeypatch.setenv(variable, value)
    assert (request(site.folder, sources=["@/main.cu"]).key != before) is changes


@pytest.mark.parametrize(
    "flag", ["`pkg-config --cflags x`", "$$(cat flags)", "$$FLAGS", "/objects/*.o", "-DX='", "a?.o", "#-DX", "-s; true"]
)
def test_flags_that_leave_the_build_to_the_shell_get_no_key(site, flag):
    site.write("main.cpp", "")
    with pytest.raises(Uncacheable):
        request(site.folder, extra_ldflags=[flag])


@pytest.mark.parametrize("seed", range(25))
def test_the_scan_finds_just_what_gcc_reads_in_a_random_tree(site, seed):
    chance, names, folders = random.Random(seed), ["p.h", "q.h", "r.h", "sub/p.h", "sub/s.h"], ["a", "b", "c", "last"]

    def includes():
        return "".join(chance.choice(['#include "%s"\n', "#include <%s>\n"]) % n for n in chance.sample(names, 2))

    site.write("main.cpp", includes())
    for index, (folder, name) in enumerate((folder, name) for folder in folders for name in names):
        if folder == "last" or chance.random() < 0.5:
            site.write(f"{folder}/{name}", f"#ifndef G{index}\n#define G{index}\n{includes()}#endif\n")
    flags = [f"{chance.choice(['-I', '-iquote', '-isystem'])}{site.folder}/{name}" for name in chance.sample("abc", 3)]
    flags.append(f"-idirafter{site.folder}/last")
    read = subprocess.check_output(["g++", "-M", "-nostdinc", *flags, site.folder / "main.cpp"], text=True).split()
    assert set(request(site.folder, extra_cflags=flags).paths.values()) == {word for word in read if word[0] == "/"}


TWO_VERSIONS = """
int old(void) { return 1; }
int new(void) { return 2; }
asm(".symver old, g@V1; .symver new, g@@V2");
"""


def shared_library(site, name, source="int g(void) { return 1; }", *flags):
    site.call("gcc", "-shared", "-fPIC", site.write("g.c", source), "-o", site.write(name, ""), *flags)


@pytest.mark.parametrize(
    ("source", "flags", "changes"),
    [
        ("int g(void) { return 2; }", [], False),
        ("int g(void) { return 1; }", ["-Wl,-soname,libdep.so.2"], True),
        ("int g(void) { return 1; } int h(void) { return 1; }", [], False),
        (TWO_VERSIONS, ["-Wl,--version-script=versions"], True),
    ],
)
@pytest.mark.parametrize("link", ["-L@/lib -ldep", "-L@/lib -l:libdep.so", "-Wl,-Llib,-ldep", "@/lib/libdep.so"])
def test_a_shared_library_is_matched_by_what_the_linker_takes_from_it(site, link, source, flags, changes):
    site.write("main.cpp", "")
    shared_library(site, "lib/libdep.so", "int g(void) { return 1; }", "-Wl,-soname,libdep.so.1")
    site.write("versions", "V1 {}; V2 {} V1;")
    before = request(site.folder, extra_ldflags=[link])
    shared_library(site, "lib/libdep.so", source, "-Wl,-soname,libdep.so.1", *flags)
    after = request(site.folder, extra_ldflags=[link])
    assert after.key == before.key
    for noted in (before.links, {}):  # a build of 71ab61f's notes none
        assert bool(relinked(noted, {"libdep.so.1": ()}, after.links)) is changes


def test_among_several_libraries_it_matters_which_one_has_a_symbol(site):
    site.write("main.cpp", "")
    shared_library(site, "lib/liba.so", "int f(void) { return 1; }")
    shared_library(site, "lib/libb.so")
    before = request(site.folder, extra_ldflags=["-L@/lib -la -lb"])
    shared_library(site, "lib/liba.so", "int f(void) { return 1; } int g(void) { return 2; }")
    assert relinked(before.links, {"libb.so": ()}, request(site.folder, extra_ldflags=["-L@/lib -la -lb"]).links)


def test_a_build_fits_where_its_library_is_only_for_run_time_but_not_where_another_would_be_linked(site):
    def fits(flags):
        here = request(site.folder, extra_ldflags=[flags])
        assert here.key == built.key
        return relinked(built.links, {}, here.links) is None

    site.write("main.cpp", "")
    shared_library(site, "lib/libresolv.so", "", "-Wl,-soname,libresolv.so.7")  # the system has a libresolv too
    shared_library(site, "lib/libdep.so")
    built = request(site.folder, extra_ldflags=["-L@/lib -lresolv"])
    assert not fits("-L@/absent -lresolv")
    built = request(site.folder, extra_ldflags=["-L@/lib -ldep"])
    assert fits("-L@/absent -ldep")


@pytest.mark.parametrize("link", ["-Wl,-Bstatic -ldep -Wl,-Bdynamic", "-lcuda", "-lgomp"])
def test_a_shared_library_that_is_not_linked_or_is_the_toolchains_stays_out_of_the_key(site, link):
    site.write("main.cpp", "")
    before = request(site.folder, extra_ldflags=["-L@/lib", link]).variant
    for name in ("dep", "cuda", "gomp"):
        shared_library(site, f"lib/lib{name}.so")
    assert request(site.folder, extra_ldflags=["-L@/lib", link]).variant == before


@pytest.mark.parametrize(
    ("header", "one", "other"),
    [
        ("paths.h", ["-I@/inc"], ["-idirafter@/inc"]),
        ("pybind11/cast.h", ["-I@/inc"], ["-isystem@/inc"]),
        ("limits.h", ["-I@/inc", "-I/usr/include/linux"], ["-I/usr/include/linux", "-I@/inc"]),
        ("x.h", ["-Xcompiler", "-I@/inc,-DX=1"], ["-Xcompiler", "-I@/inc,-DX=2"]),
    ],
)
def test_flags_that_give_other_code_from_the_same_files_give_another_key(site, header, one, other):
    site.write("main.cpp", f"#include <{header}>")
    site.write(f"inc/{header}", "")
    requests = [request(site.folder, extra_cflags=flags) for flags in (one, other)]
    assert requests[0].paths == requests[1].paths != {"main.cpp": f"{site.folder}/main.cpp"}
    assert requests[0].key != requests[1].key


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ('asm(".incbin \\"" FILE "\\"");', []),
        ('asm(".incbin \\"data/" NAME ".bin\\"");', []),
        ('asm(".include " FILE);', []),
        ("asm(TEXT(.incbin FILE));", []),
        ('asm(".incbin \\"absent.bin\\"");', []),
        ("asm(CODE);", ["""'-DCODE=".incbin \\"t.bin\\""'"""]),
    ],
)
def test_a_file_for_the_assembler_that_the_scan_cannot_find_gets_no_key(site, source, flags):
    site.write("main.cpp", source)
    with pytest.raises(Uncacheable, match="assembler"):
        request(site.folder, extra_cflags=flags)


def test_a_member_that_is_named_include_is_no_directive():
    assert directives.assembled(b'options.include("x"); f().include = "y"; puts("see a.include"); {.include = 1}') == []


@pytest.mark.parametrize("headers", [300, 1500])
def test_each_header_is_read_once_however_many_have_a_computed_include(site, monkeypatch, headers):
    site.write("main.cpp", "#include <lib/0.h>")
    for number in range(headers):
        site.write(f"inc/lib/{number}.h", "#include NEXT\n#include <lib/table>\n")
    for name in ("inc/lib/table", "first/other.h"):
        site.write(name, "")
    read, listed, scandir = [], [], os.scandir
    for module in (directives, trees):
        monkeypatch.setattr(module, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))

    def key(*folders):
        return request(site.folder, extra_include_paths=list(folders) or ["@/first", "@/inc"]).key

    keys = {key()}
    assert headers < len(read) < headers + 10
    assert len(listed) < 10
    keys.add(key("@/inc", "@/first"))
    for name in ("inc/lib/7.h", "inc/lib/table", "inc/new.h", "first/lib/7.h", "first/lib/table"):
        site.write(name, f"// {name}")
        keys.add(key())
    assert len(keys) == 7


def test_a_file_in_the_assemblers_own_search_path_is_in_the_key(site):
    site.write("main.cpp", 'asm(".incbin \\"t.bin\\"");')
    table = site.write("inc/t.bin", "")
    assert str(table) in request(site.folder, extra_cflags=["-Wa,-I,inc"]).paths.values()


@pytest.mark.parametrize(("source", "files"), [("#include NAME", "ab"), ("#if __has_include(NAME)\n#endif", "a")])
def test_a_computed_include_tells_a_folder_for_quoted_names_from_one_for_all(site, source, files):
    site.write("src/main.cpp", source)
    for folder in "ab":
        site.write(f"{folder}/x.h" if folder in files else f"{folder}/log", "")
    flags = ([f"{option}@/a", "-I@/b"] for option in ("-I", "-iquote"))
    assert len({request(site.folder, sources=["@/src/main.cpp"], extra_cflags=one).key for one in flags}) == 2


@pytest.mark.parametrize(
    ("source", "flags", "read"),
    [
        ("main.cpp", "-Wp,-I@/a -I@/b", "b"),
        ("main.cpp", "-Xpreprocessor -I@/a -I@/b", "b"),
        ("main.cu", "-I@/a -Xcompiler -I@/b", "b"),
        ("main.cu", "-I@/a -Xcompiler=-I@/b,-O2", "b"),
        ("main.cu", "-Xcompiler -fPIC -I@/a -I@/b", "a"),
    ],
)
def test_folders_that_are_passed_on_are_searched_in_the_compilers_order(site, source, flags, read):
    site.write(source, '#include <x.h>\nasm(".incbin \\"x.bin\\"");')
    for name in ("a/x.h", "b/x.h", "a/x.bin", "b/x.bin"):
        site.write(name, name)
    arguments = {"sources": [f"@/{source}"], "extra_cuda_cflags" if source == "main.cu" else "extra_cflags": [flags]}
    paths = request(site.folder, **arguments).paths
    assert (paths["x.h"], paths["x.bin"]) == (str(site.folder / read / "x.h"), str(site.folder / read / "x.bin"))
