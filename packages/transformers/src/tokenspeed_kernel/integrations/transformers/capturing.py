"""The calls that a decoder on the meta device makes of its modules, and the form that `optimize` gives each."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.attention import Heads, is_attention
from tokenspeed_kernel.integrations.transformers.moe import holds_experts
from tokenspeed_kernel.integrations.transformers.probing import Mismatch, attempt, probing
from tokenspeed_kernel.integrations.transformers.recognition import replace_each
from tokenspeed_kernel.integrations.transformers.replacement import SCALARS, Form, form_of
from tokenspeed_kernel.integrations.transformers.skeleton import guarded
from tokenspeed_kernel.integrations.transformers.tracing import trace_decoder

_IMPLEMENTATION = "tskernel_capture"
_TOKENS = 7  # a prime, so that a tensor with rows for groups of tokens cannot pass for one with a row for each


@attrs.frozen
class Attended:
    """A call of transformers' attention interface."""

    heads: Heads
    cap: float
    sinks: bool
    after: int  # this many of the module's own calls


@attrs.define(eq=False)
class ModuleCall:
    name: str  # within its layer, or else within the decoder
    module: Any
    form: Form | None
    reason: str | None  # why it has no form, if it looked familiar
    inputs: list[Tensor]
    takes_sum: bool = False
    outputs: list[Tensor] = attrs.field(factory=list)
    gives_sum: bool = False
    calls: list[ModuleCall] = attrs.field(factory=list)
    attended: Attended | None = None

    @property
    def source(self) -> object:
        """The memory of its input, which views share. It is the `result` of the call that made that input."""
        return self.inputs[0].untyped_storage() if self.inputs else self

    @property
    def result(self) -> object:
        return self.outputs[0].untyped_storage() if self.outputs else self

    @property
    def rows(self) -> int | None:
        """Of its input, for each token. None if that is no whole number."""
        rows, rest = divmod(self.inputs[0].shape[:-1].numel(), _TOKENS)
        return rows if rows and not rest else None

    def walk(self) -> Iterator[ModuleCall]:
        yield self
        for call in self.calls:
            yield from call.walk()


@attrs.frozen
class Capture:
    layers: list[ModuleCall]  # those that are alike share one
    layers_name: str
    others: list[ModuleCall]  # the decoder's calls besides those


def capture(decoder: Any) -> Capture:
    """Only one layer of each kind is probed and run. The decoder is of no use afterwards."""
    lists = [(name, child) for name, child in decoder.named_children() if isinstance(child, nn.ModuleList)]
    if not lists:
        raise ValueError(f"{type(decoder).__name__} has no list of layers")
    layers_name, layers = max(lists, key=lambda pair: len(pair[1]))
    firsts: dict[Hashable, nn.Module] = {}
    with guarded("the model cannot be probed"), probing(decoder.device):
        trace = attempt(trace_decoder, decoder)
        windows = [None] * len(layers) if isinstance(trace, Mismatch) or trace.layers != layers_name else trace.windows
        twins = [firsts.setdefault((_kind(layer), at), layer) for layer, at in zip(layers, windows, strict=True)]
        names = {module: name for name, module in decoder.named_modules() if name.partition(".")[0] != layers_name}
        names |= {module: name for layer in firsts.values() for name, module in layer.named_modules()}
        reasons = replace_each(list(names), trace)

    recorder = _Recorder()
    for module, name in names.items():
        recorder.watch(module, name, reasons.get(module))
    for layer, twin in zip(layers, twins, strict=True):
        if layer is not twin:
            layer.forward = recorder.repeat(twin)
    AttentionInterface.register(_IMPLEMENTATION, _attention_function)
    AttentionMaskInterface.register(_IMPLEMENTATION, eager_mask)
    internals.set_attention(decoder.config, _IMPLEMENTATION)
    with guarded("the model does not run on the meta device"), torch.no_grad(), torch.device("meta"), recorder:
        # Without a cache, transformers reads the values of the positions.
        decoder(input_ids=torch.zeros(1, _TOKENS, dtype=torch.int64), use_cache=True)

    calls = recorder.root.calls[0].calls
    by_layer = {call.module: call for call in calls if call.module in twins}
    if len(by_layer) != len(firsts) or sum(call.module in by_layer for call in calls) != len(firsts):
        raise ValueError(f"{type(decoder).__name__} does not run each of its layers once")
    others = [call for call in calls if call.module not in by_layer]
    return Capture([by_layer[twin] for twin in twins], layers_name, others)


def _kind(layer: nn.Module) -> Hashable:
    """Equal for layers that differ only in their place."""
    found: list[object] = []
    for name, module in layer.named_modules():
        settings = internals.attributes(module).items()
        found += name, type(module), *((key, tensor.shape) for key, tensor in module.named_parameters(recurse=False))
        found += ((key, value) for key, value in settings if isinstance(value, SCALARS) and not _is_place(key))
    return tuple(found)


def _is_place(setting: str) -> bool:
    return setting.endswith(("layer_idx", "layer_id", "layer_number"))


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in (values if isinstance(values, tuple) else [values]) if isinstance(value, Tensor)]


def _attention_function(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    call: ModuleCall = module.tskernel_call
    heads = Heads(q.shape[1], k.shape[1], k.shape[3], v.shape[3])
    call.attended = Attended(heads, options.get("softcap") or 0.0, options.get("s_aux") is not None, len(call.calls))
    return v.new_empty(len(q), q.shape[2], heads.queries, heads.value_size), None


class _Recorder(TorchFunctionMode):
    """It also notes which tensors are sums, since a norm can do such an addition itself."""

    def __init__(self) -> None:
        super().__init__()
        self.root = self._current = ModuleCall("", None, None, None, [])
        self._results: dict[nn.Module, Any] = {}
        self._sums: set[object] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in ("add", "add_") and [tensor.numel() for tensor in _tensors(args)] == [result.numel()] * 2:
            self._sums.add(result.untyped_storage())
        elif name.endswith("_") and isinstance(result, Tensor):  # in place
            self._sums.discard(result.untyped_storage())
        return result

    def watch(self, module: Any, name: str, reason: str | None) -> None:
        form = form_of(module)

        def forward(*args: Any, **kwargs: Any) -> Any:
            parent, call = self._current, ModuleCall(name, module, form, reason, _tensors((*args, *kwargs.values())))
            parent.calls.append(call)
            call.takes_sum = call.source in self._sums
            self._current = module.tskernel_call = call
            if is_attention(module):  # What comes back from a cache is a copy, which would hide where it was made.
                kwargs = {key: None if key in internals.CACHE_NAMES else value for key, value in kwargs.items()}
            try:
                # The code of experts depends on the values of the routes.
                result = args[0].clone() if holds_experts(module) else type(module).forward(module, *args, **kwargs)
            except Exception as error:
                if name and not hasattr(error, "__notes__"):
                    error.add_note(f"in {name}")
                raise
            self._current, self._results[module] = parent, result
            call.outputs = _tensors(result)
            call.gives_sum = call.result in self._sums
            return result

        module.forward = forward

    def repeat(self, module: nn.Module) -> Callable[..., Any]:
        """A `forward` that gives what this module has given."""
        return lambda *args, **kwargs: self._results[module]
