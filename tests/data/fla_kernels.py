"""Run one of flash-linear-attention's autotuned operations on the stand-in GPU, and print the number of launches."""

import stand_in_device
import torch
import triton
from fla.ops.simple_gla import fused_recurrent_simple_gla

triton.runtime.driver.active.get_benchmarker = lambda: lambda call, quantiles: [call() or 1] * 3
q, k, v = torch.ones(3, 1, 16, 2, 16).unbind()
fused_recurrent_simple_gla(q, k, v, g=torch.zeros(1, 16, 2))
print("RESULT", stand_in_device.launches())
