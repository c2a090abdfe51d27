"""Small extension projects from a seed. Each one's `report()` tells every header, flag and library that reached it."""

import functools
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

FOLDERS = {
    "a": "a",
    "b": "deps/b",
    "wheel": "env/lib/python3/site-packages/nvidia/mathdx/include",
    "conda": "conda/include",  # it also holds a toolkit
}
PLACES = {**FOLDERS, "source": "src", "build": "build"}
HEADERS = ("p.h", "q.h", "sub/p.h", "cudnn_frontend.h", "cuda_extras.h")
# The system has these too. A source includes the first, and <stdlib.h> includes the second.
SYSTEM_HEADERS = ("paths.h", "alloca.h")
ORDINARY_ROUTES = [
    "paths",
    "paths",
    "-I",
    "-I ",
    "relative",
    "-isystem",
    "-iquote",
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    None,
]
ROUTES = [*ORDINARY_ROUTES, "-idirafter", "-Wp,-I", "CXX", "patched first", "patched last", "relative CPATH"]
STYLES = ['"{}"', "<{}>", '"{}"', "<{}>", "computed", None]
LIBRARIES = ["shared 1", "shared 2", "shared 1 rebuilt", "static 1", "static 2", "both", "script", None]


def choices(ordinary=False):
    """Each thing that can vary, with its values. An ordinary project uses only what 71ab61f could key."""
    headers = HEADERS[:3] if ordinary else HEADERS
    folders = [name for name in FOLDERS if not (ordinary and name == "wheel")]
    found = {
        "order": [tuple(random.Random(n).sample(folders, len(folders))) for n in range(8)],
        "define": [(route, n) for route in ("flag", "response file", "forced header") for n in (1, 2)],
        "optimise": [None, "-O0", "-O2", "-ffast-math"],
        "build directory": [True, True, False],
        "link": [None, "-L", "-L reversed", "-Wl,-L", "LIBRARY_PATH", "object"],
        **{("route", name): ORDINARY_ROUTES if ordinary else ROUTES for name in folders},
        **{("include", name): STYLES if ordinary else [*STYLES, "tested"] for name in headers},
        **{("file", place, name): [None, None, 1, 2, 3] for place in (*folders, "source", "build") for name in headers},
        **{("library", place): ["static 1", "static 2"] if ordinary else LIBRARIES for place in "12"},
    }
    if not ordinary:
        found["define"] += [(route, n) for route in ("CXX", "patched flags") for n in (1, 2)]
        found["link"] += ["-L", "-Bstatic", "path", "$ORIGIN", "LD_RUN_PATH"]
        found["assembler"] = [None, None, None, "incbin", "incbin", "include", "source", "macro"]
        found.update({("file", place, name): [None, None, None, 1, 2] for place in "ab" for name in SYSTEM_HEADERS})
        found.update({("data", place): [None, 1, 2] for place in ("a", "b", "source", "build")})
    return found


def draw(chance, ordinary=False):
    return {name: chance.choice(values) for name, values in choices(ordinary).items()}


def changed(chance, project):
    """The project with one thing changed. Each sort of thing is as likely, however many there are of it."""
    every = choices()
    sorts = {}
    for name in every:
        sorts.setdefault(name if isinstance(name, str) else name[0], []).append(name)
    name = chance.choice(sorts[chance.choice([*sorts, "route", "route", "file", "file", "library"])])
    return name, {**project, name: chance.choice([value for value in every[name] if value != project[name]])}


@functools.cache
def _binaries():
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for value in (1, 2, 3):
            Path(folder, "dep.c").write_text(f"int dep(void) {{ return {value}; }}")
            soname = f"-Wl,-soname,libdep.so.{value % 2}"
            script = f"gcc -fPIC -c dep.c && ar rc dep.a dep.o && gcc -shared {soname} dep.o -o dep.so"
            subprocess.run(script, shell=True, cwd=folder, check=True)
            found.update({(kind, value): Path(folder, f"dep.{kind}").read_bytes() for kind in ("o", "a", "so")})
    return found


