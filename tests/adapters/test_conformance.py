"""What every kind of request must do. A kind that is added to the registry fails here until it has a case."""

import json
import shutil
from collections.abc import Callable
from typing import NamedTuple

import pytest
from adapters.triton.conftest import libraries, on, triton  # noqa: F401
from harness import ROOT, Site, launching, module

from opcache.adapters.registry import KINDS

# Every key of native code holds these, and one machine with one Python cannot change them.
FIXED = {"python", "machine"}
KEEP_ORDERS = """
from opcache.adapters import order_of
from opcache.loader.cache import current_cache
from opcache.model.events import MISS, Listener
class Keeper(Listener):
    def notify(self, event):
        if event.what == MISS:
            with open("order.json", "w") as file:
                json.dump(order_of(event.request, event.targets, os.environ["OPCACHE_NODE_DIR"]), file)
current_cache({}).listeners.append(Keeper())
"""
BUILD_ORDER = """
from opcache import settings
from opcache.builder.selected import scope_in
from opcache.builder.warm import Builder
from opcache.model.goal import Order
from opcache.recipes.order import goal_of
from opcache.store import open_stores
order, chosen = Order(*json.load(open("order.json"))), settings.resolve()
os.environ.update(order.variables)
goal = goal_of(order, scope_in(chosen.node_dir, print))
result(Builder(chosen, open_stores(chosen), chosen.node_dir).warm([goal])[0].status)
"""
TUNE = """
    blocks = os.environ.get("BLOCKS", "32").split()
    configs = [triton.Config({"BLOCK": int(block)}) for block in (*blocks, 64)]
    tuned = triton.autotune(configs, ["n"], do_bench=lambda call, quantiles=None: [call(), [1.0] * 3][1])(scale)
    tuned[(1,)](x, int(os.environ.get("N", 20)), 2.0)
"""


class Case(NamedTuple):
    name: str  # of the request
    job: str
    changes: list[Callable[[Site], object]]  # which between them reach every input of the key; they add up
    node: dict = {}  # the variables of a node that can run the job
    flags: tuple = ()  # that name such a node to `warm`
    unchanged: set = set()  # fields that no change here reaches, each with its reason beside it


def variables(**values):
    return lambda site: site.env.update(values)


def appended(path, text):
    def change(site):
        with (site.folder / path).open("a") as file:
            file.write(text)

    return change


def other_torch(site):
    site.relabel_torch("other", __version__="0.1")  # which changes "torch build" too


def other_triton(site):
    start = site.folder / "own/triton/__init__.py"
    start.write_text(start.read_text().replace("__version__ = '", "__version__ = '3.6.9' or '"))


def toy(site, request):
    shutil.copytree(ROOT / "tests/data/toy", site.folder / "toy")
    site.before_on("PYTHONPATH", site.folder / "toy")
    shutil.copy(site.folder / "toy/default.c", site.folder / "own.c")
    job = "import toylib; result(toylib.load('own.c', int(os.environ.get('VALUE', 7))))"
    return Case("toy", job, [variables(VALUE="8"), variables(TOY_VERSION="2"), appended("own.c", "// more")])


def extension(site, request):
    site.write("ext.cpp", module("ANSWER", '#include "answer.h"'))
    site.write("answer.h", "#define ANSWER 42\n")
    site.write("second.cpp", "")
    job = """
        from torch.utils.cpp_extension import load
        sources, link = os.environ.get("SOURCES", "ext.cpp").split(), os.environ.get("LINK", "-lm")
        result(load("ext", sources, [os.environ.get("FLAG", "-O1")], extra_ldflags=[link]).value())
    """
    changes = [variables(FLAG="-O2"), variables(LINK="-ldl"), variables(SOURCES="ext.cpp second.cpp"), other_torch]
    return Case("ext", job, [*changes, appended("answer.h", '#include "second.cpp"')])


def op(site, request):
    site.light_deepspeed()
    job = "from deepspeed.ops.op_builder import CPUAdamBuilder\nresult(CPUAdamBuilder().load().value())"
    version = appended("packages/deepspeed/git_version_info_installed.py", "\nversion = '0.99.0'\n")
    changes = [appended("packages/deepspeed/ops/csrc/adam/cpu_adam.cpp", "// more"), version, other_torch]
    return Case("cpu_adam", job, changes, flags=("--gpu", "none"), unchanged={"accelerator"})  # there is no GPU


