"""The private names of `torch.nn.Module` and of transformers that this package needs, and their changes by version."""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, modeling_utils
from transformers.utils.hub import cached_file

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)

# What every module has in its `__dict__`: the tables of its children, tensors and hooks, and `training`.
_BOOKKEEPING = frozenset(vars(nn.Module()))
_TABLES = "_modules", "_parameters", "_buffers"
_HOOKS = "_forward_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks"
_CAPTURING = "transformers.utils.output_capturing"
_KEPT = "_tskernel_kept"
_HUB_FAILURES = "gated_repo", "missing_entries", "connection_errors"
# 5.17 has only the second name, and later versions prefer the first.
CACHE_NAMES = "cache", "past_key_values"


def children(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which is much quicker to read than its attributes."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def attributes(module: nn.Module) -> dict[str, Any]:
    """What the module's class and its user have set, apart from children and registered tensors."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


class _Kept:
    def __init__(self) -> None:
        self.values: dict[object, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


def kept(module: nn.Module) -> dict[object, Any]:
    """A place for what is derived from the module's tensors. A deep copy starts without it."""
    holder: _Kept = vars(module).get(_KEPT) or vars(module).setdefault(_KEPT, _Kept())
    return holder.values


def forget(module: nn.Module) -> None:
    vars(module).pop(_KEPT, None)


def stamp(modules: Sequence[nn.Module]) -> list[tuple[int, int]]:
    """It changes when a tensor of theirs is replaced, moved or written to."""
    tensors = (t for module in modules for table in (module._parameters, module._buffers) for t in table.values())
    return [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors if t is not None]


def without_storage(kind: type[T], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> T:
    tensor: T = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)  # type: ignore
    return tensor


def has_hooks(module: nn.Module) -> bool:
    """transformers leaves hooks of its own behind, which do nothing unless a call asks for hidden states."""
    if module._forward_pre_hooks:
        return True
    hooks = module._forward_hooks
    return bool(hooks) and any(getattr(hook, "__module__", None) != _CAPTURING for hook in hooks.values())


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def twin(module: M, **changes: Any) -> M:
    """A shallow copy with its class's own `forward` and no hooks. Changing it leaves `module` as it is."""
    copy = object.__new__(type(module))
    state = vars(copy)
    state.update(vars(module), _compiled_call_impl=None)
    state.update({name: OrderedDict() for name in _HOOKS})
    state.update({name: dict(state[name]) for name in _TABLES})
    state.pop("forward", None)
    state.update(changes)
    return copy


def attention_implementation(config: Any) -> str | None:
    name: str | None = config._attn_implementation
    return name


def with_attention(config: T, name: str) -> T:
    """A shallow copy of a config, with this attention implementation and eager experts."""
    copy = object.__new__(type(config))
    vars(copy).update(vars(config), _attn_implementation_internal=name, _experts_implementation_internal="eager")
    return copy


def set_attention(config: Any, name: str) -> None:
    config._attn_implementation_internal = name


def kept_in_floats(model: Any) -> tuple[str, ...]:
    """Patterns of the modules that transformers never quantizes."""
    return tuple(sorted(model._keep_in_fp32_modules or ()))


def offer_checkpoints(choose: Callable[[Any, Any, Callable[[str], str | None]], Any]) -> None:
    """`from_pretrained` first calls `choose(config, quantization_config, find_file)` for a quantizer, or None.

    The public registry cannot share a method's name with transformers, nor see a config that names no method.
    """
    theirs = inspect.unwrap(modeling_utils.get_hf_quantizer)  # type: ignore[attr-defined]

    @functools.wraps(theirs)
    def get_hf_quantizer(config: Any, given: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        caller = inspect.currentframe().f_back.f_locals  # type: ignore[union-attr]
        name = caller.get("pretrained_model_name_or_path")
        options = caller.get("download_kwargs_with_commit") or caller.get("download_kwargs") or {}

        def find_file(file: str) -> str | None:
            """Beside the weights, under the caller's own revision, token and offline settings."""
            lenient = {f"_raise_exceptions_for_{each}": False for each in _HUB_FAILURES}
            commit = {"_commit_hash": options["commit_hash"]} if "commit_hash" in options else {}
            usual = {key: value for key, value in options.items() if key != "commit_hash"}
            return (
                None if name is None or os.path.isfile(name) else cached_file(name, file, **usual, **commit, **lenient)
            )

        if kwargs.get("gguf_file") is None and (ours := choose(config, given, find_file)) is not None:
            return ours, config, device_map
        return theirs(config, given, device_map, *args, **kwargs)

    modeling_utils.get_hf_quantizer = get_hf_quantizer  # type: ignore[attr-defined, assignment]


def after_loading(model: Any, finish: Callable[[set[str], set[str]], None]) -> None:
    """`from_pretrained` calls it with the missing and the unexpected keys, before it reports them."""

    def adjust(found: Any) -> None:
        del model._adjust_missing_and_unexpected_keys
        model._adjust_missing_and_unexpected_keys(found)
        finish(found.missing_keys, found.unexpected_keys)

    model._adjust_missing_and_unexpected_keys = adjust


def cast_renamed(model: Any, dtypes: Mapping[str, torch.dtype], dtype: torch.dtype) -> None:
    """With any quantizer, 5.17 leaves a tensor that it has renamed in the checkpoint's dtype."""
    plan = model._get_dtype_plan(dtype)
    for name, parameter in model.named_parameters():
        planned = (wanted for pattern, wanted in plan.items() if re.search(pattern.replace("*", ".*"), name))
        parameter.data = parameter.data.to(next(planned, dtypes.get(name, parameter.dtype)))


def cache_in(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def is_users(cache: Any) -> bool:
    """Whether the caller of `generate` passed this cache, and so will see it afterwards."""
    return bool(getattr(cache, "_is_user_defined", False))


def pad_token(generation_config: Any) -> Tensor | None:
    token: Tensor | None = generation_config._pad_token_tensor
    return token


def stock_loop(model: Any) -> Callable[..., Any]:
    """The model's own loop for greedy search and sampling."""
    loop: Callable[..., Any] = model._sample
    return loop


def overridden_step(model: Any) -> str | None:
    """Says which part of `generate` this model or a wrapper has changed, if the fast loop would skip that part."""
    names = ["_sample", "_prefill", "_update_model_kwargs_for_generation", "prepare_inputs_for_generation"]
    usual = {name: getattr(GenerationMixin, name) for name in names}
    # Such a model only drops its cache at that length, which `read_prompts` allows for.
    if hasattr(model.config, "original_max_position_embeddings"):
        usual[names[-1]] = type(model).prepare_inputs_for_generation
    changed = [name for name in names if getattr(getattr(model, name), "__func__", None) is not usual[name]]
    return f"the model has a {changed[0]} of its own" if changed else None


def view(model: M, members: dict[str, Any]) -> M:
    """The same model, down to its `__dict__`, as an instance of a subclass in which these members win."""
    constants = {name: property(functools.partial(lambda value, _: value, value)) for name, value in members.items()}
    return _as_instance(model, _subclass(type(model), constants))


def with_loop(model: M, loop: Callable[..., Any]) -> M:
    """A view whose `generate` calls `loop` for greedy search and sampling.

    `generate` looks the loop up on the class. Its public `custom_generate` would replace beam search too, and drops
    the streamer and the tokenizer.
    """
    return _as_instance(model, _class_with_loop(type(model), loop))  # type: ignore[arg-type]


@functools.cache
def _class_with_loop(base: type, loop: Callable[..., Any]) -> type:
    return _subclass(base, {"_sample": loop})


def _subclass(base: type, members: dict[str, Any]) -> type:
    # transformers finds a model's outputs by the name of its class.
    return type(base.__name__, (base,), members | {"__module__": base.__module__})


def _as_instance(model: M, subclass: type) -> M:
    instance: M = object.__new__(subclass)
    object.__setattr__(instance, "__dict__", vars(model))
    return instance


def page_group(cache: Any, layer: int) -> int:
    """Which of continuous batching's block tables and lists of slots a layer uses."""
    if hasattr(cache, "layer_to_allocator"):
        return int(cache.layer_to_allocator[layer].index)
    return int(cache.layer_index_to_group_indices[layer][0])


def pages(cache: Any, layer: int) -> tuple[Tensor, Tensor, int]:
    """A layer's keys and values in that cache, each [pages, page size, heads, head size], and a stride.

    transformers' page ids are multiples of that stride, as the pages between hold values and other layers. These
    tensors leave those out.
    """
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[layer]
        k, v = allocator.get_cache_for_block_table(layer)
        stride = allocator.block_physical_stride // allocator.tokens_per_page
        return k[::stride], v[::stride], stride
    index = cache.layer_index_to_group_indices[layer][1]
    k, v = (tensors[index].unflatten(0, (-1, cache.block_size)) for tensors in (cache.key_cache, cache.value_cache))
    return k, v, 1


def store_and_gather(cache: Any, layer: int, k: Tensor, v: Tensor, read: Any, write: Any) -> tuple[Tensor, Tensor]:
    """Stores new keys and values in that cache, and copies out all of each request's. All are [tokens, heads, size]."""
    if hasattr(cache, "layer_to_allocator"):
        group = page_group(cache, layer)
        k, v = cache.layer_to_allocator[layer].update(k, v, layer, read[group], write[group])
    else:
        k, v = cache.update(k.transpose(0, 1)[None], v.transpose(0, 1)[None], layer, read, write)
    return k, v


def stop_workers(server: Any) -> None:
    """5.17's server leaves its thread for continuous batching running, which keeps the process from ending."""
    if hasattr(server, "_generation_state"):
        server._generation_state.shutdown()
