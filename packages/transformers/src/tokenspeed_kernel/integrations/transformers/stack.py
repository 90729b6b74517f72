"""A model's whole forward pass over a paged cache: no masks, no padding, and residual adds fused into the norms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.attention import Attention
from tokenspeed_kernel.integrations.transformers.kv import KV
from tokenspeed_kernel.integrations.transformers.norm import add_norm
from tokenspeed_kernel.integrations.transformers.probing import (
    SCALES,
    TOKENS,
    Call,
    Mismatch,
    calls_of,
    close,
    is_linear,
    mixer,
    noise,
    stand_in,
    stub,
)
from tokenspeed_kernel.integrations.transformers.replacement import SCALARS, form_of
from tokenspeed_kernel.integrations.transformers.tracing import Trace, by_name, cache_name


@attrs.frozen
class Variable:
    """An argument that differs from pass to pass: "hidden", "positions", "kv", or the index of a rotary call."""

    name: str | int


def _bind(arguments: Mapping[str, Any], values: Mapping[str | int, Any]) -> dict[str, Any]:
    return {name: values[value.name] if type(value) is Variable else value for name, value in arguments.items()}


@attrs.frozen
class Branch:
    """`x + after(body(before(x)))`, by the names of a layer's children."""

    before: str
    body: str
    after: str | None = None


@attrs.frozen
class Layer:
    module: nn.Module
    attention: Attention
    arguments: dict[str, Any]
    branches: tuple[Branch, Branch] | None  # attention and the MLP; None if the layer runs its own code

    def run(self, x: Tensor, residual: Tensor | None, values: Mapping[str | int, Any]) -> tuple[Tensor, Tensor | None]:
        """The hidden state is `x + residual`, both here and in the result. The next norm adds them."""
        kwargs, children = _bind(self.arguments, values), internals.children(self.module)
        if self.branches is None:
            return self.module(x if residual is None else x + residual, **kwargs), None
        for branch in self.branches:
            x, residual = add_norm(children[branch.before], x, residual)
            body = children[branch.body]
            if branch is self.branches[0] and form_of(body) is self.attention:
                x = self.attention.attend(body, x, kwargs, values["kv"])
            else:
                x = body(x)
                x = x[0] if isinstance(x, tuple) else x
            if branch.after is not None:
                x = children[branch.after](x)
        return x, residual


@attrs.frozen
class Stack:
    model: Any
    decoder: str  # its name in the model
    embedding: nn.Module
    rotaries: list[tuple[nn.Module, dict[str, Any]]]
    layers: list[Layer]
    norm: nn.Module
    output_type: Any

    @property
    def latent(self) -> bool:
        return any(layer.attention.latent for layer in self.layers)

    def hidden_states(self, input_ids: Tensor, position_ids: Tensor, kvs: Sequence[KV]) -> Tensor:
        """The last hidden states of tokens that are [1, T], from any number of requests."""
        x, residual = self.embedding(input_ids), None
        values: dict[str | int, Any] = {"hidden": x, "positions": position_ids}
        for index, (module, arguments) in enumerate(self.rotaries):
            values[index] = module(**_bind(arguments, values))
        for layer, values["kv"] in zip(self.layers, kvs, strict=True):
            x, residual = layer.run(x, residual, values)
        return add_norm(self.norm, x, residual)[0]

    def logits(self, input_ids: Tensor, position_ids: Tensor, kvs: Sequence[KV], rows: Tensor | None = None) -> Tensor:
        """[tokens, vocabulary], for all tokens or for these `rows`. The head and any cap are the model's own code."""
        hidden = self.hidden_states(input_ids, position_ids, kvs)
        output = self.output_type(last_hidden_state=hidden if rows is None else hidden[:, rows])
        model = internals.twin(self.model)
        children = internals.children(model)
        children[self.decoder] = stub(children[self.decoder], lambda *_, **__: output)
        logits: Tensor = model(input_ids=input_ids, return_dict=True).logits
        return logits[0]


def recognize_stack(model: Any, trace: Trace) -> Stack:
    children = internals.children(trace.decoder)
    name = next((name for name, child in model.named_children() if child is trace.decoder), None)
    if name is None or not model.can_generate():
        raise Mismatch("the model is not a decoder with a language model's head")
    if not trace.other_calls or len(trace.other_calls[-1].args) != 1:
        raise Mismatch("the decoder does not end in a norm")
    *others, last = trace.other_calls
    inputs = [*(call.kwargs.get("hidden_states") for call in trace.calls), last.args[0], trace.output.last_hidden_state]
    if not all(map(close, inputs, [trace.embedded, *(call.result for call in trace.calls), last.result])):
        raise Mismatch("the decoder does more than run its embedding, its layers and a norm")

    rotary_calls = [by_name(children[call.name], call) for call in others if isinstance(call.result, tuple)]
    rotaries = [(children[call.name], _template(call, trace, [])) for call in rotary_calls]
    caches = DynamicCache(config=model.config).layers
    layers = []
    for index, (module, call) in enumerate(zip(children[trace.layers], trace.calls, strict=True)):
        forms = {name: form for name, child in module.named_children() if isinstance(form := form_of(child), Attention)}
        if len(forms) != 1:
            raise Mismatch(f"layer {index} does not have exactly one recognized attention module")
        ((child, attention),) = forms.items()
        if attention.layer != index or len(caches) != len(trace.calls) or not _holds(caches[index], attention):
            raise Mismatch(f"layer {index} has a cache of another kind than keys and values")
        arguments = _template(call, trace, rotary_calls)
        del arguments["hidden_states"]
        layers.append(Layer(module, attention, arguments, None))
        layers[-1] = attrs.evolve(layers[-1], branches=_branches(layers[-1], child, call, trace))

    stack = Stack(model, name, children[trace.embedding], rotaries, layers, children[last.name], type(trace.output))
    _check_head(stack, trace)
    return stack


