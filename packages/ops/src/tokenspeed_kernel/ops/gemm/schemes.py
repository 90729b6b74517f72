"""Reading a Hugging Face `quantization_config`: how one layer is quantized, and the entries that store it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from tokenspeed_kernel.ops.core.arguments import FLOATS
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div

Block = tuple[int | None, int | None]
"""The rows and columns of a weight that share a scale. None is all of them."""

TENSOR: Block = None, None
CHANNEL: Block = 1, None
_HALF_FIRST = torch.float16, torch.bfloat16, torch.float32
_FP32_FIRST = FLOATS[::-1]
_UE8M0 = torch.uint8, torch.float8_e8m0fnu
_WORDS = (torch.int32,)


class Entry(NamedTuple):
    """One tensor of a layer. The first of its dtypes is the usual one, and its shape may add or omit axes of one."""

    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    required: bool = True
    alias: str | None = None


@attrs.frozen
class Scheme:
    method: str  # "awq", "gptq", "compressed-tensors", "fp8" or "modelopt", whose entries the others share
    format: str  # as in `QuantizedWeight`
    block: Block = TENSOR
    symmetric: bool = attrs.field(default=True, kw_only=True)
    packed: bool = attrs.field(default=False, kw_only=True)  # integers lie in 32-bit words
    act_order: bool = attrs.field(default=False, kw_only=True)  # an entry names each column's group
    zero_offset: int = attrs.field(default=0, kw_only=True)  # what a stored zero point lacks
    zeros_borrow: bool = attrs.field(default=False, kw_only=True)
    """The offset was taken from whole words, so a zero point of 0 lowered the next field too. GPTQModel does that."""
    activations: str | None = attrs.field(default=None, kw_only=True)
    """How x is quantized to the weight's own type: "dynamic" or "static". None keeps it in 16 bits."""

    @property
    def bits(self) -> int:
        return 4 if self.format.endswith("4") else 8

    @property
    def weight_entry(self) -> str:
        if self.format == "dense":
            return "weight"
        if self.method == "compressed-tensors" and (self.packed or self.bits == 4):
            return "weight_packed"
        return "qweight" if self.packed else "weight"

    def block_for(self, N: int, K: int) -> tuple[int, int]:
        return self.block[0] or max(N, 1), self.block[1] or max(K, 1)

    def entries(self, N: int, K: int, least_groups: int = 0) -> dict[str, Entry]:
        """Those of a weight of N outputs and K inputs, by suffix."""
        rows, groups = map(ceil_div, (N, K), self.block_for(N, K))
        groups = max(groups, least_groups)
        if self.format == "dense":
            own = {"weight": Entry((N, K), FLOATS)}
        elif self.format in FORMATS:
            own = self._microscaled(N, K, groups)
        elif self.packed:
            own = self._packed(N, K, rows, groups)
        else:
            own = self._bytes(N, K, (1,) if self.block == TENSOR else (rows, groups))
        if self.activations == "static":
            name = "input_global_scale" if "weight_global_scale" in own else "input_scale"
            own[name] = Entry((1,), _FP32_FIRST, alias="activation_scale" if self.method == "fp8" else None)
        return own | {"bias": Entry((N,), FLOATS, required=False)}

    def _packed(self, N: int, K: int, rows: int, groups: int) -> dict[str, Entry]:
        per_word, index = 32 // self.bits, Entry((K,), (torch.int32, torch.int64), self.act_order)
        if self.method == "compressed-tensors":
            zeros = {"weight_zero_point": Entry((ceil_div(rows, per_word), groups), _WORDS)}
            return {
                "weight_shape": Entry((2,), (torch.int64, torch.int32)),
                "weight_packed": Entry((N, ceil_div(K, per_word)), _WORDS),
                "weight_scale": Entry((rows, groups), FLOATS),
                "weight_g_idx": index,
                **({} if self.symmetric else zeros),
            }
        is_awq = self.method == "awq"
        return {
            "qweight": Entry((K, ceil_div(N, per_word)) if is_awq else (ceil_div(K, per_word), N), _WORDS),
            "scales": Entry((groups, N), _HALF_FIRST),
            "qzeros": Entry((groups, ceil_div(N, per_word)), _WORDS),
            **({} if is_awq else {"g_idx": index}),
        }

    def _bytes(self, N: int, K: int, scales: tuple[int, ...]) -> dict[str, Entry]:
        own = {"weight": Entry((N, K), (torch.int8 if self.format == "int8" else torch.float8_e4m3fn,))}
        if self.method == "fp8":
            return own | {"weight_scale_inv": Entry(scales, _FP32_FIRST + _UE8M0, alias="weight_scale")}
        own["weight_scale"] = Entry(scales, _FP32_FIRST + _UE8M0)
        return own if self.symmetric else own | {"weight_zero_point": Entry(scales, (torch.int8, torch.int32))}

    def _microscaled(self, N: int, K: int, groups: int) -> dict[str, Entry]:
        stored, is_nvfp4 = FORMATS[self.format], self.format == "nvfp4"
        codes = (torch.uint8, torch.float4_e2m1fn_x2) if self.bits == 4 else (stored.dtype,)
        own = {
            self.weight_entry: Entry((N, K // stored.per_byte), codes),
            "weight_scale": Entry((N, groups), (stored.scale_dtype,) if is_nvfp4 else _UE8M0, alias="weight_scale_inv"),
        }
        if is_nvfp4:
            own["weight_scale_2" if self.method == "modelopt" else "weight_global_scale"] = Entry((1,), _FP32_FIRST)
        return own


DENSE = Scheme("fp8", "dense")


class _Settings:
    """Part of a config, whose errors name the key."""

    def __init__(self, entries: object, path: str = "quantization_config") -> None:
        if not isinstance(entries, Mapping):
            raise ValueError(f"{path} must be a dict, got {type(entries).__name__}")
        self.entries: Mapping[str, Any] = entries
        self.path = path

    def get(self, key: str, default: Any = None) -> Any:
        value = self.entries.get(key)
        return default if value is None else getattr(value, "value", value)  # `to_dict` leaves enums in.

    def section(self, key: str) -> _Settings:
        return _Settings(self.get(key, {}), f"{self.path}.{key}")

    def refuse(self, key: str, wanted: str) -> ValueError:
        found = f"is {self.get(key)!r:.100}" if self.get(key) is not None else "is missing"
        return ValueError(f"{self.path}.{key} {found}, but must be {wanted}")

    def choice(self, key: str, allowed: Sequence[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        for each in allowed:
            if each == value or (isinstance(value, str) and str(each).lower() == value.lower()):
                return each
        raise self.refuse(key, " or ".join(map(repr, allowed)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, (True, False), default))

    def group(self, key: str, default: int | None = None) -> Block:
        if type(size := self.get(key, default)) is not int or not (size > 0 or size == -1):
            raise self.refuse(key, "a positive integer, or -1 for one group")
        return (1, size) if size > 0 else CHANNEL

    def block(self, key: str) -> Block:
        size = self.get(key)
        if not isinstance(size, list | tuple) or len(size) != 2 or not all(type(n) is int and n > 0 for n in size):
            raise self.refuse(key, "two positive integers, such as [128, 128]")
        return size[0], size[1]


def _microscaled(method: str, name: str, quantizes: bool) -> Scheme:
    activations = "static" if name == "nvfp4" else "dynamic"
    return Scheme(method, name, (1, FORMATS[name].block), activations=activations if quantizes else None)


def _awq(config: _Settings) -> Scheme:
    config.choice("bits", (4,), 4)
    config.choice("zero_point", (True,), True)
    for key in "version", "format":
        config.choice(key, ("gemm",), "gemm")
    return Scheme("awq", "int4", config.group("group_size", 128), symmetric=False, packed=True)


def _gptq(config: _Settings) -> Scheme:
    config.choice("is_marlin_format", (False,), False)
    keys = [key for key in ("checkpoint_format", "format") if config.get(key) is not None]
    versions = {config.choice(key, ("gptq", "gptq_v2")) for key in keys}
    if len(versions) > 1:
        raise config.refuse("format", f"the same as checkpoint_format, {config.get('checkpoint_format')!r}")
    return Scheme(
        "gptq",
        f"int{config.choice('bits', (4, 8))}",
        config.group("group_size", 128),
        symmetric=config.flag("sym", True),
        packed=True,
        act_order=config.flag("desc_act", False),
        zero_offset=int("gptq_v2" not in versions),
        zeros_borrow="gptq_v2" not in versions and "gptqmodel" in str(config.section("meta").get("quantizer")).lower(),
    )


def _fp8(config: _Settings) -> Scheme:
    config.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    activations = config.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    block = config.block("weight_block_size") if config.get("weight_block_size") else TENSOR
    return Scheme("fp8", "fp8", block, activations=activations)


_MODELOPT = {
    "FP8": Scheme("modelopt", "fp8", activations="static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("modelopt", "fp8", CHANNEL, activations="dynamic"),
    # Despite its name, engines quantize the activations too.
    "FP8_PB_WO": Scheme("fp8", "fp8", (128, 128), activations="dynamic"),
    "FP8_BLOCK_SCALES": Scheme("fp8", "fp8", (128, 128), activations="dynamic"),
    "MXFP8": _microscaled("modelopt", "mxfp8", True),
    "NVFP4": _microscaled("modelopt", "nvfp4", True),
    "W4A16_NVFP4": _microscaled("modelopt", "nvfp4", False),
}


def _modelopt(config: _Settings) -> Scheme:
    config = config.section("quantization") if config.get("quantization") else config
    if config.entries.get("quant_algo", "") is None:  # Only the KV cache is quantized.
        return DENSE
    scheme = _MODELOPT[config.choice("quant_algo", tuple(_MODELOPT))]
    if scheme.format == "nvfp4":
        config.choice("group_size", (16,), 16)
    return scheme


def _compressed_tensors(config: _Settings) -> Scheme:
    if config.get("transform_config"):
        raise config.refuse("transform_config", "empty, since no kernel applies transforms")
    config.section("sparsity_config").choice("format", ("dense",), "dense")
    groups = config.section("config_groups")
    schemes = {_group(groups.section(name), config) for name in groups.entries}
    if len(schemes) > 1:
        raise ValueError(f"{groups.path} has several schemes; keep only the group whose targets name this layer")
    return schemes.pop() if schemes else DENSE


def _group(group: _Settings, config: _Settings) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.entries:
        return DENSE
    kind, bits = weights.choice("type", ("int", "float"), "int"), weights.choice("num_bits", (4, 8), 8)
    has_group = weights.get("group_size", 0) not in (0, -1)
    implied = "group" if has_group else "channel" if weights.get("group_size") == -1 else "tensor"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"), implied)
    block = {"tensor": TENSOR, "channel": CHANNEL}.get(strategy) or (
        weights.block("block_structure") if strategy == "block" else weights.group("group_size")
    )
    symmetric = weights.flag("symmetric", True) if kind == "int" else weights.choice("symmetric", (True,), True)
    # Kernels multiply two operands of one type, without zero points. Any other x stays in 16 bits.
    is_alike = (inputs.get("type", "int"), inputs.get("num_bits", 8)) == (kind, bits) and inputs.flag("symmetric", True)
    quantizes, holder = bool(inputs.entries) and is_alike, group if group.get("format") else config
    if kind == "float" and bits == 4:
        name = {16: "nvfp4", 32: "mxfp4"}[weights.choice("group_size", (16, 32))]
        holder.choice("format", (f"{name}-pack-quantized",))
        return _microscaled("compressed-tensors", name, quantizes)
    layouts = ("pack-quantized", "int-quantized") if kind == "int" else ("float-quantized", "mxfp8-quantized")
    layout = holder.choice("format", (*layouts, "naive-quantized"))
    if layout == "mxfp8-quantized" or (block == (1, 32) and str(weights.get("scale_dtype")).endswith("uint8")):
        return _microscaled("compressed-tensors", "mxfp8", quantizes)
    packed = layout == "pack-quantized"
    return Scheme(
        "compressed-tensors",
        "fp8" if kind == "float" else f"int{bits if packed else 8}",
        block,
        symmetric=symmetric,
        packed=packed,
        act_order=weights.get("actorder") in (True, "group", "dynamic"),
        activations=("dynamic" if inputs.get("dynamic") else "static") if quantizes and bits == 8 else None,
    )


_READERS: dict[str, Callable[[_Settings], Scheme]] = {
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": lambda config: _MODELOPT["FP8_PER_CHANNEL_PER_TOKEN"],
    "modelopt": _modelopt,
    "mxfp8": lambda config: _microscaled("fp8", "mxfp8", True),
    "mxfp4": lambda config: DENSE,  # It covers only experts, which `moe_plan` takes as they are.
}


def read_scheme(quantization_config: Mapping[str, Any] | None) -> Scheme:
    """Of one layer. Raises ValueError for a method or a layout that no kernel reads."""
    config = _Settings({} if quantization_config is None else quantization_config)
    if not config.entries:
        return DENSE
    method = config.get("quant_method", "modelopt" if config.entries.keys() & {"quant_algo", "quantization"} else "")
    method = str(method).lower().replace("compressed_", "compressed-")
    if (reader := _READERS.get("modelopt" if method.startswith("modelopt_") else method)) is None:
        raise config.refuse("quant_method", f"one of {', '.join(_READERS)}")
    return reader(config)
