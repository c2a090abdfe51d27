"""Python code of the job's own that runs while a kernel compiles. Triton is real; the GPU is a stand-in."""

import shutil

import pytest
from harness import launching
from release.installed import RELEASES, release_folder

# Each route ends in its own four-digit number, which starts with the edition and shows in the kernel's IR.
DEEP = """
import dataclasses, functools

@functools.lru_cache
def called():
    return EDITION03

@dataclasses.dataclass(frozen=True)
class Table:
    rows: dict

    def row(self, name):
        return self.rows[name]

TABLE = Table({"a": EDITION04, "b": {"x", "y", "z"}})
"""
HELPERS = """
import dataclasses, deep, triton, triton.language as tl
from triton.language import core

def full(number, more):
    return core.full([], number, core.int32, **{name: one for name, one in more.items() if one is not None})

def builtin_for(number_of):
    @core.builtin
    def made(_semantic=None, _builder=None):
        return full(number_of(), {"_semantic": _semantic, "_builder": _builder})
    return made

@core.extern
def body(_semantic=None, _builder=None):
    return full(EDITION01, {"_semantic": _semantic, "_builder": _builder})

@core.builtin
def default(number=EDITION02, _semantic=None, _builder=None):
    return full(number, {"_semantic": _semantic, "_builder": _builder})

calls = builtin_for(lambda: deep.called())
reads = builtin_for(lambda: deep.TABLE.row("a"))
inner = builtin_for(lambda: EDITION05)
tl.added = builtin_for(lambda: EDITION06)
passed = builtin_for(lambda: EDITION07)

@core.builtin
def method(self, _semantic=None, _builder=None):
    return full(EDITION08, {"_semantic": _semantic, "_builder": _builder})
tl.tensor.added_method = method

@dataclasses.dataclass(frozen=True)
class Shape:
    rows: int

    @property
    def size(self):
        return EDITION09 * self.rows

if hasattr(triton, "constexpr_function"):
    @triton.constexpr_function
    def constant():
        return reached.number
    reached = type("Numbers", (), {"number": property(lambda _: EDITION10), "__repr__": lambda _: "Numbers"})()

    @core._aggregate
    class Pair:
        first: tl.constexpr

        @triton.constexpr_function
        def __init__(self, first):
            self.first = tl.constexpr(first)

        @core.builtin
        def second(self, _semantic=None):
            return full(EDITION11, {"_semantic": _semantic})
"""
ROUTES = {
    1: "body()",
    2: "helpers.default()",
    3: "helpers.calls()",
    4: "helpers.reads()",
    5: "through()",
    6: "tl.added()",
    7: "C()",
    8: "tl.load(x).added_method()",
    9: "C.size",
    10: "helpers.constant()",
    11: "helpers.Pair(1).second()",
}
KERNELS = """
import helpers, triton, triton.language as tl
from helpers import body

@triton.jit
def through():
    return helpers.inner()
""" + "".join(f"\n@triton.jit\ndef k{n}(x, C: tl.constexpr):\n    tl.store(x, {code})\n" for n, code in ROUTES.items())
JOB = """
    import helpers, kernels, re
    constants = {7: helpers.passed, 9: helpers.Shape(1)}
    compiled = [getattr(kernels, f"k{n}")[(1,)](x.int(), constants.get(n, 0)) for n in json.loads(os.environ["ROUTES"])]
    numbers = [int(re.search(r"constant (\\d{4}) ", kernel.asm["ttir"])[1]) for kernel in compiled]
"""


@pytest.fixture
def site(site):
    site.env["PYTHONDONTWRITEBYTECODE"] = "1"  # an edit within a second would go unseen
    return site


def write(site, edition, folder="."):
    for name, text in {"deep": DEEP, "helpers": HELPERS, "kernels": KERNELS}.items():
        site.write(f"{folder}/{name}.py", text.replace("EDITION", str(edition)))
    site.script(launching(JOB, "numbers"), f"{folder}/job.py")


def kernel_events(site):
    return [(event["name"], event["event"]) for event in site.events() if event["kind"] == "triton-kernel"]


@pytest.mark.matrix
@pytest.mark.every_triton
@pytest.mark.tritons((3, 4), (99, 0))  # 3.1, for one, refuses a helper that is not its own
def test_an_edited_helper_is_compiled_again_by_whatever_route_the_kernel_reaches_it(site, triton, on):
    routes = [1, 2, 3, 4, 5, 6, 8] + ([7, 9, 10, 11] if triton.version == (3, 6) else [])
    env = on("9.0", ROUTES=str(routes))
    for edition in (11, 22):
        write(site, edition)
        site.new_node()
        assert site.run("missing", env=env).result == [edition * 100 + route for route in routes]
    site.new_node()
    assert site.run("kernels", env=env).result == [2200 + route for route in routes]
    # Triton hashes the address of a helper that is passed as an argument.
    assert {event for name, event in kernel_events(site) if name != "k7"} == {"hit"}


