"""After an edit, a job's build gives what it gives without opcache. No hit misleads its make or its ninja."""

import pytest

COMPILE = "gcc -shared -fPIC k.c"
RULE = f"rule cc\n  command = {COMPILE} -DMORE=$more -o $out\nbuild k.so: cc k.c\n"
SOURCE = '#include "h.h"\n#ifndef MORE\n#define MORE 0\n#endif\nint f(void) { return V + MORE; }\n'
SHOW = "python -c 'import ctypes; print(ctypes.CDLL(\"./k.so\").f())'"
MAKE = "k.so: {0}\n\tgcc -shared $< -o $@\n{0}: k.c\n\tgcc -MMD -MP -fPIC -c k.c {1}\n-include k.d\n"
# Each has its files, a command that prints a number, and the file to write before each run with that number in it.
JOBS = {
    "make, with an absolute target": ({"Makefile": MAKE.format("$(CURDIR)/k.o", "-o $@")}, f"make -s; {SHOW}", "h.h"),
    "make, with -MT": ({"Makefile": MAKE.format("$(CURDIR)/k.o", "-MT $@ -o k.o")}, f"make -s; {SHOW}", "h.h"),
    "assembly on stdout": ({}, "gcc -O1 -S k.c -o - | sed -n 's/.*movl.*\\$\\(.*\\),.*/\\1/p'", "h.h"),
    "the preprocessor": ({}, "printf '#include \"h.h\"\\nV' | gcc -E -P -xc -", "h.h"),
    "a forced header": ({}, "echo V | gcc -include h.h -E -P -xc /dev/stdin", "h.h"),
    "a source on /dev/stdin": ({}, f"cat h.h k.c | gcc -shared -xc /dev/stdin -o k.so; {SHOW}", "h.h"),
    "ninja, with a builddir": (
        {"build.ninja": f"builddir = state\ninclude more\n{RULE}"},
        f"ninja >&2; {SHOW}",
        "more",
    ),
    "ninja, whose file is generated": (
        {
            "rules": f"{RULE}rule again\n  command = cat more rules > $out\n  generator = 1\n"
            "build build.ninja: again more\ndefault k.so\n"
        },
        f"[ -f build.ninja ] || cat more rules > build.ninja; ninja >&2; {SHOW}",
        "more",
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_each_edit_reaches_the_result(site, job):
    files, command, edited = JOBS[job]
    for name, text in {"k.c": SOURCE, "h.h": "#define V 0\n", **files}.items():
        (site.folder / name).write_text(text)
    # Stock goes first where it would leave a log of its own, and a recording where it would keep an answer.
    first = () if edited == "more" else ("opcache", "warm", "--")
    for number, prefix in ((1, first), (2, ("opcache", "run", "--")), (1, ("opcache", "run", "--"))):
        site.write(edited, f"more = {number}\n" if edited == "more" else f"#define V {number}\n")
        assert site.call(*prefix, "sh", "-ec", command).out.split()[0] == str(number)


def test_a_recording_leaves_the_jobs_own_input_unread(site):
    site.write("k.c", "int x;")
    ran = site.call("sh", "-c", "echo data | opcache warm -- sh -c 'gcc -E -xc /dev/null -o - > /dev/null; cat'")
    assert ran.out.startswith("data\n")


@pytest.mark.parametrize(
    "flags", ["-Wl,-h,k.so,--exclude-libs,k.a", "-Xlinker -soname -Xlinker k.so -Wl,--exclude-libs=k.a"]
)
def test_a_name_for_the_linker_stays_a_name_though_a_file_has_it(site, flags):
    site.write("k.c", "int inner(void); int f(void) { return inner(); }")
    site.write("inner.c", "int inner(void) { return 1; }")
    site.call("sh", "-ec", "gcc -fPIC -c inner.c; ar rc k.a inner.o; echo > k.so")
    site.opcache("warm", "--", *f"{COMPILE} k.a {flags} -o k.so".split())
    shown = site.call("readelf", "--dynamic", "--dyn-syms", "k.so").out
    assert "soname: [k.so]" in shown and "inner" not in shown


def test_a_file_after_a_soname_in_one_flag_is_in_the_key(site):
    site.write("k.c", "int f(void) { return 1; }")
    script = site.write("v.map", "{ global: f; };")
    command = ("--", *COMPILE.split(), f"-Wl,-soname,k.so,--version-script={script}", "-o", "k.so")
    site.opcache("warm", *command)
    script.write_text("{ local: *; };")
    assert "v.map" in site.opcache("run", "--compile", "never", *command, status=1).err
