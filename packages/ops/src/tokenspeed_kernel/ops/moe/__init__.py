"""Mixture of experts: plan a layer, prepare its weights and run it, and the routers on their own."""

from pkgutil import extend_path

__path__[:] = extend_path(__path__, __name__)

from tokenspeed_kernel.ops.moe.apply import moe_apply
from tokenspeed_kernel.ops.moe.checkpoints import prepare_experts
from tokenspeed_kernel.ops.moe.plan import moe_plan
from tokenspeed_kernel.ops.moe.preparation import moe_process_weights
from tokenspeed_kernel.ops.moe.routers import moe_sigmoid_bias_topk, moe_softmax_topk
from tokenspeed_kernel.profiling import kernel_scope

__all__ = [
    "kernel_scope",
    "moe_apply",
    "moe_plan",
    "moe_process_weights",
    "moe_sigmoid_bias_topk",
    "moe_softmax_topk",
    "prepare_experts",
]