@pytest.mark.slow
def test_a_recipe_rebuilds_kernels_with_helpers_at_another_path_and_an_edit_is_explained(site, on):
    write(site, 11, "project")
    routes = "[1, 3, 4, 5, 10, 11]"
    site.opcache(
        "warm", "--save-recipe", "project/r.toml", "--", "python", "project/job.py", env=on("9.0", ROUTES=routes)
    )
    shutil.rmtree(site.store)
    (site.folder / "project").rename(site.folder / "moved")
    site.opcache("warm", "--recipe", "moved/r.toml", "--gpu", "8.0")
    site.new_node()
    assert site.run(script="moved/job.py", env=on("8.0", ROUTES=routes)).result == [1101, 1103, 1104, 1105, 1110, 1111]
    write(site, 22, "moved")
    assert "another version of a Python helper" in site.miss(script="moved/job.py", env=on("8.0", ROUTES="[3]")).err


UNKNOWABLE = {
    'int(os.environ["NUMBER"])': "reads the environment",
    'int(os.getenv("NUMBER"))': "reads the environment",
    'int(open("number").read())': "calls open",
    "imports()": "imports own_kernels while it runs",
    "int(time.time() * 0)": "calls time.time",
    'getattr(deep, "called")()': "uses the module deep as a value",
}


def test_a_kernel_whose_helper_reads_what_no_key_can_hold_is_compiled_and_not_published(site, on):
    write(site, 11)
    site.write("number", "3")
    text = "import deep, helpers, os, time, triton, triton.language as tl\n"
    text += "def imports():\n    import own_kernels\n    return 1\n"
    for n, code in enumerate(UNKNOWABLE):
        text += f"h{n} = helpers.builtin_for(lambda: {code})\n@triton.jit\ndef k{n}(x):\n    tl.store(x, h{n}())\n"
    site.write("unknowable.py", text)
    site.script(
        launching(f"import unknowable\n[vars(unknowable)[f'k{{n}}'][(1,)](x) for n in range({len(UNKNOWABLE)})]")
    )
    ran = site.run("missing", env=on("9.0", NUMBER="3"))
    assert ran.result == len(UNKNOWABLE)
    for n, reason in enumerate(UNKNOWABLE.values()):
        assert f"k{n} is not cached: its helper h{n} {reason}" in ran.err
    assert not (site.store / "v1/triton-kernel").exists()


LINKED = """
import triton, triton.language as tl
from triton.language import core

@core.extern
def number(x, _semantic=None):
    return core.extern_elementwise("", "", [x], {(core.int32,): ("number", core.int32)}, True, _semantic=_semantic)

@triton.jit
def kernel(x):
    tl.store(x, number(tl.load(x)))
"""


def test_an_edited_library_in_extern_libs_is_compiled_again(site, on):
    site.write("linked.py", LINKED)
    code = "import linked\nkernel = linked.kernel[(1,)](x.int(), extern_libs={'own': os.path.abspath('own.ll')})"
    site.script(launching(code, "kernel.asm['ptx']"))
    for number in (1111, 2222):
        site.write("own.ll", f"define i32 @number(i32 %x) {{\n  ret i32 {number}\n}}\n")
        site.new_node()
        assert f", {number};" in site.run("missing", env=on("9.0")).result


ORDINARY = """
import collections, dataclasses, enum, math, torch, triton, triton.language as tl
from triton.language.extra import libdevice

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass(frozen=True)
class Sizes:
    block: int

    def unused(self):
        return open("nothing")

    def __len__(self):
        return 1

FAST, SIZES = tl.constexpr(Mode.FAST), tl.constexpr(Sizes(16))
Pair = collections.namedtuple("Pair", "a b")

@triton.constexpr_function
def log2(n):
    return int(math.log2(n))

@triton.jit
def twice(v):
    return v * 2

@triton.jit
def kernel(x: torch.Tensor, F: tl.constexpr, MODE: tl.constexpr, PAIR: tl.constexpr):
    if MODE == FAST:
        at = x + tl.arange(0, SIZES.value.block)
        tl.store(at, F(libdevice.sin(tl.load(at))).to(tl.float32) + tl.sum(tl.load(at)) + log2(8) + PAIR.a)
"""


@pytest.mark.parametrize("commit", RELEASES)
def test_kernels_with_no_helper_keep_the_keys_of_each_release(site, on, commit):
    site.write("ordinary.py", ORDINARY)
    code = """
        import opcache, ordinary
        ordinary.kernel[(1,)](x, ordinary.twice, ordinary.Mode.FAST, ordinary.Pair(1, 2))
        fill[(1,)](x, tl.float32)
    """
    site.script(launching(code, "opcache.__file__"))
    released = {"PYTHONPATH": f"{release_folder(commit)}:{site.env['PYTHONPATH']}"}
    theirs = site.run("missing", env=on("9.0", **released)).result
    site.new_node()
    assert site.run(env=on("9.0")).result != theirs
    assert kernel_events(site) == [("kernel", "hit"), ("fill", "hit")]


@pytest.mark.matrix
@pytest.mark.tritons((3, 0), (99, 0))
def test_a_helper_may_hold_one_of_tritons_enums(site, triton, on):
    site.script("""
        import triton.language as tl
        from opcache.adapters.triton.fingerprint import fingerprint
        modes = (tl.PropagateNan.ALL, tl.PropagateNan.NONE, tl.PropagateNan.ALL)
        result([fingerprint("helper", lambda mode=mode: mode) for mode in modes])
    """)
    first, other, again = site.call("python", "job.py", env=on("9.0")).result
    assert first == again != other
