"""Hugging Face transformers models on tskernel's ops: `model = optimize(model)`.

Importing it also lets `from_pretrained` load the quantized checkpoints for which no other library is installed.
"""

from tokenspeed_kernel.integrations.transformers.internals import offer_checkpoints
from tokenspeed_kernel.integrations.transformers.loading import choose_quantizer
from tokenspeed_kernel.integrations.transformers.optimization import optimize, report, restore
from tokenspeed_kernel.integrations.transformers.quantizer import TskernelConfig
from tokenspeed_kernel.integrations.transformers.reporting import Report

__all__ = ["Report", "TskernelConfig", "optimize", "report", "restore"]

offer_checkpoints(choose_quantizer)
