"""End a run of ci/gpu: fail unless every test passed, and print the lines for docs/testing.md.

The arguments are the run's folder, pytest's status, the seconds taken, and whether `all` or `some` tests were chosen.
"""

import json
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

folder, status, seconds, chosen = Path(sys.argv[1]), *sys.argv[2:]
tests = list(ElementTree.parse(folder / "results.xml").iter("testcase"))
faults = [
    f"{outcome.tag}: {test.get('name')}"
    for test in tests
    for outcome in test
    if outcome.tag in ("skipped", "failure", "error")
]
if faults or not tests or status != "0":
    sys.exit("\n".join([*faults, f"ci/gpu: not every test ran and passed (pytest's status was {status})"]))

packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "Triton", "DeepSpeed"))
software = f"Python {platform.python_version()}, {packages}"
if chosen != "all":
    print(f"{len(tests)} passed. Only a run with no arguments gives the lines for docs/testing.md.")
elif (folder / "gpu.json").exists():  # only the probe of a real GPU writes it
    gpu = json.loads((folder / "gpu.json").read_text())
    print('For docs/testing.md, under "On a GPU":\n')
    print(f"All {len(tests)} `gpu` tests pass on one {gpu['name']} (compute capability {gpu['capability']}),")
    print(f"with {software}. `ci/gpu` takes {seconds} s there.")
else:
    print('This was a rehearsal, and nothing ran on a GPU. For docs/testing.md, under "The rehearsal":\n')
    print(f"All {len(tests)} tests pass against the stand-ins, with {software}, in {seconds} s.")