class Written:
    """A project's files under `root`, and the job that loads it."""

    def __init__(self, project, root):
        shutil.rmtree(root, ignore_errors=True)
        self.root, self._project = root, project
        self.cflags, self.ldflags, self.paths, self.in_cxx, self.patch, self.variables = [], [], [], [], [], {}
        self.sources = ["src/main.cpp"]
        for folder in PLACES.values():
            (root / folder).mkdir(parents=True)
        for mark in ("cuda_runtime.h", "cuda_runtime_api.h", "driver_types.h"):
            self._write(f"conda/include/{mark}", "")
        self._routes()
        self._flags()
        self._write("src/main.cpp", SOURCE.format(self._assembler(), self._link(), self._headers()))

    def job(self, mode):
        """With no mode, it is stock torch's."""
        arguments = {"extra_cflags": self.cflags, "extra_ldflags": self.ldflags, "extra_include_paths": self.paths}
        arguments.update({"build_directory": str(self.root / "build")} if self._project["build directory"] else {})
        variables = dict(self.variables)
        if self.in_cxx:
            variables["CXX"] = " ".join(["c++", *self.in_cxx])
            # torch 2.13 takes all of CXX for a file's name, where earlier releases paste it into the command.
            if not mode or self._project["assembler"] == "macro":  # which opcache leaves to torch
                self._write("c++", f'#!/bin/sh\nexec {variables["CXX"]} "$@"\n').chmod(0o755)
                variables["CXX"] = str(self.root / "c++")
        return {
            "folder": str(self.root),
            "arguments": {"sources": self.sources, **arguments},
            "variables": variables,
            "patch": "\n".join(self.patch),
            "mode": mode,
        }

    def _write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def _append(self, variable, folder):
        self.variables[variable] = ":".join(filter(None, [self.variables.get(variable), str(folder)]))

    def _routes(self):
        for name in self._project["order"]:
            route, folder = self._project["route", name], str(self.root / FOLDERS[name])
            relative = f"../{FOLDERS[name]}" if self._project["build directory"] else folder
            if route == "paths":
                self.paths.append(FOLDERS[name])
            elif route == "relative":
                self.cflags.append(f"-I{relative}")
            elif route in ("CPATH", "CPLUS_INCLUDE_PATH", "relative CPATH"):
                self._append(route.removeprefix("relative "), relative if " " in route else folder)
            elif route == "CXX":
                self.in_cxx.append(f"-I{folder}")
            elif route in ("patched first", "patched last"):
                parts = ["usual(*a, **k)", repr([folder])][:: -1 if route == "patched first" else 1]
                function = f"lambda *a, usual=cpp_extension.include_paths, **k: {' + '.join(parts)}"
                self.patch.append(f"cpp_extension.include_paths = {function}")
            elif route:
                self.cflags.append(route + folder)

    def _flags(self):
        route, value = self._project["define"]
        self.cflags += filter(None, [self._project["optimise"]])
        if route == "response file":
            self.cflags.append(f"@{self._write('flags.rsp', f'-DDEFINED={value}')}")
        elif route == "forced header":
            self.cflags += ["-include", str(self._write("forced.h", f"#define DEFINED {value}"))]
        elif route == "patched flags":  # a function that this torch no longer calls changes nothing
            self.patch.append(f"cpp_extension._get_pybind11_abi_build_flags = lambda: ['-DDEFINED={value}']")
        else:
            (self.in_cxx if route == "CXX" else self.cflags).append(f"-DDEFINED={value}")

    def _headers(self):
        text = ""
        for number, (what, value) in enumerate(self._project.items()):
            if what[0] == "include" and value == "computed":
                text += (
                    f"#define NAME{number} <{what[1]}>\n#if __has_include(<{what[1]}>)\n#include NAME{number}\n#endif\n"
                )
            elif what[0] == "include" and value == "tested":
                text += f"#define NAME{number} <{what[1]}>\n" + _included(f"NAME{number}")
            elif what[0] == "include" and value:
                text += _included(value.format(what[1]))
            elif what[0] == "file" and value and what[2] in SYSTEM_HEADERS:
                mark = what[2].removesuffix(".h").upper()
                body = f'#ifndef OWN_{mark}\n#define OWN_{mark} "{what[1]}:{value}"\n#endif\n'
                self._write(f"{PLACES[what[1]]}/{what[2]}", body)
            elif what[0] == "file" and value:
                more = {1: "", 2: _included('"q.h"'), 3: _included(f"<{what[2]}>", "_next")}[value]
                body = f'#ifndef G{number}\n#define G{number}\n" {what[1]}/{what[2]}:{value}"\n{more}#endif\n'
                self._write(f"{PLACES[what[1]]}/{what[2]}", body)
        return text

    def _assembler(self):
        how = self._project.get("assembler")
        if not how:
            return 'static const char data[] = "";'
        self._write("fallback/data.bin", "fallback")
        self._write("fallback/data.s", '.ascii "fallback"\n')
        self.cflags.append(f"-I{self.root}/fallback")
        for place in PLACES:
            if value := self._project.get(("data", place)):
                self._write(f"{PLACES[place]}/data.bin", f"{place}:{value}")
                self._write(f"{PLACES[place]}/data.s", f'.ascii "{place}:{value}"\n.incbin "data.bin"\n')
        directive = '.include "data.s"' if how == "include" else '.incbin "data.bin"'
        code = f".pushsection .rodata\n.globl data\n.hidden data\ndata: {directive}\n.byte 0\n.popsection\n"
        if how == "source":
            self.sources.append(str(self._write("src/table.S", code + '.section .note.GNU-stack,""\n')))
            return 'extern "C" const char data[];'
        literal = code.replace('"', '\\"').replace("\n", "\\n")
        literal = literal.replace("data.bin", '" FILE "') if how == "macro" else literal
        return f'#define FILE "data.bin"\nasm("{literal}");\n#undef FILE\nextern "C" const char data[];'

    def _link(self):
        how, binaries = self._project["link"], _binaries()
        if not how:
            return "static int dep() { return 0; }"
        folders = [self.root / name for name in ("build/lib1", "lib2", "fallback")]
        for folder, kind in zip(folders, [self._project["library", "1"], self._project["library", "2"], "static 3"]):
            value = {"shared 1": 1, "static 1": 1, "shared 1 rebuilt": 3, "static 3": 3}.get(kind, 2)
            self._write(folder / "dep.o", binaries["o", value])
            if kind and kind.startswith(("static", "both")):
                self._write(folder / "libdep.a", binaries["a", value if kind != "both" else 1])
            if kind and not kind.startswith("static"):
                real = self._write(folder / f"libdep.so.{value % 2}", binaries["so", value])
                link = folder / "libdep.so"
                link.write_text(f"INPUT({real.name})") if kind == "script" else link.symlink_to(real.name)
        run_path = f"{folders[0]}:{folders[1]}"
        if how == "LD_RUN_PATH":
            self.variables["LD_RUN_PATH"] = run_path
        elif how == "$ORIGIN" and self._project["build directory"]:
            self.ldflags.append("-Wl,-rpath,'$$ORIGIN/lib1:$$ORIGIN/../lib2'")
        elif "assembler" in self._project:
            self.ldflags.append(f"-Wl,-rpath,{run_path}")
        if how in ("object", "path"):
            there = folders[0] / "libdep.so"
            self.ldflags.append(str(there if how == "path" and there.exists() else folders[0] / "dep.o"))
        elif how == "LIBRARY_PATH":
            self.variables["LIBRARY_PATH"] = ":".join(map(str, folders))
            self.ldflags.append("-ldep")
        else:
            ordered = [folders[1], folders[0], folders[2]] if how == "-L reversed" else folders
            self.ldflags += [f"{'-Wl,-L,' if how == '-Wl,-L' else '-L'}{folder}" for folder in ordered]
            self.ldflags.append("-Wl,-Bstatic -ldep -Wl,-Bdynamic" if how == "-Bstatic" else "-ldep")
        return 'extern "C" int dep();'


def _included(name, suffix=""):
    return f"#if __has_include{suffix}({name})\n#include{suffix} {name}\n#endif\n"


SOURCE = """
#include <paths.h>
#include <stdio.h>
#include <stdlib.h>
#ifndef DEFINED
#define DEFINED 0
#endif
{}
{}
extern "C" const char* report() {{
    static char text[4096];
    snprintf(text, sizeof text, "defined:%d dep:%d data:%s%s", DEFINED, dep(), data, ""
#ifdef __OPTIMIZE__
    " optimised"
#endif
#ifdef __FAST_MATH__
    " fast"
#endif
#ifdef OWN_PATHS
    " paths.h:" OWN_PATHS
#endif
#ifdef OWN_ALLOCA
    " alloca.h:" OWN_ALLOCA
#endif
{}
    );
    return text;
}}
"""
