"""The private names of `torch.nn.Module` and of transformers that this package needs, and their changes by version."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import GenerationMixin

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)

# What every module has in its `__dict__`: the tables of its children, tensors and hooks, and `training`.
_BOOKKEEPING = frozenset(vars(nn.Module()))
_TABLES = "_modules", "_parameters", "_buffers"
_HOOKS = "_forward_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks"
_CAPTURING = "transformers.utils.output_capturing"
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
