"""`optimize`, and the state that it keeps on a model."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokenspeed_kernel.integrations.transformers import batching, generation, internals
from tokenspeed_kernel.integrations.transformers.adoption import adopt
from tokenspeed_kernel.integrations.transformers.decoding import Decoder
from tokenspeed_kernel.integrations.transformers.generation import Unsupported
from tokenspeed_kernel.integrations.transformers.recognition import remove_replacements, replace_modules
from tokenspeed_kernel.integrations.transformers.replacement import (
    SCALARS,
    Replacement,
    form_of,
    has_training_mode,
    is_inference,
)
from tokenspeed_kernel.integrations.transformers.reporting import Report, make_report
from tokenspeed_kernel.integrations.transformers.stack import Stack

M = TypeVar("M", bound=nn.Module)

_ATTRIBUTE = "tskernel_optimization"
_METHODS = "generate", "init_continuous_batching"
logger = logging.getLogger(__name__)


def optimize(model: M) -> M:
    """Runs a transformers model on tskernel's ops, and its `generate` in CUDA graphs. It changes the model in place.

    What is not recognized stays as it is; `report` says what and why. Raises ValueError for a model that is spread
    over several devices, or that compressed-tensors holds in a form that cannot be taken over.
    """
    if not isinstance(model, PreTrainedModel):
        hint = "; pass its get_base_model()" if hasattr(model, "get_base_model") else ""
        raise TypeError(f"optimize takes a transformers PreTrainedModel, not a {type(model).__name__}{hint}")
    if (problem := _placement_problem(model)) is not None:
        raise ValueError(f"optimize: {problem}")
    restore(model)
    adopt(model)
    optimization = Optimization(model)
    setattr(model, _ATTRIBUTE, optimization)
    for name in _METHODS:
        if model.can_generate() and name not in vars(model):
            setattr(model, name, getattr(optimization, name))
    logger.info("%s", report(model))
    return model


def report(model: nn.Module) -> Report:
    """What `optimize` replaced in this model, what it left, and whether `generate` takes the fast loop."""
    optimization: Optimization | None = vars(model).get(_ATTRIBUTE)
    if optimization is None:
        raise ValueError(f"report: this {type(model).__name__} is not optimized; call optimize(model) first")
    return make_report(model, optimization.recognition, optimization.last_fallback)


def restore(model: M) -> M:
    """Undoes `optimize`, and frees the KV cache and the CUDA graphs that it kept."""
    optimization = vars(model).pop(_ATTRIBUTE, None)
    if optimization is not None:
        _drop_manager(model)
        remove_replacements(model)
        for name in _METHODS:
            if getattr(vars(model).get(name), "__self__", None) is optimization:
                delattr(model, name)
    return model


def _drop_manager(model: Any) -> None:
    """The one that `generate_batch` keeps on request. Its graphs hold the addresses of the weights."""
    if hasattr(model, "destroy_cached_continuous_batching_manager"):
        model.destroy_cached_continuous_batching_manager()


def _placement_problem(model: Any) -> str | None:
    name = type(model).__name__
    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        return f"{name} is sharded by tensor parallelism or FSDP, and only a model on one device is supported"
    devices = {str(parameter.device) for parameter in model.parameters()}
    offloaded = "disk" in (getattr(model, "hf_device_map", None) or {}).values()
    if len(devices) > 1 or offloaded:
        places = ", ".join(sorted(devices | ({"disk"} if offloaded else set())))
        return f"{name} is spread over {places}; load it onto one device, such as with device_map='cuda'"
    if model.device.type not in ("cuda", "cpu", "meta"):
        return f"{name} is on {model.device}, for which there are no kernels"
    return None


class Optimization:
    """It owns the model's cache and graphs, and renews them when the model has changed."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.last_fallback: str | None = None
        self._lock = threading.Lock()
        self._decoder: Decoder | None = None
        self._structure: object = None
        self._state: object = None
        self._refresh()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model gets a cache and graphs of its own."""
        return vars(self) | {"_lock": None, "_decoder": None, "_state": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `generate`, with the fast loop where that gives the same result."""
        model = self.model
        if (reason := internals.overridden_step(model)) is not None:
            self.last_fallback = reason
            return type(model).generate(model, *args, **kwargs)
        self.last_fallback = "the call is neither greedy search nor sampling"
        return type(model).generate(internals.with_loop(model, _loop), *args, **kwargs)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' manager for `generate_batch` and for its server, on our paged attention where that can be."""
        self.model.eval()  # as the manager would
        try:
            with self._lock, torch.no_grad():
                stack = self._stack()
            return batching.start_manager(stack, *args, **kwargs)
        except Unsupported as reason:
            logger.warning("tskernel: continuous batching uses transformers' own attention: %s", reason)
        return type(self.model).init_continuous_batching(self.model, *args, **kwargs)

    def loop(self, input_ids: Tensor, **kwargs: Any) -> Any:
        arguments = dict(kwargs)
        names = "logits_processor", "stopping_criteria", "generation_config", "streamer", "synced_gpus", "tokenizer"
        processors, criteria, config, streamer, synced, _ = (arguments.pop(name, None) for name in names)
        with contextlib.ExitStack() as held:
            try:
                if synced:
                    raise Unsupported("the call sets synced_gpus")
                held.enter_context(self._exclusively())
                stack = self._stack()
                prompts = generation.read_prompts(stack, input_ids, config, arguments)
                decoder = self._decoder_for(stack, prompts, config)
            except Unsupported as reason:
                self.last_fallback = str(reason)
            else:
                self.last_fallback = None
                return generation.generate(decoder, prompts, processors, criteria, config, streamer)
        return internals.stock_loop(self.model)(input_ids, **kwargs)

    def _decoder_for(self, stack: Stack, prompts: generation.Prompts, config: Any) -> Decoder:
        is_new, self._decoder = self._decoder is None, self._decoder or Decoder(stack)
        with contextlib.suppress(torch.OutOfMemoryError):
            generation.reserve(self._decoder, prompts, config)
            if is_new and self._decoder.captures:
                self._decoder.warm_up()
            return self._decoder
        self._decoder = None
        raise Unsupported("the paged cache did not fit in memory")

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise Unsupported("another call of generate is using the cache")
        device = self.model.device
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                yield
        finally:
            self._lock.release()
            if device.type == "cuda":  # A step may still be running, and the next call may come on another stream.
                torch.cuda.current_stream(device).synchronize()

    def _stack(self) -> Stack:
        """Raises `Unsupported` if it would not now give the model's own results."""
        if not is_inference():
            raise Unsupported("autocast or a global hook is on")
        for name, module in self.model.named_modules():
            if module.training and has_training_mode(module):
                raise Unsupported(f"{name or 'the model'} is in training mode; call model.eval()")
            if internals.has_hooks(module):
                raise Unsupported(f"{name or 'the model'} has a hook")
        self._refresh()
        if isinstance(self.recognition.stack, str):
            raise Unsupported(self.recognition.stack)
        return self.recognition.stack

    def _refresh(self) -> None:
        """A graph holds addresses and Python's numbers, and recognition holds for the modules that were probed."""
        if _snapshot(self.model, state=True) == self._state:
            return
        self._decoder = None
        _drop_manager(self.model)
        if (problem := _placement_problem(self.model)) is not None:
            raise Unsupported(problem)
        # Parameters made in inference mode could not be trained or loaded outside it.
        with torch.inference_mode(False), torch.no_grad():
            if (structure := _snapshot(self.model, state=False)) != self._structure:
                self.recognition, self._structure = replace_modules(self.model), structure
            for module in self.model.modules():
                if (form := form_of(module)) is not None:
                    form.pack(module)
        self._state = _snapshot(self.model, state=True)


