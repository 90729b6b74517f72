"""Continuous batching: transformers' scheduler and paged cache, with our forward pass."""

from __future__ import annotations

import copy
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import initialization
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from tokenspeed_kernel.flash_attn import flash_attn_varlen_func
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.generation import Unsupported
from tokenspeed_kernel.integrations.transformers.kv import KV, LENGTH_HINT, Paged, Requests, Softmax
from tokenspeed_kernel.integrations.transformers.linear import decoding
from tokenspeed_kernel.integrations.transformers.probing import stub
from tokenspeed_kernel.integrations.transformers.stack import Stack

# For a name with "flash", the scheduler builds no masks and uses CUDA graphs.
_IMPLEMENTATION = "paged|tskernel_flash"
_FULL = "full_attention"


def start_manager(
    stack: Stack, generation_config: Any = None, continuous_batching_config: Any = None, workload_hints: Any = None
) -> Any:
    """The manager drives a view of the model, so the model's own config stays, and `generate` works meanwhile."""
    model, heads = stack.model, {layer.attention.heads for layer in stack.layers}
    if stack.latent or len(heads) > 1 or any(each.size != each.value_size for each in heads):
        raise Unsupported("its paged cache does not hold this model's keys and values as the ops read them")
    defaults = getattr(generation_config or model.generation_config, "continuous_batching_config", None)
    wanted = copy.copy(continuous_batching_config or defaults or ContinuousBatchingConfig())
    if wanted.default_compile_level or wanted.varlen_compile_config or wanted.decode_compile_config:
        raise Unsupported("its config asks for torch.compile")
    if model.device.type != "cuda":  # The manager asks only whether the machine has a GPU.
        wanted.use_cuda_graph = False
    decoder, config = internals.children(model)[stack.decoder], model.config
    sliding = "sliding_attention" if getattr(config, "sliding_window", None) is not None else _FULL
    kinds = getattr(config, "layer_types", None) or [sliding] * len(stack.layers)

    def forward(input_ids: Tensor, position_ids: Tensor, **kwargs: Any) -> Any:
        cache = internals.cache_in(kwargs)
        if not isinstance(cache, PagedAttentionCache):  # The manager is finding the shapes for its cache.
            return decoder(input_ids=input_ids, position_ids=position_ids, **kwargs)
        with decoding(kwargs.get("block_table") is not None):
            hidden = stack.hidden_states(input_ids, position_ids, _kvs(cache, kinds, kwargs))
        return stack.output_type(last_hidden_state=hidden)

    members = {"config": internals.with_attention(config, _IMPLEMENTATION), stack.decoder: stub(decoder, forward)}
    driver = internals.view(model, members)
    # The manager allows block tables only for flash-attn itself, so they are switched on once it has checked.
    without_tables = copy.copy(wanted)
    without_tables.max_blocks_per_request = 0
    manager = type(model).init_continuous_batching(driver, generation_config, without_tables, workload_hints)
    if manager.batch_processor is None and set(kinds) == {_FULL}:
        initialization.resolve_using_hints(wanted, workload_hints)
        initialization.resolve_without_hints(wanted)
        manager.continuous_batching_config.max_blocks_per_request = wanted.max_blocks_per_request
    return manager


def _kvs(cache: Any, kinds: list[str], arguments: dict[str, Any]) -> list[KV]:
    kvs: list[KV] = []
    requests: dict[int, Requests] = {}
    for layer, kind in enumerate(kinds):
        key_offsets = arguments["cu_seq_lens_k"]
        key_offsets = key_offsets[kind] if isinstance(key_offsets, dict) else key_offsets
        if kind != _FULL:
            kvs.append(_Ring(cache, layer, key_offsets, arguments))
            continue
        group, (k_cache, v_cache, stride) = internals.page_group(cache, layer), internals.pages(cache, layer)
        if group not in requests:
            requests[group] = _requests(arguments, group, key_offsets, k_cache.shape[1], stride)
        kvs.append(Paged(k_cache, v_cache, requests[group]))
    return kvs


def _requests(arguments: dict[str, Any], group: int, key_offsets: Tensor, page_size: int, stride: int) -> Requests:
    """A batch is padded with requests that have no keys. Nothing here waits for the GPU, so a graph can hold it."""
    lengths = key_offsets.diff()
    if arguments.get("block_table") is not None:
        table, last = arguments["block_table"][group] // stride, (lengths - 1).clamp(min=0)
        slots = table.gather(1, (last // page_size).long()[:, None])[:, 0] * page_size + last % page_size
        return Requests(torch.where(lengths > 0, slots, -1), table, lengths)

    # A batch with prompts comes with the slot of every key instead. Every `page_size`-th of those names a page.
    written, read = arguments["write_index"][group], arguments["read_index"][group]
    read = read if len(read) else written
    width = -(-len(read) // (16 * page_size)) * 16
    starts = key_offsets[:-1, None] + torch.arange(0, width * page_size, page_size, device=read.device)
    table = (read[starts.clamp(max=len(read) - 1)] // (stride * page_size)).int()
    offsets, slots = arguments["cu_seq_lens_q"], written // (stride * page_size) * page_size + written % page_size
    is_token = torch.arange(len(slots), device=slots.device) < offsets[-1]
    return Requests(torch.where(is_token, slots, -1), table, lengths, offsets)


@attrs.frozen
class _Ring(KV):
    """A layer with a sliding window, whose cache wraps round. transformers copies its keys out in order."""

    cache: Any
    layer: int
    key_offsets: Tensor
    arguments: dict[str, Any]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Tensor:
        slots = self.arguments["read_index"], self.arguments["write_index"]
        k, v = internals.store_and_gather(self.cache, self.layer, k, v, *slots)
        offsets = self.arguments["cu_seq_lens_q"], self.key_offsets
        out = flash_attn_varlen_func(q, k, v, *offsets, LENGTH_HINT, LENGTH_HINT, **softmax.for_flash_attn())
        assert isinstance(out, Tensor)
        return out
