"""The main job: real DeepSpeed ops, built once here, and real training on a node with no compiler."""

import pytest
from harness import MAIN_JOB, ROOT

from opcache.environment.torch import installed_torch

pytestmark = pytest.mark.xdist_group("main job")
EXAMPLE = ROOT / "examples"
RANKS = 1 if installed_torch(None).version.startswith("2.1.") else 2  # whose gloo cannot gather into a tensor
TRAIN = ("torchrun", "--standalone", "--nproc_per_node", RANKS, EXAMPLE / "zero2_offload.py")


@pytest.fixture
def site(main_job_site):
    return main_job_site


@pytest.mark.matrix
def test_it_trains_on_a_bare_node_from_a_read_only_store_and_nothing_compiles(site, bare):
    assert set(site.opcache("warm", "--json", *MAIN_JOB).statuses.values()) == {"cached"}
    assert set(site.call(*bare, "opcache", "check", "--json", *MAIN_JOB).statuses.values()) == {"hit"}
    ran = site.call(*site.read_only(site.store), *bare, "opcache", "run", "--", *TRAIN)
    assert (
        sorted((e["event"], e["name"]) for e in site.events())
        == [("hit", "cpu_adam")] * RANKS + [("hit", "deepspeed_shm_comm")] * RANKS
    )
    assert ran.err.count("2 loaded from the cache (cpu_adam, deepspeed_shm_comm), 0 compiled, 0 missed") == 1

    site.script("""
        import torch
        from deepspeed.runtime.constants import GRADIENT_CLIPPING_DEFAULT
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))
        optimizer, inputs, found = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0), torch.randn(8, 64), []
        for _ in range(5):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), GRADIENT_CLIPPING_DEFAULT or float("inf"))
            optimizer.step()
            found.append(loss.item())
        result(found)
    """)
    assert (
        ran.losses
        == [pytest.approx(site.call("python", "job.py", env={"DS_ACCELERATOR": "cpu"}).result, abs=0.011)] * RANKS
    )


@pytest.mark.slow
def test_the_losses_equal_stock_deepspeeds(site, bare):
    stock = site.call(*TRAIN, env={"TORCH_EXTENSIONS_DIR": str(site.folder / "stock")})
    assert len(stock.losses) == 2
    assert site.call(*bare, "opcache", "run", "--", *TRAIN).losses == stock.losses
    # What opcache is for: the same node cannot even use stock's own warm folder.
    assert site.call(*bare, *TRAIN, env={"TORCH_EXTENSIONS_DIR": str(site.folder / "stock")}, status=None).status


@pytest.mark.matrix
def test_it_trains_after_the_environment_moved_and_with_no_writable_home(site, bare):
    python = site.clone_environment("moved")
    (site.folder / "home").mkdir()
    command = [python, "-m", "opcache", "run", "--compile", "never", "--", python, EXAMPLE / "zero2_offload.py"]
    ran = site.call(*site.read_only(site.folder / "home"), *bare, *command, env={"HOME": str(site.folder / "home")})
    assert len(ran.losses) == 1
    assert [event["event"] for event in site.events()] == ["hit", "hit"]