def _loop(model: Any, input_ids: Tensor, **kwargs: Any) -> Any:
    return vars(model)[_ATTRIBUTE].loop(input_ids, **kwargs)


def _snapshot(model: Any, *, state: bool) -> list[Any]:
    """All that recognition depends on. With `state`, also the addresses and private settings that a graph does."""
    found: list[Any] = [repr(vars(model.config))]
    for module in model.modules():
        parameters, buffers = internals.parameters(module), internals.buffers(module)
        forward = vars(module).get("forward")
        found += module, type(module).forward, None if isinstance(forward, Replacement) else forward
        for tensor in (*parameters.values(), *buffers.values()):
            if tensor is not None:
                found += type(tensor), tensor.dtype, tensor.shape, tensor.device
                found += (tensor.data_ptr(), tensor.stride()) if state else ()
        if state and isinstance(forward, Replacement) and forward.form.keeps_copies:
            found += internals.stamp([module])
        # Rotary embeddings keep a state that changes as they run, and transformers keeps notes on its models.
        if (state or parameters or not buffers) and not isinstance(module, PreTrainedModel):
            for name, value in internals.attributes(module).items():
                if isinstance(value, SCALARS) and (state or name[0] != "_"):
                    found.append(value)
                elif state and isinstance(value, list | dict):  # such as an adapter's scaling
                    found.append(repr(value))
    return found
