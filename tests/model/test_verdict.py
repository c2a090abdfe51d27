import pytest
from samples import Node, archive, request

from opcache.model.target import Target
from opcache.model.verdict import best_first, judge, judge_name


def verdict(node, wanted=None, **build):
    made = archive(**build)
    return judge(made.build, made.manifest, wanted or request(), node)


@pytest.mark.parametrize(
    ("built", "exact", "present", "fits"),
    [
        ("8.0", False, ["8.0"], True),
        ("8.0", False, ["8.9"], True),
        ("8.6", False, ["8.0"], False),
        ("8.0", False, ["9.0"], False),
        ("8.0", True, ["8.6"], False),
        ("10.0a", False, ["10.0"], True),
        ("10.0a", False, ["10.3"], False),
        ("12.0", False, ["10.0"], False),
        ("8.0", False, ["8.7"], False),
        ("8.6", False, ["8.7"], False),
        ("8.7", False, ["8.7"], True),
        ("8.7", False, ["8.9"], False),
        ("10.0", False, ["10.1"], False),
        ("10.0", False, ["10.3"], True),
        ("8.0", False, ["8.0", "8.6"], True),
        ("8.0", False, ["8.0", "9.0"], False),
        ("8.0+9.0", False, ["8.6", "9.0"], True),
        ("7.5+8.0", False, ["8.0"], False),
        ("gfx90a", False, ["gfx90a"], True),
        ("gfx90a", False, ["gfx942"], False),
        ("9.0", False, ["gfx90a"], False),
        ("9.0", False, [], True),
        ("9.0", False, None, False),
    ],
)
def test_a_build_must_fit_every_gpu_that_the_job_could_use(built, exact, present, fits):
    assert verdict(Node(present), gpu=built, exact=exact).accepted is fits


@pytest.mark.parametrize(("torch", "fits"), [("2.14.1+cu130", False), ("2.14.1+cu132", True), ("2.14.1", False)])
def test_a_jetson_runs_an_earlier_gpus_code_from_cuda_13_2_on(torch, fits):
    of = request(torch=torch)
    assert verdict(Node(["8.7"]), of, of=of, gpu="8.0").accepted is fits


@pytest.mark.parametrize(
    ("listed", "present", "built", "ptx", "fits"),
    [
        ("", "8.6", "8.0", ["8.0"], False),
        ("8.0", "8.6", "8.0", [], True),
        ("8.0", "8.6", "8.6", ["8.6"], False),
        ("8.0", "8.6", "8.6", None, True),  # by a release that noted no PTX
        ("8.0 8.6", "8.9", "8.0", [], False),
        ("8.0 8.6", "8.9", "8.6", [], True),
        ("7.5+PTX 8.0+PTX", "9.0", "8.0", ["8.0"], True),
        ("8.0+PTX", "9.0", "8.0", [], False),
        ("8.0+PTX", "9.0", "8.0", None, False),
        ("8.0", "9.0", "9.0", ["9.0"], True),  # nothing in the list runs there
        ("", "12.1", "12.1", ["12.0"], True),
        ("12.1", "12.1", "12.1", ["12.0"], False),
    ],
)
def test_an_extension_has_the_code_that_the_jobs_list_of_gpus_would_run(listed, present, built, ptx, fits):
    of, node = request(kind="torch-extension")._replace(gpu_list=listed.split()), Node([present])
    made = archive(of, gpu=built, exact=True)
    manifest = made.manifest._replace(needs=made.manifest.needs._replace(ptx=ptx))
    assert judge_name(made.build, node).accepted
    assert judge(made.build, manifest, of, node).accepted is fits


def test_gpus_are_not_asked_about_for_a_cpu_op():
    assert verdict(Node(AssertionError("asked")), cpu="x86-64-v3").accepted


def test_the_closest_gpu_wins_then_the_highest_cpu_level_then_the_lowest_digest():
    builds = [("x86-64-v3", "8.0"), ("x86-64-v4", "8.6"), ("x86-64-v2", "8.6"), ("x86-64-v3", "8.6")]
    verdicts = [verdict(Node(["8.9"]), cpu=cpu, gpu=gpu, content=text) for cpu, gpu in builds for text in (b"a", b"b")]
    ranked = best_first(verdicts)
    assert [v.manifest.needs.target for v in ranked[::2]] == [builds[3], builds[2], builds[0], builds[1]]
    assert ranked[0].build.digest < ranked[1].build.digest


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        ({"gpu": "8.0"}, "built for sm_80; this node has sm_90"),
        ({"cpu": "x86-64-v4"}, "built for x86-64-v4; this node's CPU is x86-64-v3"),
        ({"libraries": {"libaio.so.1": ()}}, "needs libaio.so.1, which this node lacks"),
        (
            {"libraries": {"libc.so.6": ("GLIBC_2.17", "GLIBC_2.38")}},
            "needs GLIBC_2.38 from libc.so.6; this node's is older",
        ),
        ({"of": request(torch="2.6.0")}, "built for torch 2.6.0; this is 2.5.1"),
        ({"of": request(sources={"a.cpp": "2" * 64})}, "built from another version of /here/a.cpp"),
        ({"of": request(sources={"b.h": "2" * 64})}, "built without /here/a.cpp; built with the now absent b.h"),
        ({"of": request(NVCC_APPEND_FLAGS="-G")}, "built for NVCC_APPEND_FLAGS -G; this is (none)"),
    ],
)
def test_a_rejection_says_what_differs(build, reason):
    assert verdict(Node(["9.0"], libraries={"libc.so.6": ["GLIBC_2.17"]}), **build).reason == reason


@pytest.mark.parametrize("cpu", [None, "x86-64", "x86-64-v4+aes+amx-tile", "armv8.2a+sm4", "power9le", "neoverse_v1"])
@pytest.mark.parametrize("gpu", [None, "8.0", "9.0a", "10.0+12.0a", "gfx90a", "gfx1100+gfx942"])
def test_a_target_is_read_back_from_its_label(cpu, gpu):
    assert Target.of_label(Target(cpu, gpu).label()) == Target(cpu, gpu)
