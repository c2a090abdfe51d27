"""ci/gpu never reports success unless every test ran on a GPU."""

import shutil

import pytest
from harness import ROOT


def test_with_no_gpu_it_fails_and_runs_no_test(site):
    for name in ("ci/gpu", "tests/data/find_gpu.py"):
        shutil.copy(ROOT / name, site.write(name, ""))
    assert "run `ci/gpu prepare`" in site.call("ci/gpu", status=1).err
    site.write(".gpu/complete", "")
    ran = site.call("ci/gpu", status=1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert ("found no GPU that works" in ran.err, ran.out) == (True, "")


@pytest.mark.parametrize(
    ("tests", "status"),
    [("<testcase name='a'><skipped/></testcase>", 0), ("", 0), ("<testcase name='a'/>", 124)],
    ids=["skipped", "none", "out of time"],
)
def test_a_run_that_is_not_whole_fails_and_prints_nothing_for_the_docs(site, tests, status):
    site.write("results.xml", f"<testsuite>{tests}</testsuite>")
    ran = site.call("python", ROOT / "ci/gpu_report.py", ".", status, 60, "all", status=1)
    assert ("not every test ran and passed" in ran.err, ran.out) == (True, "")
