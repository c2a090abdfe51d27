"""Import DeepSpeed's op builders without the rest of it, as its own setup.py does. For child processes only.

`import deepspeed` takes seconds, probes every op, and can fail where there is no GPU, no nvcc or no HOME.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

from opcache.adapters.deepspeed.request import deepspeed_folder


def import_builders(accelerator: str) -> dict[str, Any]:
    """Return an instance of each op's builder, by the op's name."""
    root = deepspeed_folder()
    os.environ["DS_ACCELERATOR"] = accelerator
    package, ops = ModuleType("deepspeed"), ModuleType("deepspeed.ops")
    package.__path__, ops.__path__ = [root], [f"{root}/ops"]
    vars(package)["ops"] = ops
    # DeepSpeed does without each of these if importing it fails. A user's `op_builder` would replace its own.
    absent: dict[str, Any] = dict.fromkeys(("deepspeed.utils", "op_builder", "accelerator", "pynvml"))
    sys.modules.update({"deepspeed": package, "deepspeed.ops": ops, **absent})

    from deepspeed.ops.op_builder.all_ops import ALL_OPS

    return {name: builder for name, builder in ALL_OPS.items() if name != "deepspeed_not_implemented"}
