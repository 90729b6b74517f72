"""FlashInfer 0.6.13's FP4 and expert kernels in PyTorch, written from its docstrings and C++ sources.

Nothing here comes from the package under test. Where FlashInfer takes a bare pointer, so does this: it reads the bytes
as they lie in memory. It refuses what the C++ refuses, and what the C++ would silently misread.
"""

import functools
import math
import types

import torch

E4M3, BF16, F32, U8, I32 = torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.uint8, torch.int32
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
NVFP4_MAX = 448 * 6
# Where each of 32 rows goes in a shuffled matrix: srcToDstBlk32RowMap.
SHUFFLE = [start + step for start in range(8) for step in (0, 8, 16, 24)]


def pointer(tensor, dtype, *shape):
    assert tensor.dtype == dtype and tensor.is_contiguous() and not tensor.requires_grad
    assert tensor.data_ptr() % 16 == 0 and (not shape or tensor.shape == shape), (tensor.shape, shape)
    return tensor


def scale_offsets(rows, groups):
    """get_sf_out_offset_128x4, for every scale of a matrix."""
    m, k = torch.arange(rows)[:, None], torch.arange(groups)
    return (m // 128 * math.ceil(groups / 4) + k // 4) * 512 + m % 32 * 16 + m % 128 // 32 * 4 + k % 4


def linear_scales(swizzled, rows, groups):
    """[E, ...] of any dtype as the bytes [E, rows, groups]."""
    flat = swizzled.view(U8).reshape(len(swizzled), -1)
    assert flat.shape[1] == math.ceil(rows / 128) * math.ceil(groups / 4) * 512
    return flat[:, scale_offsets(rows, groups)]


def decode(packed, scales):
    """Packed values times linear scales: e4m3 for blocks of 16, and powers of two for blocks of 32."""
    table = torch.tensor(E2M1 + tuple(-value for value in E2M1), device=packed.device)
    values = table[torch.stack([packed % 16, packed // 16], dim=-1).flatten(-2).int()]
    block = values.shape[-1] // scales.shape[-1]
    factors = {16: scales.view(E4M3).float(), 32: torch.exp2(scales.view(U8) - 127.0)}[block]
    return values * factors.repeat_interleave(block, dim=-1)


def decode_swizzled(packed, scales, block):
    return decode(packed, linear_scales(scales, packed.shape[1], packed.shape[2] * 2 // block))


def encode(scaled):
    """NVFP4 bytes and linear scales, for values that have been multiplied by their global scale."""
    blocks = scaled.unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1) / 6).clamp(max=448).to(E4M3)
    units = (blocks / scales.float()[..., None]).nan_to_num().flatten(-2).clamp(-6, 6)
    codes = (units.abs()[..., None] - torch.tensor(E2M1, device=units.device)).abs().argmin(-1) + 8 * (units < 0)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(U8), scales.view(U8)


def per_expert(tensor, experts, default=None):
    return [default] * experts if tensor is None else pointer(tensor, F32, experts).tolist()


def swiglu_options(experts, alpha, beta, limit):
    columns = per_expert(alpha, experts, 1.0), per_expert(beta, experts, 0.0), per_expert(limit, experts, math.inf)
    return list(zip(*columns, strict=True))


def swiglu(gate, up, alpha, beta, limit, gate_scale=1.0):
    gate = gate.clamp(max=limit) * gate_scale
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def assignments(ids, first, local):
    """Each local expert with its tokens and their slots. The sorting kernels lose all but one of a repeated id."""
    for expert in range(local):
        chosen = ids == first + expert
        (tokens,) = torch.where(chosen.any(dim=1))
        if len(tokens):
            yield expert, tokens, chosen[tokens].int().argmax(dim=1)


def unshuffled(tensor):
    return tensor[:, [row // 32 * 32 + SHUFFLE[row % 32] for row in range(tensor.shape[1])]]


def recorded(method):
    @functools.wraps(method)
    def call(self, **keywords):
        self.calls.append((method.__name__, keywords))
        return method(self, **keywords)

    return call


class FlashInfer:
    """With `rounds` off, quantized activations saturate but keep their precision, so that comparisons can be tight."""

    def __init__(self, arch):
        self.arch, self.rounds = arch, False
        self.calls = []  # (name, keywords)
        self.peaks = []  # The largest magnitude in each batch that a quantizer saw, after its global scale.
        self._unrounded = {}

    def modules(self):
        def module(*names):
            return types.SimpleNamespace(**{name: getattr(self, name) for name in names})

        root = module("fp4_quantize", "scaled_fp4_grouped_quantize", "silu_and_mul_scaled_nvfp4_experts_quantize")
        root.gemm = module("mm_fp4", "grouped_gemm_nt_masked")
        root.fused_moe = module("cutlass_fused_moe", "trtllm_bf16_routed_moe", "trtllm_fp4_block_scale_routed_moe")
        return {"flashinfer": root, "flashinfer.gemm": root.gemm, "flashinfer.fused_moe": root.fused_moe}

    def _nvfp4(self, scaled):
        self.peaks.append(scaled.abs().max().item())
        return decode(*encode(scaled)) if self.rounds else scaled.clamp(-NVFP4_MAX, NVFP4_MAX)

    def _fp8(self, rows):
        blocks = rows.unflatten(-1, (-1, 128))
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
        return ((blocks / scales).to(E4M3).float() * scales).flatten(-2) if self.rounds else rows

    def _quantize(self, scaled):
        packed, scales = encode(scaled)
        self._unrounded[packed.data_ptr()] = packed, self._nvfp4(scaled) - decode(packed, scales)
        return packed, scales

    def _dequantize(self, packed, scales):
        return decode(packed, scales) + self._unrounded.pop(packed.data_ptr())[1]

    @recorded
    def fp4_quantize(self, input, global_scale, is_sf_swizzled_layout, enable_pdl):
        assert not is_sf_swizzled_layout and input.stride(0) != 1, "it would take the input for a transposed one"
        return self._quantize(pointer(input, BF16).float() * pointer(global_scale, F32, 1))

    @recorded
    def cutlass_fused_moe(
        self, input, token_selected_experts, token_final_scales, fc1_expert_weights, fc2_expert_weights, output_dtype,
        quant_scales, fc1_expert_biases, fc2_expert_biases, swiglu_alpha, swiglu_beta, swiglu_limit, ep_size, ep_rank,
        output, use_deepseek_fp8_block_scale, enable_pdl,
    ):  # fmt: skip
        assert self.arch in (89, 90, 100, 103, 110, 120, 121) and 0 <= ep_rank < ep_size
        w1, w2, stored = fc1_expert_weights, fc2_expert_weights, fc1_expert_weights.dtype
        per_element = 16 if stored == torch.int64 else 1
        E, H, inner = len(w2), w2.shape[1], w2.shape[2] * per_element
        x = pointer(input, output_dtype, len(input), H).float()
        w1, w2 = pointer(w1, stored, E, 2 * inner, H // per_element), pointer(w2, stored)
        ids = pointer(token_selected_experts, I32)
        weights = pointer(token_final_scales, F32, len(x), ids.shape[1])
        b1, b2 = x.new_zeros(E, 2 * inner), x.new_zeros(E, H)
        if fc1_expert_biases is not None or fc2_expert_biases is not None:
            b1 = pointer(fc1_expert_biases, output_dtype, E, 2 * inner)
            b2 = pointer(fc2_expert_biases, output_dtype, E, H)
        into1 = out1 = into2 = out2 = [1.0] * E
        if use_deepseek_fp8_block_scale:
            assert (self.arch, stored, output_dtype, H % 128, inner % 128) == (90, E4M3, BF16, 0, 0)
            w1, w2 = (
                w.float() * pointer(s, F32, E, w.shape[1] // 128, w.shape[2] // 128).kron(x.new_ones(1, 128, 128))
                for w, s in zip((w1, w2), quant_scales, strict=True)
            )
            narrow = self._fp8
        elif stored == torch.int64:
            assert self.arch >= 100 and H % 64 == inner % 32 == 0
            s1 = pointer(quant_scales[1], I32, E, 2 * math.ceil(inner / 64) * 64, H // 64)
            s2 = pointer(quant_scales[4], I32, E, math.ceil(H / 128) * 128, math.ceil(inner / 64))
            w1, w2 = decode_swizzled(w1.view(U8), s1, 16), decode_swizzled(w2.view(U8), s2, 16)
            into1, out1, into2, out2 = (per_expert(quant_scales[index], E) for index in (0, 2, 3, 5))
            narrow = self._nvfp4
        else:
            assert stored == output_dtype and H % 16 == inner % 8 == 0 and not quant_scales
            w1, w2, narrow = w1.float(), w2.float(), torch.clone

        options, total = swiglu_options(E, swiglu_alpha, swiglu_beta, swiglu_limit), torch.zeros_like(x)
        for e, tokens, slots in assignments(ids, ep_rank * E, E):
            product = (narrow(x[tokens] * into1[e]) @ w1[e].T * out1[e]).to(output_dtype)
            up, gate = (product.float() + b1[e]).chunk(2, dim=1)
            h = swiglu(gate, up, *options[e]).to(output_dtype).float()
            rows = (narrow(h * into2[e]) @ w2[e].T * out2[e]).to(output_dtype).float() + b2[e]
            total[tokens] += weights[tokens, slots, None] * rows
        return [pointer(output, output_dtype, *x.shape).copy_(total), None, None, None]

    def _trtllm(
        self, x, w1, w2, b1, b2, factors, narrow, topk_ids, gemm1_alpha, gemm1_beta, gemm1_clamp_limit, num_experts,
        top_k, n_group, topk_group, intermediate_size, local_expert_offset, local_num_experts, routed_scaling_factor,
        routing_method_type, do_finalize, enable_pdl,
    ):  # fmt: skip
        """Biases, beta and the limit apply to the raw accumulators, as BatchedGemmInterface.h documents."""
        (T, H), E, inner = x.shape, local_num_experts, intermediate_size
        assert self.arch in (100, 103) and T > 0 and H % 128 == inner % 128 == 0
        assert 0 < top_k <= min(num_experts, 32) and 0 <= local_expert_offset <= num_experts - E <= 2048 - E
        assert routing_method_type in (0, 1, 4, 5) and w1.shape == (E, 2 * inner, H) and w2.shape == (E, H, inner)
        ids = pointer(topk_ids, I32, T, top_k) >> 16
        weights = (topk_ids << 16).view(F32)
        b1 = x.new_zeros(E, 2 * inner) if b1 is None else pointer(b1, F32, E, 2 * inner)
        b2 = x.new_zeros(E, H) if b2 is None else pointer(b2, F32, E, H)
        w1, w2, b1, b2 = map(unshuffled, (w1, w2, b1, b2))
        scale_c, scale_gate, scale_2 = (per_expert(factor, E, 1.0) for factor in factors)
        options = swiglu_options(E, gemm1_alpha, gemm1_beta, gemm1_clamp_limit)

        rows, index, used = x.new_full((T * top_k + 8 * E, H), math.nan, dtype=BF16), torch.full_like(ids, -1), 0
        for e, tokens, slots in assignments(ids, local_expert_offset, E):
            product = x[tokens] @ w1[e].T + b1[e]
            h = narrow(swiglu(product[:, 1::2], product[:, 0::2], *options[e], scale_gate[e]) * scale_c[e]).float()
            rows[used : used + len(tokens)] = (h @ w2[e].T + b2[e]) * scale_2[e]
            index[tokens, slots] = torch.arange(used, used + len(tokens)).to(index)
            used += math.ceil(len(tokens) / 8) * 8
        if not do_finalize:
            return [rows, weights.where(index >= 0, math.nan).bfloat16(), index.flatten()]
        return [(weights[..., None] * rows[index]).where(index[..., None] >= 0, 0).sum(1).bfloat16()]

    @recorded
    def trtllm_bf16_routed_moe(self, hidden_states, gemm1_weights, gemm2_weights, **shared):
        assert gemm1_weights.shape[3] == gemm2_weights.shape[3] == 128 // BF16.itemsize
        w1, w2 = (torch.cat(pointer(w, BF16).unbind(1), dim=2).float() for w in (gemm1_weights, gemm2_weights))
        x = pointer(hidden_states, BF16).float()
        outputs = self._trtllm(x, w1, w2, None, None, [None] * 3, torch.Tensor.bfloat16, **shared)
        return outputs[0] if shared["do_finalize"] else outputs

    @recorded
    def trtllm_fp4_block_scale_routed_moe(
        self, routing_bias, hidden_states, hidden_states_scale, gemm1_weights, gemm1_weights_scale, gemm1_bias,
        gemm2_weights, gemm2_weights_scale, gemm2_bias, output1_scale_scalar, output1_scale_gate_scalar,
        output2_scale_scalar, **shared,
    ):  # fmt: skip
        factors = output1_scale_scalar, output1_scale_gate_scalar, output2_scale_scalar
        block = 2 * gemm1_weights.numel() // gemm1_weights_scale.numel()
        if hidden_states.dtype == U8:
            assert block == 16 and all(factor is not None for factor in factors)
            scales = pointer(hidden_states_scale, E4M3, len(hidden_states), hidden_states.shape[1] // 8)
            x, narrow = self._dequantize(pointer(hidden_states, U8), scales), self._nvfp4
        else:
            assert block == 32 and hidden_states_scale is None
            x, narrow = pointer(hidden_states, BF16).float(), torch.Tensor.bfloat16
        w1 = decode_swizzled(pointer(gemm1_weights, U8), pointer(gemm1_weights_scale, E4M3), block)
        w2 = decode_swizzled(pointer(gemm2_weights, U8), pointer(gemm2_weights_scale, E4M3), block)
        return self._trtllm(x, w1, w2, gemm1_bias, gemm2_bias, factors, narrow, **shared)

    def _quantize_groups(self, a, mask, a_global_sf):
        E, M, K = a.shape
        used = torch.arange(M, device=a.device) < pointer(mask, I32, E)[:, None]
        packed, scales = self._quantize((a * pointer(a_global_sf, F32, E)[:, None, None]).where(used[..., None], 0))
        tiles = packed.new_full((E, math.ceil(M / 128), math.ceil(K / 64), 32, 4, 4), 255)
        tiles.view(E, -1)[:, scale_offsets(M, K // 16)] = scales.where(used[..., None], 255)
        return packed.permute(1, 2, 0), tiles.view(E4M3).permute(3, 4, 1, 5, 2, 0)

    @recorded
    def scaled_fp4_grouped_quantize(self, a, mask, a_global_sf):
        return self._quantize_groups(pointer(a, BF16).float(), mask, a_global_sf)

    @recorded
    def silu_and_mul_scaled_nvfp4_experts_quantize(self, a, mask, a_global_sf):
        gate, up = pointer(a, BF16).float().chunk(2, dim=2)
        return self._quantize_groups((gate * gate.sigmoid() * up).bfloat16().float(), mask, a_global_sf)

    @recorded
    def grouped_gemm_nt_masked(self, lhs, rhs, out, masked_m, sf_vec_size, alpha, **dtypes):
        assert self.arch in (100, 103) and sf_vec_size == 16
        assert (dtypes.pop("ab_dtype"), dtypes.pop("sf_dtype")) == ("float4_e2m1fn", "float8_e4m3fn")
        assert dtypes == {"c_dtype": "bfloat16", "alpha_dtype": "float32"}
        (M, half, E), N = lhs[0].shape, len(rhs[0])
        assert half % 32 == N % 8 == 0, "the quantizers leave a partial tile of scales unwritten"

        def operand(values, scales, rows):
            tiles = pointer(scales.permute(5, 2, 4, 0, 1, 3), E4M3, E, math.ceil(rows / 128), half // 32, 32, 4, 4)
            return pointer(values.permute(2, 0, 1), U8, E, rows, half), linear_scales(tiles, rows, half // 8)

        product = self._dequantize(*operand(*lhs, M)) @ decode(*operand(*rhs, N)).mT
        out = pointer(out.permute(2, 0, 1), BF16, E, M, N).fill_(math.nan)
        for e, (count, factor) in enumerate(zip(pointer(masked_m, I32, E).tolist(), per_expert(alpha, E), strict=True)):
            out[e, :count] = product[e, :count] * factor

    @recorded
    def mm_fp4(self, a, b, a_descale, b_descale, alpha, out_dtype, out, block_size, backend, use_nvfp4):
        assert self.arch in (100, 103, 110, 120, 121) and out_dtype in (BF16, torch.float16)
        assert (block_size, backend) in ([(16, "cutlass"), (16, "cudnn")] if use_nvfp4 else [(32, "cudnn")])
        assert a.shape[1] == len(b) and 2 * len(b) % 32 == b.shape[1] % 32 == 0
        a, b = (
            decode_swizzled(pointer(values, U8)[None], pointer(scales, E4M3 if use_nvfp4 else U8)[None], block_size)[0]
            for values, scales in ((a, a_descale), (b.T, b_descale.T))
        )
        return pointer(out, out_dtype, len(a), len(b)).copy_(a @ b.T * alpha.view(F32).item())
