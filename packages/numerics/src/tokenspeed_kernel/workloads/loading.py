"""From a config to the sizes and formats of one tensor-parallel rank."""

from __future__ import annotations

import functools
import math
import os
from collections import defaultdict
from collections.abc import Mapping

import attrs
import torch

from tokenspeed_kernel.benchmark.config import WEIGHT_FORMATS
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.workloads.config import EXPERT_COUNT, Config, identify, read_config
from tokenspeed_kernel.workloads.model import (
    FP8_BLOCK,
    Attention,
    Experts,
    LatentAttention,
    Layer,
    Linear,
    Mlp,
    Model,
    check_sizes,
)
from tokenspeed_kernel.workloads.quantization import everywhere, read_quantization

__all__ = ["load_model"]

# Engines serve a float32 checkpoint in 16 bits.
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.bfloat16}
_BLOCKS = {name: FORMATS[base].block for name in WEIGHT_FORMATS if (base := name.removesuffix("-a16")) in FORMATS}
_VOCABULARY_MULTIPLE = 64
_MOST_LAYERS = 4096
_MOST_WEIGHTS = 2**38  # in one GEMM, or in one layer's experts
_LAYER_TYPES = ("full_attention", "sliding_attention")


def load_model(
    name: str | os.PathLike[str], *, tp: int = 1, weights: str | None = None, dtype: torch.dtype | None = None
) -> Model:
    """One of `tp` ranks of the model whose config is in this folder or file, or on the hub under this name.

    `weights` replaces the config's quantization, as in an engine that quantizes at load, and `dtype` its dtype.
    """
    check_sizes(tp=[tp])
    if weights is not None and weights not in WEIGHT_FORMATS:
        raise ValueError(f"weights must be one of {', '.join(WEIGHT_FORMATS)}; got {weights!r}")
    if dtype not in (None, *_DTYPES.values()):
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float16; got {dtype!r}")
    label, entries = read_config(name, quantization=weights is None)
    if dtype is not None:
        entries["dtype"] = str(dtype)
    try:
        architecture, config = identify(entries)
        quantization = read_quantization(config) if weights is None else everywhere(weights)
        modules: defaultdict[str, str] = defaultdict(lambda: "unquant")
        _Rank(architecture, config, 1, modules, sliced=False).model(label)  # asks for each module by name
        formats = quantization.formats(list(modules))
        return _Rank(architecture, config, tp, formats, sliced=tp > 1 and weights is None).model(label)
    except ValueError as error:
        raise ValueError(f"{os.fspath(name)}: {error}") from error


def _check_weights(module: str, count: int) -> None:
    if count > _MOST_WEIGHTS:
        raise ValueError(f"{module} has {count:,} weights, over the limit of {_MOST_WEIGHTS:,}")


