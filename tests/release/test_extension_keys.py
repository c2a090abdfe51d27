"""An ordinary extension has the key that each release gave it, so that stored builds keep hitting."""

import json
import random
import sys

import pytest
from projects import Written, draw
from release.installed import RELEASES, release_folder

KEYS = """
    import opcache
    from opcache.adapters.torch.request import request_for, spec_of
    keys, variables = [], dict(os.environ)
    for job in json.load(open("jobs.json")):
        os.chdir(job["folder"])
        os.environ.clear()
        os.environ.update({**variables, **job["variables"]})
        usual = {"name": "a", "extra_cuda_cflags": None, "with_cuda": None, "is_standalone": False}
        keys.append(request_for(spec_of({**usual, "build_directory": "build", **job["arguments"]}), None).key)
    result([opcache.__file__, keys])
"""


@pytest.mark.parametrize("commit", RELEASES)
def test_generated_projects_keep_their_keys(site, commit):
    projects = [draw(random.Random(seed), ordinary=True) for seed in range(150)]
    # A computed include beside -iquote is one of the cases whose key had to change.
    projects = [one for one in projects if not {"computed", "-iquote"} <= set(one.values())]
    jobs = [Written(project, site.folder / str(seed)).job("never") for seed, project in enumerate(projects)]
    site.write("jobs.json", json.dumps(jobs))
    site.script(KEYS)
    released, theirs = site.call(sys.executable, "job.py", env={"PYTHONPATH": str(release_folder(commit))}).result
    checkout, ours = site.call(sys.executable, "job.py").result
    assert released != checkout
    assert ours == theirs
    assert len(set(ours)) > 100
