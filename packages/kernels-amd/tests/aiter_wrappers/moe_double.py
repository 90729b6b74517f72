"""aiter's `fused_moe` and weight layouts in PyTorch, with the checks and the unchecked needs of its source."""

import enum
import functools

import torch

from .checks import assert_dense
from .plain_double import from_blocks, from_mxfp4

ActivationType = enum.Enum("ActivationType", ["Silu", "Swiglu"])
QuantType = enum.Enum("QuantType", ["No", "per_1x32", "per_1x128"])


def row_order(rows, gate_up):
    """The row of a kernel's tiles that each row goes to. With `gate_up`, the halves alternate by 16."""
    row = torch.arange(rows)
    half, within = row // (rows // 2), row % (rows // 2)
    return (within // 16 * 32 + half * 16 + within % 16 if gate_up else row)[:, None]


@functools.cache
def value_places(rows, columns, itemsize, gate_up=False):
    """Where each element of a matrix goes: for each 16 rows, 16 bytes from each row in turn."""
    row, column, run = row_order(rows, gate_up), torch.arange(columns), 16 // itemsize
    assert rows % 16 == 0 and columns % 32 == 0
    return (row // 16 * 16 * columns + column // run * 16 * run + row % 16 * run + column % run).flatten()


@functools.cache
def scale_places(rows, columns, gate_up):
    """In a tile of 32 x 8 scales, a lane's word holds those that are 16 rows and 4 columns apart."""
    row, column = row_order(rows, gate_up), torch.arange(columns)
    assert rows % 32 == 0 and columns % 8 == 0
    tile, lane = row // 32 * (columns // 8) + column // 8, column % 4 * 16 + row % 16
    return (tile * 256 + lane * 4 + column % 8 // 4 * 2 + row % 32 // 16).flatten()


def scattered(tensor, places):
    assert tensor.is_contiguous()
    flat = tensor.view(-1, len(places))
    return torch.empty_like(flat).index_copy_(1, places, flat).view(tensor.shape)


def gathered(tensor, places):
    bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return bits.flatten()[places].view(tensor.shape).view(tensor.dtype)


def shuffle_weight(aiter, x, layout, **unused):
    assert layout == (16, 16) and not any(unused.values())
    return scattered(x, value_places(*x.shape[1:], x.itemsize))


def shuffle_weight_a16w4(aiter, src, NLane, gate_up):
    assert NLane == 16 and src.shape[2] % 64 == 0
    return scattered(src, value_places(*src.shape[1:], 1, gate_up))


def shuffle_scale_a16w4(aiter, src, experts_cnt, gate_up):
    assert src.ndim == 2
    return scattered(src, scale_places(len(src) // experts_cnt, src.shape[1], gate_up))


def matrix(quant_type, weights, scales, expert, gate_up):
    values, is_mxfp4 = weights[expert], quant_type is QuantType.per_1x32
    values = gathered(values, value_places(*values.shape, values.itemsize, gate_up and is_mxfp4))
    if is_mxfp4:
        scales = scales.view(len(weights), len(values), -1)[expert]
        return from_mxfp4(values, gathered(scales, scale_places(*scales.shape, gate_up))).float()
    return values.float() if scales is None else from_blocks(values, scales[expert], 128)


def quantized(aiter, quant_type, rows, tokens):
    if quant_type is QuantType.No or (quant_type is QuantType.per_1x32 and tokens < 256):
        return rows.float()
    groups = rows.float().unflatten(1, (-1, 128 if quant_type is QuantType.per_1x128 else 32))
    scale = groups.abs().amax(2, keepdim=True).clamp_min(1e-10) / torch.finfo(aiter.fp8).max
    scale = scale if quant_type is QuantType.per_1x128 else scale.log2().ceil().exp2()
    return ((groups / scale).to(aiter.fp8).float() * scale).flatten(1)


def fused_moe(aiter, hidden_states, w1, w2, topk_weight, topk_ids, expert_mask, activation, quant_type, **rest):
    """It sums a token's rows in their own dtype, as its atomics do."""
    x, (experts, hidden) = hidden_states, w2.shape[:2]
    scales, biases = ([rest.pop(name.format(n)) for n in (1, 2)] for name in ("w{}_scale", "bias{}"))
    gate_mode = rest.pop("gate_mode")
    assert {name: value for name, value in rest.items() if value} == {"shared_expert_id": -1}
    assert_dense(x, w1, w2, topk_weight, topk_ids)
    assert all(tensor is None or tensor.is_contiguous() for tensor in (*scales, *biases))
    assert w1.is_shuffled and w2.is_shuffled and x.shape[1] == hidden and hidden % 256 == w1.shape[1] % 256 == 0
    assert (topk_weight.dtype, topk_ids.dtype, topk_ids.shape) == (torch.float32, torch.int32, topk_weight.shape)
    if quant_type is QuantType.per_1x32:
        assert (activation, gate_mode) == (ActivationType.Swiglu, "interleave"), "other forms round x to FP4"
        assert w1.dtype == torch.float4_e2m1fn_x2 and w1.shape[1] % 512 == 0 and not aiter.is_gfx942
        assert all(bias.dtype == torch.float32 for bias in biases)
    else:
        assert (activation, gate_mode, biases) == (ActivationType.Silu, "separated", [None, None])
        assert w1.dtype == w2.dtype == (x.dtype if quant_type is QuantType.No else aiter.fp8)

    local = torch.arange(experts)
    if expert_mask is not None:
        assert expert_mask.dtype == torch.int32 and expert_mask.sum() == experts
        assert not (quant_type is QuantType.per_1x128 and len(x) <= 16), "a tuned kernel may ignore the mask"
        assert not expert_mask[topk_ids[:, -1]].any(), "its tuning takes the last slot to be masked"
        local = (expert_mask.cumsum(0) - 1).where(expert_mask != 0, -1)
    assert topk_ids.min() >= 0 and topk_ids.max() < len(local), "the sort writes out of bounds"

    out = torch.zeros_like(x)
    for expert in range(experts):
        tokens, slots = (local[topk_ids] == expert).nonzero().unbind(1)
        assert len(tokens.unique()) == len(tokens), "the sort keeps one slot for each token and expert"
        if len(tokens):
            first, second = (0 if bias is None else bias[expert] for bias in biases)
            rows = quantized(aiter, quant_type, x[tokens], len(x))
            gate, up = (rows @ matrix(quant_type, w1, scales[0], expert, True).T + first).chunk(2, dim=1)
            if activation is ActivationType.Swiglu:
                gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
            inner = gate * (gate * (1.702 if activation is ActivationType.Swiglu else 1)).sigmoid() * up
            rows = quantized(aiter, quant_type, inner.to(x.dtype), len(x))
            rows = rows @ matrix(quant_type, w2, scales[1], expert, False).T + second
            out[tokens] += (rows * topk_weight[tokens, slots, None]).to(x.dtype)
    return out


FUNCTIONS = {
    "fused_moe.fused_moe": fused_moe,
    "ops.shuffle.shuffle_weight": shuffle_weight,
    "ops.shuffle.shuffle_weight_a16w4": shuffle_weight_a16w4,
    "ops.shuffle.shuffle_scale_a16w4": shuffle_scale_a16w4,
}
