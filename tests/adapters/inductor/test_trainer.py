"""A Hugging Face Trainer with `torch_compile=True`, on two ranks."""

import re
import shutil
import subprocess
import sys

import pytest
from adapters.inductor.conftest import outcomes, stock
from harness import ROOT, tool

pytestmark = pytest.mark.inductor


def test_it_runs_on_a_bare_node_with_stocks_bits_after_its_environment_and_itself_have_moved(site, bare):
    packages = tool(f"transformers-py3.{sys.version_info.minor}")
    wanted = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    code = f"import huggingface_hub as h; print(h.snapshot_download('distilbert/distilgpt2', allow_patterns={wanted}))"
    model = subprocess.check_output([sys.executable, "-c", code], cwd=packages, text=True).strip()
    site.before_on("PYTHONPATH", packages)
    site.env.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    shutil.copy(ROOT / "tests/data/compiled_trainer.py", site.write("first/train.py", ""))

    def launch(python, script):
        return (python, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2", script, model)

    def ends(ran):
        return sorted(re.findall(r"rank \d of 2 has weights .*", ran.out))

    apart = site.private_network()
    expected = ends(stock(site, *apart, *launch("python", "first/train.py")))
    assert len(expected) == 2
    assert ends(site.call(*apart, "opcache", "warm", "--", *launch("python", "first/train.py"))) == expected
    (site.folder / "first").rename(site.folder / "second")
    python = site.clone_environment("moved")
    site.new_node(remember_trials=False)
    never = (python, "-m", "opcache", "run", "--compile", "never", "--")
    assert ends(site.call(*apart, *bare, *never, *launch(python, "second/train.py"))) == expected
    assert set(outcomes(site, "graph")) == set(outcomes(site, "kernel")) == {"hit"}