@attrs.frozen
class _Rank:
    architecture: str
    config: Config
    tp: int
    formats: Mapping[str, str]  # by module
    sliced: bool  # the ranks get slices of weights that are already quantized

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    def model(self, name: str) -> Model:
        c = self.config
        if (dtype := c.text("dtype", c.text("torch_dtype", "bfloat16")).removeprefix("torch.")) not in _DTYPES:
            raise ValueError(f"the dtype {dtype!r} is not supported, only {', '.join(_DTYPES)}")
        if (activation := c.text("hidden_act", "silu")) not in ("silu", "swish"):
            raise ValueError(f"hidden_act {activation!r} is not supported, only 'silu'")
        if (count := c.size("num_hidden_layers")) > _MOST_LAYERS:
            raise ValueError(f"num_hidden_layers is {count}, and at most {_MOST_LAYERS} are supported")
        layers = tuple(self.layer(index, window) for index, window in enumerate(self.windows(count)))
        vocabulary = c.size("vocab_size")
        multiple = math.lcm(_VOCABULARY_MULTIPLE, self.tp) if self.tp > 1 else 1
        head = Linear(ceil_div(vocabulary, multiple) * multiple // self.tp, self.hidden)
        _check_weights("lm_head", head.outputs * head.inputs)
        return Model(
            name=name,
            architecture=self.architecture,
            tp=self.tp,
            dtype=_DTYPES[dtype],
            hidden_size=self.hidden,
            vocab_size=vocabulary,
            layers=layers,
            head=head if c.flag("tie_word_embeddings") else self.linear(["lm_head"], head.outputs, head.inputs),
        )

    def windows(self, count: int) -> list[int]:
        """Each layer's `window_left`."""
        c, kind = self.config, self.architecture
        slides = kind == "gpt_oss" or (kind.startswith("qwen3") and c.flag("use_sliding_window"))
        if not slides or c.entries["sliding_window"] is None:
            return [-1] * count
        if kind == "qwen3_moe":
            sliding = [True] * count
        elif types := c.items("layer_types", str):
            if len(types) != count or not set(types) <= set(_LAYER_TYPES):
                raise ValueError(f"layer_types must give {' or '.join(_LAYER_TYPES)} for each of the {count} layers")
            sliding = [name == "sliding_attention" for name in types]
        elif kind == "gpt_oss":
            sliding = [index % 2 == 0 for index in range(count)]
        else:
            sliding = [index >= c.size("max_window_layers", least=0) for index in range(count)]
        return [c.size("sliding_window") - 1 if flag else -1 for flag in sliding]

    @functools.cached_property
    def dense_layers(self) -> set[int]:
        return set(self.config.items("mlp_only_layers", int))

    def layer(self, index: int, window_left: int) -> Layer:
        c, kind, at = self.config, self.architecture, f"model.layers.{index}"
        attention = self.latent(f"{at}.self_attn") if kind == "deepseek_v3" else self.attention(at, window_left)
        sparse = kind in EXPERT_COUNT and c.size(EXPERT_COUNT[kind], 0, least=0) > 0
        if kind == "qwen3_moe":
            sparse &= index not in self.dense_layers and (index + 1) % c.size("decoder_sparse_step") == 0
        elif kind == "deepseek_v3":
            sparse &= index >= c.size("first_k_dense_replace", 0, least=0) and index % c.size("moe_layer_freq", 1) == 0
        if sparse or kind == "gpt_oss":
            return Layer(attention, self.experts(f"{at}.mlp"))
        bias = kind == "llama" and c.flag("mlp_bias")
        return Layer(attention, self.mlp(f"{at}.mlp", "intermediate_size", c.size("intermediate_size"), bias))

    def format_of(self, *modules: str) -> str:
        """The format of modules that run as one GEMM."""
        if len(found := {self.formats[name] for name in modules}) > 1:
            listed = ", ".join(f"{name} is {self.formats[name]}" for name in modules)
            raise ValueError(f"projections that are fused need one format, but {listed}")
        return found.pop()

    def share(self, key: str, size: int) -> int:
        if size % self.tp:
            raise ValueError(f"tp={self.tp} does not divide {key} ({size})")
        return size // self.tp

    def check_blocks(self, weights: str, what: str, *sizes: int) -> None:
        for size in sizes:
            if self.sliced and weights == "fp8-block" and size % FP8_BLOCK:
                raise ValueError(
                    f"tp={self.tp} leaves each rank {size} channels of {what}, which cuts through its FP8 blocks of "
                    f"{FP8_BLOCK}; use a smaller tp"
                )

    def linear(self, modules: list[str], outputs: int, inputs: int, bias: bool = False, *split: int) -> Linear:
        """`split` are the sizes that are a rank's share."""
        weights = self.format_of(*modules)
        self.check_blocks(weights, modules[0], *split)
        _check_weights(modules[0], outputs * inputs)
        if inputs % (block := _BLOCKS.get(weights, 1)):
            raise ValueError(f"{modules[0]} has {inputs} inputs on a rank, and {weights} needs a multiple of {block}")
        return Linear(outputs, inputs, weights, bias)

    def attention(self, layer: str, window_left: int) -> Attention:
        c, at = self.config, f"{layer}.self_attn"
        heads = c.size("num_attention_heads")
        all_kv, dim = c.size("num_key_value_heads", heads), c.size("head_dim", self.hidden // heads)
        if heads % all_kv:
            raise ValueError(f"num_key_value_heads ({all_kv}) does not divide num_attention_heads ({heads})")
        if dim % 2:
            raise ValueError(f"head_dim must be even for the rotary embedding, got {dim}")
        q_heads, bias = self.share("num_attention_heads", heads), c.flag("attention_bias")
        kv_heads = 1 if self.tp % all_kv == 0 else self.share("num_key_value_heads", all_kv)
        q, kv = q_heads * dim, kv_heads * dim
        return Attention(
            qkv=self.linear([f"{at}.{name}_proj" for name in "qkv"], q + 2 * kv, self.hidden, bias, q, kv),
            out=self.linear([f"{at}.o_proj"], self.hidden, q, bias, q),
            q_heads=q_heads,
            kv_heads=kv_heads,
            head_dim=dim,
            qk_norm=self.architecture.startswith("qwen3"),
            sinks=self.architecture == "gpt_oss",
            window_left=window_left,
        )

    def latent(self, at: str) -> LatentAttention:
        c, bias = self.config, self.config.flag("attention_bias")
        heads = self.share("num_attention_heads", c.size("num_attention_heads"))
        q_rank, rank = c.size("q_lora_rank", 0, least=0), c.size("kv_lora_rank")
        nope, rope, v = c.size("qk_nope_head_dim"), c.size("qk_rope_head_dim"), c.size("v_head_dim")
        if rope % 2:
            raise ValueError(f"qk_rope_head_dim must be even for the rotary embedding, got {rope}")
        down = [f"{at}.q_a_proj"] * bool(q_rank) + [f"{at}.kv_a_proj_with_mqa"]
        q, kv = heads * (nope + rope), heads * (nope + v)
        return LatentAttention(
            down=self.linear(down, q_rank + rank + rope, self.hidden, bias),
            q=self.linear([f"{at}.q_b_proj" if q_rank else f"{at}.q_proj"], q, q_rank or self.hidden, False, q),
            kv_up=self.linear([f"{at}.kv_b_proj"], kv, rank, False, kv),
            out=self.linear([f"{at}.o_proj"], self.hidden, heads * v, bias, heads * v),
            heads=heads,
            q_lora_rank=q_rank,
            kv_lora_rank=rank,
            nope_dim=nope,
            rope_dim=rope,
            v_dim=v,
            is_neox=not c.flag("rope_interleave"),
        )

    def mlp(self, at: str, key: str, size: int, bias: bool = False) -> Mlp:
        inner = self.share(key, size)
        gate_up = self.linear([f"{at}.gate_proj", f"{at}.up_proj"], 2 * inner, self.hidden, bias, inner)
        return Mlp(gate_up, self.linear([f"{at}.down_proj"], self.hidden, inner, bias, inner))

    def experts(self, at: str) -> Experts:
        c, is_gpt = self.config, self.architecture == "gpt_oss"
        key = "intermediate_size" if is_gpt else "moe_intermediate_size"
        weights = self.format_of(*(f"{at}.experts.0.{name}_proj" for name in ("gate", "up", "down")))
        if weights == "fp8-channel":  # whereas one scale for a whole tensor can be repeated for each block
            raise ValueError("tskernel has no kernel for experts in FP8 per channel, only per block or per tensor")
        if weights.startswith("mxfp8"):
            raise ValueError(
                "tskernel has no kernel for experts in MXFP8, or in FP8 with 16-bit activations; "
                "--weights gives the format that the engine converts them to"
            )
        if block := _BLOCKS.get(weights):
            inner = ceil_div(c.size(key), self.tp * block) * block
            if self.hidden % block:
                raise ValueError(f"hidden_size is {self.hidden}, and {weights} experts need a multiple of {block}")
        else:
            inner = self.share(key, c.size(key))
        self.check_blocks(weights, f"{at}.experts", inner)
        count, top_k = c.size(EXPERT_COUNT[self.architecture]), c.size("num_experts_per_tok")
        if top_k > count:
            raise ValueError(f"num_experts_per_tok ({top_k}) exceeds the {count} experts")
        _check_weights(f"{at}.experts", 3 * count * inner * self.hidden)
        experts = Experts(
            router=Linear(count, self.hidden, bias=is_gpt),
            top_k=top_k,
            intermediate_size=inner,
            weight_dtype=weights.partition("-")[0],
            normalize=is_gpt or c.flag("norm_topk_prob"),
            swiglu=(c.number("swiglu_alpha", 1.702), c.number("swiglu_limit", 7.0)) if is_gpt else None,
            bias=is_gpt,
        )
        return self.deepseek_experts(at, experts) if self.architecture == "deepseek_v3" else experts

    def deepseek_experts(self, at: str, experts: Experts) -> Experts:
        c = self.config
        if (scoring := c.text("scoring_func", "sigmoid")) != "sigmoid":
            raise ValueError(f"scoring_func {scoring!r} is not supported, only 'sigmoid'")
        groups, chosen = c.size("n_group", 1), c.size("topk_group", 1)
        if experts.count % groups or chosen > groups or experts.top_k > experts.count // groups * chosen:
            raise ValueError(
                f"{experts.top_k} of {experts.count} experts cannot come from topk_group={chosen} of "
                f"n_group={groups} equal groups"
            )
        shared = c.size("n_shared_experts", 0, least=0) * c.size("moe_intermediate_size")
        return attrs.evolve(
            experts,
            groups=(groups, chosen),
            routed_scaling_factor=c.number("routed_scaling_factor", 1.0),
            shared=self.mlp(f"{at}.shared_experts", "the shared experts' size", shared) if shared else None,
        )
