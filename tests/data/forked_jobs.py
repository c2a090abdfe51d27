"""Run many small jobs for the price of one `import torch`: a line of JSON in, a forked job, and a line of JSON out."""

import ctypes
import gc
import json
import os
import sys
import traceback

gc.disable()
import setuptools  # noqa: E402, F401  # cpp_extension imports it
import torch  # noqa: E402, F401

import opcache.adapters.torch.load  # noqa: E402
import opcache.loader.build  # noqa: E402
import opcache.loader.miss  # noqa: E402


def run(job):
    os.chdir(job["folder"])
    os.environ.update(job["variables"])
    if job["mode"]:
        opcache.activate(compile=job["mode"])
    from torch.utils import cpp_extension

    exec(job["patch"], {"cpp_extension": cpp_extension})
    try:
        path = cpp_extension.load("generated", **job["arguments"], is_python_module=False)
        # Before 2.5, torch does not return the path.
        directory = job["arguments"].get("build_directory") or f"{os.environ['TORCH_EXTENSIONS_DIR']}/generated"
        report = ctypes.CDLL(path or f"{directory}/generated.so").report
    except opcache.CacheMiss:
        return {"miss": str(sys.exc_info()[1])}
    except (RuntimeError, ImportError, OSError):
        return {"error": str(sys.exc_info()[1])}
    report.restype = ctypes.c_char_p
    return {"value": report().decode()}


answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    child = os.fork()
    if child == 0:
        try:
            print(json.dumps(run(json.loads(line))), file=answers, flush=True)
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    if status := os.waitpid(child, 0)[1]:
        print(json.dumps({"crash": status}), file=answers, flush=True)
