"""Comparing a quantized model with the float32 model that it stands for."""

import torch
import transformers

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import optimize, report
from tokenspeed_kernel.integrations.transformers.quantized import QuantizedModule

IDS = torch.randint(2, 96, (2, 12), generator=torch.Generator().manual_seed(1))


def error(logits, expected):
    """Rounding may route a token to another expert, hence the median."""
    return ((logits.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def forward_error(ours, theirs):
    return error(ours(IDS.to(ours.device)).logits, theirs(IDS).logits)


def assert_follows(ours, theirs, bound):
    """Before `optimize`, after it, and in the fast loop."""
    assert forward_error(ours, theirs) < bound
    assert forward_error(optimize(ours), theirs) < bound
    logits = []
    record = [lambda _, scores: logits.append(scores) or scores]
    ids = ours.generate(IDS.to(ours.device), max_new_tokens=4, logits_processor=record).cpu()
    assert report(ours).last_fallback is None
    assert error(torch.stack(logits, dim=1), theirs(ids).logits[:, -5:-1]) < bound


def quantized(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, QuantizedModule)}


def held(model):
    """The bytes of every allocation that the model's modules can reach."""
    storages, seen, queue = {}, set(), list(model.modules())
    while queue:
        if id(value := queue.pop()) in seen or isinstance(value, type):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        elif isinstance(value, tk.QuantizedWeight):
            queue += value.tensors().values()
        elif isinstance(value, dict | list | tuple):
            queue += value.values() if isinstance(value, dict) else value
        elif not isinstance(value, transformers.PreTrainedModel):
            queue += getattr(value, "__dict__", {}).values()
    return sum(storages.values())
