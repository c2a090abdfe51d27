"""Generated extension projects, under opcache and under cold stock torch: the result is equal, or it is a miss."""

import json
import random
import shutil
import subprocess
import sys

import pytest
from harness import ROOT
from projects import Written, changed, draw

CHANGES = 8  # to each project, one at a time
QUICK = (0, 1, 69, 77)  # 69 has an $ORIGIN runpath, and 77 a conda prefix on CPATH
SEEDS = [pytest.param(seed, marks=[] if seed in QUICK else [pytest.mark.slow]) for seed in range(200)]


@pytest.fixture(scope="module")
def run(new_site):
    site = new_site()
    stock = site.folder / "stock"
    with (site.folder / "output").open("w") as output:
        command = (sys.executable, ROOT / "tests/data/forked_jobs.py")
        env = {"TORCH_EXTENSIONS_DIR": str(stock), "OPCACHE_LOG": None}
        server = site.start(*command, env=env, stdin=subprocess.PIPE, stderr=output)

    def run(project, folder, mode):
        shutil.rmtree(stock, ignore_errors=True)
        job = Written(project, folder / "project").job(mode)
        job["variables"]["OPCACHE_STORE"] = str(folder / "store")
        print(json.dumps(job), file=server.stdin, flush=True)
        answer = json.loads(server.stdout.readline())
        assert "crash" not in answer, (site.folder / "output").read_text()[-3000:]
        return answer

    with server:
        yield run


@pytest.mark.parametrize("seed", SEEDS)
def test_a_project_with_one_thing_changed_gives_stocks_result_or_a_miss(run, tmp_path, seed):
    chance = random.Random(seed)
    project = draw(chance)
    stock, built = run(project, tmp_path, None), run(project, tmp_path, "missing")
    assert built.get("value") == stock.get("value"), f"{stock}\n{built}"
    again = run(project, tmp_path, "never")
    if "value" in stock and project["assembler"] != "macro":
        assert again == stock, again.get("miss")
    for _ in range(CHANGES):
        what, other = changed(chance, project)
        served = run(other, tmp_path, "never")
        if "miss" not in served:
            cold = run(other, tmp_path, None)
            assert served.get("value") == cold.get("value"), (
                f"{what}: {project[what]} -> {other[what]}\n{served}\n{cold}"
            )
