"""`$ORIGIN` in an extension's runpath means its build directory, as it does under stock torch."""

import shutil

import pytest

JOB = """
    import ctypes, subprocess
    from torch.utils.cpp_extension import load
    flags = ["-L../lib", "-ldep", "-Wl,-rpath,'$$ORIGIN/../lib'"]
    options = dict(build_directory=os.path.abspath("b"), is_python_module=False, extra_ldflags=flags)
    library = ctypes.CDLL(load("a", ["a.cpp"], **options))
    program = load("p", ["p.cpp"], is_standalone=True, **options)
    result([library.linked(), library.opened(), subprocess.run([program]).returncode])
"""
SOURCE = """
    #include <dlfcn.h>
    extern "C" int dep();
    extern "C" int linked() { return dep(); }
    extern "C" int opened() {
        void* plugin = dlopen("libplugin.so", RTLD_NOW);
        return plugin ? ((int (*)())dlsym(plugin, "plugin"))() : -1;
    }
"""


def library(site, name, value, folder="lib"):
    source = site.write(f"{folder}/{name}.c", f"int {name}(void) {{ return {value}; }}")
    site.call("gcc", "-shared", "-fPIC", source, f"-Wl,-soname,lib{name}.so", "-o", f"{folder}/lib{name}.so")


@pytest.fixture
def project(site):
    library(site, "dep", 7)
    library(site, "plugin", 8)
    site.write("a.cpp", SOURCE)
    site.write("p.cpp", 'extern "C" int dep(); int main() { return dep(); }')
    (site.folder / "b").mkdir()
    site.script(JOB)
    return site


def test_libraries_are_found_beside_the_build_directory_of_a_moved_project(project):
    site = project
    assert site.record("--save-recipe", "job.toml").statuses == {"a": "built", "p": "built"}
    assert sorted(path.name for path in (site.folder / "b").iterdir()) == ["a.so", "p"]

    moved = site.folder / "moved"
    for name in ("a.cpp", "p.cpp", "job.py", "job.toml", "lib"):
        moved.mkdir(exist_ok=True)
        shutil.move(site.folder / name, moved)
    site.folder = moved
    (moved / "b").mkdir()
    library(site, "dep", 17)
    site.new_node()
    assert site.run().result == [17, 8, 17]
    assert set(site.opcache("check", "--recipe", "job.toml", "--json").statuses.values()) == {"hit"}

    site.new_node()  # with no link in the build directory, what is linked is still found
    assert site.run(under=site.read_only(moved / "b")).result == [17, -1, 17]
