"""Hugging Face transformers models on tskernel's ops: `model = optimize(model)`."""

from tokenspeed_kernel.integrations.transformers.optimization import optimize, report, restore
from tokenspeed_kernel.integrations.transformers.reporting import Report

__all__ = ["Report", "optimize", "report", "restore"]
