"""Jobs of a library that opcache does not know. Each compiles `lib.c` in its own way, and calls it through ctypes."""

import textwrap

COMPILE = "-shared -fPIC lib.c -o out/lib.so"
NINJA_FILE = """
flags = -fPIC -I../include
rule compile
  command = {compiler} -MMD -MF $out.d $flags -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = {compiler} -shared $in -o $out
build lib.o: compile ../lib.c
build lib.so: link lib.o
default lib.so
"""
# How a job may start its compiler. CC is an absolute path in each job that uses it.
WAYS = {
    "by name": f"subprocess.run('gcc {COMPILE}'.split(), check=True)",
    "by path": f"subprocess.run('/usr/bin/gcc {COMPILE}'.split(), check=True)",
    "as the executable": f"subprocess.run('anything {COMPILE}'.split(), executable='/usr/bin/gcc', check=True)",
    "with its own variables": f"subprocess.run('gcc {COMPILE}'.split(), env={{'PATH': '/usr/bin:/bin'}}, check=True)",
    "under a wrapper": f"subprocess.run('nice -n 1 /usr/bin/gcc {COMPILE}'.split(), check=True)",
    "under env": f"subprocess.run('env -i PATH=/usr/bin timeout 99 gcc {COMPILE}'.split(), check=True)",
    "with posix_spawn": f"assert os.waitpid(os.posix_spawnp('gcc', 'gcc {COMPILE}'.split(), os.environ), 0)[1] == 0",
    "beneath a try_run": f"def try_run(): subprocess.run('gcc {COMPILE}'.split(), check=True)\ntry_run()",
    "in a shell": f"subprocess.run('true && gcc {COMPILE} 2>&1', shell=True, check=True)",
    "in a shell, by path": f"subprocess.run('cd . && X=1 /usr/bin/gcc {COMPILE}', shell=True, check=True)",
    "with os.system": f"assert os.system('/usr/bin/gcc {COMPILE}') == 0",
    "with os.popen": f"assert os.popen('cc {COMPILE}').close() is None",
    "with asyncio": (
        "import asyncio\n"
        f"async def main(): return await (await asyncio.create_subprocess_exec(*'gcc {COMPILE}'.split())).wait()\n"
        "assert asyncio.run(main()) == 0"
    ),
    "from a script": "subprocess.run(['sh', 'build.sh'], check=True)",
    "from make": "subprocess.run(['make'], check=True)",
    "from make, by path": "subprocess.run(['make', 'CC=/usr/bin/gcc'], check=True)",
    "from make, under env": "subprocess.run(['env', 'CC=/usr/bin/gcc', 'make'], check=True)",
    "from C": f"assert ctypes.CDLL(None).system(b'gcc {COMPILE}') == 0",
    "from stdin": "subprocess.run('gcc -shared -fPIC -xc - -o out/lib.so'.split(), stdin=open('lib.c'), check=True)",
    "from /dev/stdin": (
        "subprocess.run('gcc -shared -fPIC -xc /dev/stdin -o out/lib.so'.split(), stdin=open('lib.c'), check=True)"
    ),
    "with ninja": "subprocess.run(['ninja', '-v', '-C', 'out'], check=True)",
    "in two runs": (
        "subprocess.run('gcc -fPIC -c lib.c -o out/lib.o'.split(), check=True)\n"
        "subprocess.run('gcc -shared out/lib.o -o out/lib.so'.split(), check=True)"
    ),
}


def write_library(site, way="by name", value=42, before=""):
    """Write lib.c, and a job.py whose result is its value. The job starts with no output of an earlier one."""
    site.write("include/value.h", f"#define VALUE {value}\n")
    site.write("lib.c", '#include <stdlib.h>\n#include "include/value.h"\nint value(void) { return VALUE; }\n')
    site.write("build.sh", f"gcc {COMPILE}\n")
    site.write("Makefile", f"out/lib.so: lib.c\n\t$(CC) {COMPILE}\n")
    start = "import ctypes, shutil, subprocess\nshutil.rmtree('out', ignore_errors=True), os.mkdir('out')\n"
    start += f"open('out/build.ninja', 'w').write({NINJA_FILE.format(compiler='gcc')!r})\n"
    code = "\n".join(map(textwrap.dedent, (before, WAYS.get(way, way))))
    site.script(f"{start}{code}\nresult(ctypes.CDLL(os.path.abspath('out/lib.so')).value())\n")


def outcomes(site):
    return [event["event"] for event in site.events()]


def summaries(ran):
    return [line.split(": ", 2)[2] for line in ran.err.splitlines() if " loaded from the cache" in line]
