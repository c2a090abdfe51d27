"""A library that compiles when it is used, and of which opcache's source knows nothing.

Its build has three outputs in nested folders: a library, a second one that the first links against, and a text file.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile

__version__ = os.environ.get("TOY_VERSION", "1.0")
OUTPUTS = ["lib/toy.so", "lib/private/libhelper.so", "share/doc/value.txt"]
DEFAULT_SOURCE = os.path.join(os.path.dirname(__file__), "default.c")


def command(source, value):
    return (
        f"mkdir -p lib/private share/doc && echo {int(value)} > {OUTPUTS[2]} && "
        f"echo 'int helper(void) {{ return 100; }}' | $CC -shared -fPIC -x c - -o {OUTPUTS[1]} && "
        f"$CC -shared -fPIC -DVALUE={int(value)} {shlex.quote(source)} -o {OUTPUTS[0]} "
        "-Llib/private -lhelper '-Wl,-rpath,$ORIGIN/private'"
    )


def build(source, value):
    """Return the path of each output."""
    folder = tempfile.mkdtemp()
    subprocess.run(command(source, value), shell=True, check=True, cwd=folder, env={"CC": "cc", **os.environ})
    return {name: f"{folder}/{name}" for name in OUTPUTS}


def load(source=DEFAULT_SOURCE, value=1):
    paths = build(os.path.abspath(source), value)
    with open(paths[OUTPUTS[2]]) as text:
        return [ctypes.CDLL(paths[OUTPUTS[0]]).toy(), text.read()]
