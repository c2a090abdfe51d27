"""The job of `scripts/benchmark inductor` and `graphs`. It prints the time at which its first step ended, and its loss.

With MEGA_CACHE set, it loads that file first, or else saves it at its end.
"""

import os
import runpy
import sys
import time
from pathlib import Path

import torch


def small_transformer() -> float:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/compiled_step.py"))
    model, text = example["Model"](), torch.randint(example["VOCAB"], (example["BATCH"], example["LENGTH"] + 1))
    loss = torch.compile(model, fullgraph=True)(text[:, :-1].contiguous(), text[:, 1:].contiguous())
    loss.backward()
    return loss.item()


def distilgpt2() -> float:
    from transformers import AutoModelForCausalLM

    model, text = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), torch.randint(50_000, (1, 32))
    loss = torch.compile(model)(input_ids=text, labels=text).loss
    loss.backward()
    return loss.item()


def many_graphs() -> float:
    total = 0.0
    for size in range(100, 100 + int(sys.argv[2])):
        torch._dynamo.reset()
        total += torch.compile(lambda x: x + 1)(torch.ones(size)).sum().item()
    return total


torch.set_num_threads(1)
torch.manual_seed(0)
mega = Path(os.environ["MEGA_CACHE"]) if "MEGA_CACHE" in os.environ else None
if mega and mega.exists():
    torch.compiler.load_cache_artifacts(mega.read_bytes())
result = globals()[sys.argv[1]]()
print(time.time(), result.hex())
if mega and not mega.exists():
    mega.write_bytes(torch.compiler.save_cache_artifacts()[0])
