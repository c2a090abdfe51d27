"""Fine-tune the model in argv[1] with a Hugging Face Trainer under torch.compile. Each rank prints its result."""

import hashlib
import os
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

set_seed(0)
arguments = TrainingArguments(
    "out",
    max_steps=3,
    logging_steps=1,
    per_device_train_batch_size=1,
    save_strategy="no",
    report_to="none",
    use_cpu=True,
    ddp_backend="gloo",
    torch_compile=True,
)
torch.set_num_threads(1)  # more may add gradients in any order
tokens = AutoTokenizer.from_pretrained(sys.argv[1])("A graph that was lowered once is not lowered again.")["input_ids"]
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
rows = [tokens[start:] + tokens[:start] for start in range(8)]
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train()
digest = hashlib.sha256(b"".join(one.detach().numpy().tobytes() for one in model.parameters())).hexdigest()[:16]
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
sys.stdout.write(f"\nrank {os.environ['RANK']} of {arguments.world_size} has weights {digest} after {losses}\n")