def _holds(cache: Any, attention: Attention) -> bool:
    """Whether this layer of transformers' cache keeps every key that attention may see."""
    if type(cache) is DynamicSlidingWindowLayer:
        return bool(0 <= attention.window_left < cache.sliding_window)
    return type(cache) is DynamicLayer


def _template(call: Call, trace: Trace, rotary_calls: Sequence[Call]) -> dict[str, Any]:
    """The arguments of a call, with variables for those that a pass supplies."""
    known = {id(rotary.result): Variable(index) for index, rotary in enumerate(rotary_calls)}
    known |= {id(trace.cache): Variable("kv"), id(trace.position_ids): Variable("positions")}
    arguments = {}
    for name, value in call.kwargs.items():
        if name == "attention_mask" or isinstance(value, SCALARS):
            arguments[name] = None if name == "attention_mask" else value
        elif id(value) in known:
            arguments[name] = known[id(value)]
        elif name == "hidden_states" or close(value, trace.embedded):
            arguments[name] = Variable("hidden")
        else:
            raise Mismatch(f"the decoder passes on {name}, which is not a position or a hidden state")
    return arguments


def _branches(layer: Layer, attention: str, call: Call, trace: Trace) -> tuple[Branch, Branch] | None:
    """Runs the layer with a random function for each child, to see whether it is two residual branches."""
    width, cache = trace.embedded.shape[-1], KV()  # A layer that asks its cache for anything fails on this one.
    call = call._replace(kwargs={name: cache if value is trace.cache else value for name, value in call.kwargs.items()})

    def opaque(name: str, child: nn.Module, returns_pair: bool) -> nn.Module:
        mix = mixer(width, width)

        def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            if name != attention and any(value is cache for value in (*args, *kwargs.values())):
                raise Mismatch(f"a layer's {name} uses the cache")
            result = mix(hidden_states).sin()
            return (result, None) if returns_pair else result

        return stub(child, forward)

    children = {
        name: child for name, child in layer.module.named_children() if not isinstance(child, nn.Dropout | nn.Identity)
    }
    inputs = [noise(1, TOKENS, width) * scale for scale in SCALES]
    # Some MLPs also return their router's scores, and then the layer unpacks a pair.
    for paired in sorted(children, key=lambda name: name != attention):
        stubs = {name: opaque(name, child, name in (attention, paired)) for name, child in children.items()}
        probe, calls = stand_in(layer.module, **stubs), calls_of(stubs.items())
        try:
            results = [probe(**call.kwargs | {"hidden_states": x}) for x in inputs]
        except (AttributeError, TypeError, ValueError):
            continue
        if all(isinstance(result, Tensor) for result in results):
            break
    else:
        raise Mismatch(f"{type(layer.module).__name__} does not run on a probe")

    calls = calls[: len(calls) // len(inputs)]
    passed = next(made.kwargs for made in calls if made.name == attention)
    if internals.cache_in(passed) is not cache:
        raise Mismatch(f"{type(layer.module).__name__} does not pass the cache to its attention")
    half, names = len(calls) // 2, [made.name for made in calls]
    if len(calls) not in (4, 6) or names[1] != attention:
        return None
    # Attention must get the layer's own arguments, and the other children one tensor.
    given = call.kwargs | {"hidden_states": passed.get("hidden_states")}
    if any(value is not given.get(name) for name, value in passed.items()):
        return None
    if passed.get("position_embeddings") is not given.get("position_embeddings"):
        return None
    if any(len(made.args) != 1 or made.kwargs for made in calls if made.name != attention):
        return None
    branches = Branch(*names[:half]), Branch(*names[half:])
    ours = Layer(probe, layer.attention, {}, branches)
    matches = all(close(sum(ours.run(x, None, {})), y) for x, y in zip(inputs, results, strict=True))
    return branches if matches else None


def _check_head(stack: Stack, trace: Trace) -> None:
    """The model must hand its inputs to the decoder as they are, and make its logits from the result alone."""
    seen: dict[str, Any] = {}

    def decoder(input_ids: Tensor, **kwargs: Any) -> Any:
        seen.update(kwargs, input_ids=input_ids)
        return stack.output_type(last_hidden_state=trace.embedded)

    head = stack.model.get_output_embeddings()
    if not is_linear(head):
        raise Mismatch("the model's head is not a linear layer")
    probe = stand_in(stack.model, **{stack.decoder: stub(trace.decoder, decoder)})
    ids = torch.arange(TOKENS)[None]
    inputs = {"input_ids": ids, "position_ids": trace.position_ids, cache_name(stack.model): trace.cache}
    logits = probe(**inputs, return_dict=True).logits
    if not all(seen.get(name) is value for name, value in inputs.items()):
        raise Mismatch("the model changes its inputs before its decoder gets them")
    if not close(probe(input_ids=ids[:, :1], return_dict=True).logits, logits):
        raise Mismatch("the model's logits depend on more than its decoder's result")
