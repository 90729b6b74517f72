"""The calls that a model or an engine makes, for tuning, timing and warming up."""

from tokenspeed_kernel.benchmark.weight_formats import WEIGHT_FORMATS
from tokenspeed_kernel.workloads.calls import model_workloads
from tokenspeed_kernel.workloads.captured import captured_workloads
from tokenspeed_kernel.workloads.loading import load_model
from tokenspeed_kernel.workloads.model import Model
from tokenspeed_kernel.workloads.warmup import WarmUp, warm_up

__all__ = ["WEIGHT_FORMATS", "Model", "WarmUp", "captured_workloads", "load_model", "model_workloads", "warm_up"]