def with_triton(site, request):
    """Give the site a Triton of its own to edit, and return the variables of a node with a GPU."""
    installed = request.getfixturevalue("triton")
    site.before_on("PYTHONPATH", installed.folder.parent)  # for its metadata, which lists its backends
    installed.copy(site, "own")
    site.before_on("PYTHONPATH", ROOT / "tests/data")
    return {"node": request.getfixturevalue("on")("9.0"), "flags": ("--gpu", "9.0")}


def triton_module(site, request):
    job = "import triton\nfrom triton.backends.nvidia.driver import CudaUtils\nresult(bool(CudaUtils()))"
    changes = [appended("own/triton/backends/nvidia/driver.c", "// more\n"), other_triton]
    linked = appended("own/triton/backends/nvidia/driver.py", "\nlibraries.append('cuda')\ninclude_dirs *= 2\n")
    return Case("cuda_utils", job, [*changes, linked], **with_triton(site, request))


def triton_kernel(site, request):
    on_gpu = with_triton(site, request)
    site.opcache("warm", "triton", "--gpu", "9.0")
    launch = (
        'fill[(1,)](x.to(getattr(torch, os.environ.get("OF", "float"))), getattr(tl, os.environ.get("AS", "int32")))'
    )
    changes = [variables(OFFSET="1"), variables(AS="int16"), variables(OF="half"), variables(STAND_IN_GPUS="8.0")]
    return Case(
        "fill", launching(launch), [*changes, other_triton], **on_gpu, unchanged={"called functions"}
    )  # it has none


def timings(site, request):
    changes = [variables(STAND_IN_MODEL="Another"), variables(N="21"), variables(BLOCKS="16"), other_triton]
    return Case("scale", launching(TUNE, "len(configs)"), changes, **with_triton(site, request))


def compiler_run(site, request):
    site.write("lib.c", '#include "value.h"\nint value(void) { return VALUE; }\n')
    site.write("value.h", "#define VALUE 1\n")
    site.write("more.h", "")
    job = """
        import opcache, subprocess
        ran = subprocess.run(f"cc -shared {os.getenv('MORE', '')} lib.c -o lib.so", shell=True, capture_output=True)
        if ran.returncode:
            raise opcache.CacheMiss(ran.stderr.decode())
    """
    changes = [variables(MORE="-O2"), appended("value.h", '#include "more.h"'), variables(MORE="-x c more.h")]
    return Case("cc lib.so", job, changes)


def compiled(name, changes, unchanged=frozenset()):
    """A case of torch.compile's. No change reaches torch's version, since its compiler checks that."""
    job = """
        import torch
        torch.set_num_threads(int(os.environ.get("THREADS", 1)))
        torch.set_default_dtype(getattr(torch, os.environ.get("DTYPE", "float32")))
        torch.backends.cuda.enable_flash_sdp("NO_FLASH" not in os.environ)
        def f(x): return getattr(x, operation)()
        operation, options = os.environ.get("OPERATION", "sin"), json.loads(os.environ.get("OPTIONS", "{}"))
        result(torch.compile(f, options=options)(torch.zeros(int(os.environ.get("SIZE", 64)))).sum().item())
    """

    def on_another_cpu(site):
        site.env.update(OPCACHE_RECORDING_CPU="x86-64-v2")

    def other_build(site):
        site.relabel_torch("other", __version__="2.99")

    return lambda site, request: Case(name, job, [*changes, on_another_cpu, other_build], unchanged=unchanged)


UNSAFE_MATH = variables(OPTIONS='{"cpp.enable_unsafe_math_opt_flag": true}')
OF_A_GRAPH = [variables(THREADS="2"), variables(DTYPE="float64"), variables(NO_FLASH="1"), variables(OPERATION="cos")]
CASES = {
    "inductor-graph": compiled("f", [*OF_A_GRAPH, UNSAFE_MATH]),
    "inductor-trace": compiled("f", [*OF_A_GRAPH, UNSAFE_MATH]),
    "inductor-kernel": compiled("cpp", [variables(SIZE="65"), UNSAFE_MATH]),
    "compiler-run": compiler_run,
    "toy-library": toy,
    "torch-extension": extension,
    "deepspeed-op": op,
    "triton-module": triton_module,
    "triton-kernel": triton_kernel,
    "triton-autotune": timings,
}
# The toy runs every check in `scripts/test`, and the real libraries run them under `ci/conformance`.
# A job never requests its tools' answers, and cannot miss them, so loader/watch/test_gate.py tests those.
# Nor can it miss Inductor's timings, which adapters/inductor/test_timings.py tests.
REQUESTED = ("toy-library", *(kind for kind in KINDS if kind not in ("tool-answers", "inductor-timings")))
BY_THE_JOB = [kind for kind in KINDS if KINDS[kind] == "inductor"]  # no builder can make these; ci/inductor runs them
MARKS = {kind: [pytest.mark.inductor if kind in BY_THE_JOB else pytest.mark.conformance] for kind in KINDS}
EVERY_KIND = [pytest.param(kind, marks=MARKS.get(kind, ())) for kind in REQUESTED]
pytestmark = pytest.mark.parametrize("kind", EVERY_KIND)


