"""`scripts/benchmark key`: the key of an extension that includes one Boost header from a conda prefix."""

from __future__ import annotations

import os
import shutil
import sys
import time
from pathlib import Path

from benchmarks.timing import ROOT, run, show, timed

SOURCE = (
    '#include <boost/algorithm/string/trim.hpp>\nint f() { std::string s = " a "; boost::trim(s); return s.size(); }\n'
)
KEY = """
import sys, time
from opcache.adapters.torch.request import FLAG_LISTS, request_for
source, folder, node_folder = sys.argv[1:]
spec = {"name": "a", "sources": [source], "extra_include_paths": [folder], "with_cuda": False, "is_standalone": False}
start = time.perf_counter()
request_for({**spec, **dict.fromkeys(FLAG_LISTS, [])}, node_folder)
print(time.perf_counter() - start)
"""


def key(work: Path, rounds: int) -> None:
    run(str(ROOT / "ci/tools"), "boost")
    headers = Path(os.environ.get("OPCACHE_TEST_TOOLS", ROOT / ".venvs/tools"), "boost/include")
    source, node = work / "a.cpp", work / "node"
    source.write_text(SOURCE)
    time.sleep(2)  # nothing is remembered of a younger file
    rows = []
    for _ in range(rounds):
        shutil.rmtree(node, ignore_errors=True)
        keys = [float(run(sys.executable, "-c", KEY, str(source), str(headers), str(node))) for _ in range(2)]
        rows.append((timed("g++", "-c", f"-I{headers}", str(source), "-o", os.devnull), *keys))
    print(f"{sum(len(names) for _, _, names in os.walk(headers)):,} headers")
    compiling = show("g++ compiles the file", [row[0] for row in rows])
    for column, label in enumerate(("its key, on a fresh node", "its key, after that"), 1):
        print(f"  {show(label, [row[column] for row in rows]) / compiling:.2f} times as long as compiling")
