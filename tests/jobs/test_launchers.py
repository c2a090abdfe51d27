"""The main job under each launcher, on nodes with no compiler."""

import os
import shutil

import pytest
from harness import APART, BIN, ROOT

pytestmark = pytest.mark.xdist_group("main job")
JOB = ROOT / "examples/zero2_offload.py"


@pytest.fixture
def site(main_job_site):
    return main_job_site


def assert_trained(site, ran, ranks):
    assert len(ran.losses) == ranks
    assert all(losses[-1] < losses[0] for losses in ran.losses)
    assert [(e["event"], e["name"]) for e in site.events()].count(("hit", "cpu_adam")) == ranks
    assert {event["event"] for event in site.events()} == {"hit"}


@pytest.mark.slow
def test_deepspeeds_launcher(site, bare):
    command = ("opcache", "run", "--", "deepspeed", "--num_accelerators", "1", JOB)
    assert_trained(site, site.call(*site.private_network(), *bare, *command), 1)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[BIN / "deepspeed"], [BIN / "python", "-m", "deepspeed.launcher.runner"]])
def test_deepspeeds_launcher_on_two_hosts_which_get_few_of_its_variables(site, launcher):
    if os.geteuid() or not all(shutil.which(name, path=site.env["PATH"]) for name in ("sshd", "pdsh")):
        pytest.skip("needs root, sshd and pdsh")
    store = site.store.rename(site.folder / "a store, (moved)")
    site.write("hostfile", "one slots=1\ntwo slots=1\n")
    site.write("opcache.toml", f"store = {str(store)!r}\nnode_dir = 'local'")
    hosts = (*APART, ROOT / "tests/data/two-hosts", site.folder)
    launch = (*launcher, "--hostfile", "hostfile", JOB)
    ran = site.call(*hosts, "opcache", "run", "--", *launch, env={"OPCACHE_STORE": None, "OPCACHE_NODE_DIR": None})
    assert_trained(site, ran, 2)
    assert {event["host"] for event in site.events()} == {"one", "two"}


@pytest.mark.slow
def test_srun_inside_opcache_run(site, slurm):
    ranks = "RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
    command = ("srun", "-p", "train", "-n", "2", "sh", "-c", f"! command -v g++ && {ranks} python {JOB}")
    ran = site.call(*slurm.inside, "opcache", "run", "--", *command, env=slurm.env)
    assert_trained(site, ran, 2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_processes_that_the_job_starts_itself(site, bare, method):
    site.script(f"""
        import runpy, deepspeed, torch.multiprocessing
        def rank(number):
            os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE="2")
            runpy.run_path({str(JOB)!r})
        if __name__ == "__main__":
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
            torch.multiprocessing.start_processes(rank, nprocs=2, start_method={method!r})
    """)
    ran = site.run(under=[*site.private_network(), *bare])
    assert_trained(site, ran, 2)
    assert ran.err.count("loaded from the cache") == 1