@pytest.fixture
def case(kind, site, request):
    made = CASES[kind](site, request)
    site.script(made.job)
    site.env.update(made.node)
    return made


def off_node(case):
    return dict.fromkeys(case.node)


def outcome(site, kind, case, mode="never", **options):
    """Run the job on a fresh node, and return the first event of the case's request."""
    site.new_node()
    site.run(mode, status=None, **options)
    return next(event for event in site.events() if (event["kind"], event["name"]) == (kind, case.name))


def without_its_kernel(site, kind):
    """Store Inductor's graph alone, as a job would otherwise miss that before it asks for the kernel."""
    if kind == "inductor-kernel":
        site.record()
        shutil.rmtree(site.store / "v1" / kind)
        site.new_node()


def test_it_survives_a_recipe(site, kind, case, bare):
    site.record("--save-recipe", "job.toml")
    if kind in BY_THE_JOB:
        site.opcache("copy", site.store.rename(site.folder / "recorded"), site.store, "--recipe", "job.toml")
    else:
        shutil.rmtree(site.store)
    site.new_node()
    site.opcache("warm", "--recipe", "job.toml", *case.flags, env=off_node(case))
    assert outcome(site, kind, case, under=bare)["event"] == "hit"
    assert {event["event"] for event in site.events()} == {"hit"}


def test_the_command_that_its_miss_prints_fills_it(site, kind, case):
    if kind == "triton-autotune":  # a job measures again rather than miss, so only `check` prints a command
        site.record("--save-recipe", "job.toml")
        shutil.rmtree(site.store / "v1" / kind)
        site.fill(site.opcache("check", "--recipe", "job.toml", status=3))
    else:
        without_its_kernel(site, kind)
        site.fill(site.miss())
    assert outcome(site, kind, case)["event"] == "hit"


def test_its_miss_event_is_enough_to_build_it_elsewhere(site, kind, case):
    if kind == "triton-autotune":
        site.opcache("warm", "triton", "--gpu", "9.0")
        assert outcome(site, kind, case, "kernels")["event"] == "build"  # it never misses
        return
    if kind == "inductor-trace":
        site.record()
        shutil.rmtree(site.store / "v1" / kind)
        assert outcome(site, kind, case)["event"] == "build"  # nor does this
        return
    without_its_kernel(site, kind)
    site.write("keeping.py", (site.folder / "job.py").read_text().replace("\ndef result", KEEP_ORDERS + "def result"))
    if kind == "compiler-run":  # the miss is in the process that stands in for the compiler
        in_stand_in = f"import json, os, sys\nif sys.argv[0].endswith('main.py'): exec({KEEP_ORDERS!r})"
        site.before_on("PYTHONPATH", site.write("keeping/sitecustomize.py", in_stand_in).parent)
    site.miss(script="keeping.py")
    name = "library" if kind == "compiler-run" else case.name  # a run is stored under what it makes
    assert json.loads((site.folder / "order.json").read_text())[:2] == [kind, name]
    site.new_node()
    site.script(BUILD_ORDER, "builder.py")
    if kind in BY_THE_JOB:
        assert site.call("python", "builder.py").result == "failed"  # and not a false success
        return
    assert site.call("python", "builder.py", env=off_node(case)).result == "built"
    assert outcome(site, kind, case)["event"] == "hit"


def test_each_input_of_its_key_makes_a_miss(site, kind, case):
    def built():
        """Return the inputs of the job's request, which must be one that the store lacked."""
        event = outcome(site, kind, case, "missing")
        assert event["event"] == "build"
        (manifest,) = site.manifests(event["build"])
        return {**manifest["fields"], "the files": manifest["sources"]}

    first = before = built()
    assert outcome(site, kind, case)["event"] == "hit"
    reached = set()
    for change in case.changes:
        change(site)
        after = built()
        reached |= {name for name in first if before.get(name) != after.get(name)}
        before = after
    assert {name for name, value in first.items() if value} - reached - FIXED <= case.unchanged
