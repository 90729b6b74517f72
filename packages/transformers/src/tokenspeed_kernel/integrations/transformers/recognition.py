"""Probing each module of a model, and replacing the `forward` of those that are recognized."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
from torch import nn

from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.attention import is_attention, recognize_attention
from tokenspeed_kernel.integrations.transformers.linear import recognize_linear
from tokenspeed_kernel.integrations.transformers.mlp import recognize_mlp
from tokenspeed_kernel.integrations.transformers.moe import recognize_experts, recognize_router
from tokenspeed_kernel.integrations.transformers.norm import recognize_norm
from tokenspeed_kernel.integrations.transformers.probing import Mismatch, attempt, probing
from tokenspeed_kernel.integrations.transformers.quantized_experts import recognize_loaded
from tokenspeed_kernel.integrations.transformers.replacement import FLOATS, Form, Replacement
from tokenspeed_kernel.integrations.transformers.stack import Stack, recognize_stack
from tokenspeed_kernel.integrations.transformers.tracing import Trace, trace_decoder

# Each returns None for a module that is plainly of another kind, and raises Mismatch for one that fails its probe.
_RECOGNIZERS = recognize_loaded, recognize_experts, recognize_router, recognize_linear, recognize_norm, recognize_mlp


@attrs.frozen
class Recognition:
    reasons: dict[nn.Module, str]  # why a module that looked familiar was left
    stack: Stack | str  # or why there is none


def replace_modules(model: Any) -> Recognition:
    remove_replacements(model)
    with probing(model.device):
        trace = attempt(trace_decoder, model)
        reasons = replace_each(list(model.modules()), trace)
        stack = trace if isinstance(trace, Mismatch) else attempt(_recognize_stack, model, trace)
    return Recognition(reasons, str(stack) if isinstance(stack, Mismatch) else stack)


def replace_each(modules: Sequence[nn.Module], trace: Trace | Mismatch) -> dict[nn.Module, str]:
    """Under `probing`, for modules that are listed after their parents. Returns why some were left."""
    reasons = {}
    # Children come first, since a parent's form depends on theirs.
    for module in reversed(modules):
        form = attempt(_recognize, module, trace)
        if isinstance(form, Mismatch):
            reasons[module] = str(form)
        elif form is not None:
            module.forward = Replacement(module, form)
    return reasons


def remove_replacements(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), Replacement):
            del module.forward
            internals.forget(module)


def _is_patched(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and not isinstance(forward, Replacement)


def _recognize(module: nn.Module, trace: Trace | Mismatch) -> Form | None:
    if _is_patched(module):
        raise Mismatch("something else has replaced its forward")
    for parameter in module.parameters(recurse=False):
        if type(parameter) is not nn.Parameter:
            raise Mismatch(f"it has a parameter of type {type(parameter).__name__}")
    if is_attention(module):
        form: Form | None = _recognize_attention(module, trace)
    else:
        form = next(filter(None, (recognize(module) for recognize in _RECOGNIZERS)), None)
    # A probe runs the code of the children's classes.
    for name in form.absorbed(module) if form else ():
        if any(map(_is_patched, internals.children(module)[name].modules())):
            raise Mismatch(f"something else has replaced the forward of its {name}")
    return form


def _recognize_attention(module: nn.Module, trace: Trace | Mismatch) -> Form:
    if isinstance(trace, Mismatch):
        raise Mismatch(f"its masks are unknown, because of the decoder: {trace}")
    for layer, call, window in zip(getattr(trace.decoder, trace.layers), trace.calls, trace.windows, strict=True):
        if any(module is part for part in layer.children()):
            if window is None:
                raise Mismatch("its mask is neither causal nor a sliding window")
            return recognize_attention(module, trace.embedded.shape[-1], window, call.kwargs)
    raise Mismatch("it is not the attention of a decoder layer")


def _recognize_stack(model: Any, trace: Trace) -> Stack:
    if model.dtype not in FLOATS:
        raise Mismatch(f"the ops do not take {model.dtype}")
    if any(map(_is_patched, [model, trace.decoder, *getattr(trace.decoder, trace.layers)])):
        raise Mismatch("something else has replaced the forward of the model or of a layer")
    return recognize_stack(model, trace)
