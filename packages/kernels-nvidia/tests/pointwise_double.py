"""FlashInfer 0.6.13's norms, activations and rotary embeddings in PyTorch, written from its sources.

Nothing here comes from the package under test. It refuses what the CUDA or the CuTe kernels refuse or would silently
misread, and it has their faults: flushed subnormals, and a clamp that loses NaN.
"""

import functools
import math
import types

import torch

E4M3, F32 = torch.float8_e4m3fn, torch.float32
SIXTEEN_BIT = (torch.bfloat16, torch.float16)


def flushed(values):
    """Its modules are built with -use_fast_math."""
    values = values.float()
    return values.masked_fill(values.abs() < 2.0**-126, 0.0)


def vectors(tensor, nbytes=16):
    """The last axis is read or written in vectors of this size."""
    assert tensor.stride(-1) == 1 and not tensor.requires_grad and tensor.data_ptr() % 16 == 0
    assert tensor.shape[-1] * tensor.itemsize % nbytes == 0
    assert all(stride * tensor.itemsize % nbytes == 0 for stride in tensor.stride()[:-1])


def apart(a, b):
    assert a.data_ptr() != b.data_ptr()


def rotate(x, table, positions, is_neox):
    assert table.dtype == F32 and table.is_contiguous() and positions.is_contiguous()
    assert positions.dtype in (torch.int32, torch.int64) and x.dtype in SIXTEEN_BIT
    vectors(table)
    # Interleaved, the load of the last sines runs on into the next row.
    assert positions.min() >= 0 and positions.max() < len(table) - (not is_neox)
    assert x.shape[-1] == table.shape[1] and table.shape[1] % 32 == 0
    cos, sin = flushed(table[positions])[:, None].chunk(2, -1)
    a, b = flushed(x).chunk(2, -1) if is_neox else flushed(x).unflatten(-1, (-1, 2)).unbind(-1)
    pair = a * cos - b * sin, b * cos + a * sin
    return torch.cat(pair, -1) if is_neox else torch.stack(pair, -1).flatten(-2)


class Pointwise:
    """Most public methods are FlashInfer's functions. `enable_pdl` has no default here, as FlashInfer's is on."""

    def __init__(self):
        self.calls = []  # (name, keywords)
        self.offsets = 2**32

    def functions(self):
        """The attributes of `flashinfer`."""
        names = [name for name in vars(Pointwise) if name[0] != "_" and name != "functions"]
        found = {name: functools.partial(self._call, name) for name in names}
        return {"rope": types.SimpleNamespace(mla_rope_quantize_fp8=found.pop("mla_rope_quantize_fp8")), **found}

    def _call(self, name, **keywords):
        self.calls.append((name, keywords))
        getattr(self, name)(**keywords)

    def _norm(self, input, weight, eps, out, bias=0.0, residual=None, ranks=(2,)):
        assert input.ndim in ranks and input.dtype in SIXTEEN_BIT and input.numel()
        assert weight.dtype == input.dtype and weight.shape == input.shape[-1:]
        vectors(weight)
        for tensor in (input, out) if residual is None else (input, out, residual):
            assert tensor.shape == input.shape
            vectors(tensor, 8 * tensor.itemsize)
            assert sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)) < self.offsets
            if tensor.ndim == 2 and tensor.is_contiguous():  # A CPU's allocations start on 64 bytes.
                assert tensor.data_ptr() % math.gcd(128 if tensor.is_cuda else 64, tensor[0].nbytes) == 0
        x = flushed(input)
        if residual is not None:
            assert residual.dtype == input.dtype and 4 * (32 + input.shape[1]) <= 227 << 10
            apart(input, residual)
            x = flushed(x + flushed(residual))
            residual.copy_(x)
        factor = flushed(flushed(x * x).mean(-1, keepdim=True) + eps).rsqrt()
        return flushed(flushed(x * factor) * (bias + flushed(weight)))

    def _quantize(self, out, values, scale, enable_pdl):
        assert not enable_pdl, "it reads the scale before it waits"
        assert out.dtype == E4M3 and scale.dtype == F32 and scale.shape == (1,) and not scale.requires_grad
        out.copy_((values * flushed(1 / flushed(scale))).nan_to_num(448.0).clamp(-448, 448))

    def rmsnorm(self, input, weight, eps, out, enable_pdl):
        out.copy_(self._norm(input, weight, eps, out, ranks=(2, 3)))

    def gemma_rmsnorm(self, input, weight, eps, out, enable_pdl):
        out.copy_(self._norm(input, weight, eps, out, 1.0))

    def fused_add_rmsnorm(self, input, residual, weight, eps, enable_pdl):
        input.copy_(self._norm(input, weight, eps, input, 0.0, residual))

    def gemma_fused_add_rmsnorm(self, input, residual, weight, eps, enable_pdl):
        input.copy_(self._norm(input, weight, eps, input, 1.0, residual))

    def rmsnorm_quant(self, out, input, weight, scale, eps, enable_pdl):
        self._quantize(out, self._norm(input, weight, eps, out), scale, enable_pdl)

    def fused_add_rmsnorm_quant(self, out, input, residual, weight, scale, eps, enable_pdl):
        self._quantize(out, self._norm(input, weight, eps, out, 0.0, residual), scale, enable_pdl)

    def _halves(self, input, out):
        assert input.is_contiguous() and out.is_contiguous() and input.dtype == out.dtype in SIXTEEN_BIT
        assert input.shape == (len(out), 2 * out.shape[1])
        vectors(input)
        vectors(out)
        return flushed(input).chunk(2, -1)

    def silu_and_mul(self, input, out, enable_pdl):
        gate, up = self._halves(input, out)
        out.copy_(flushed(flushed(gate * flushed(1 / (1 + (-gate).exp()))) * up))

    def gelu_and_mul(self, input, out, enable_pdl):
        gate, up = self._halves(input, out)
        out.copy_(flushed(flushed(gate * 0.5) * (1 + torch.erf(gate * 0.5**0.5)) * up))

    def apply_rope_with_cos_sin_cache_inplace(self, positions, query, key, head_size, cos_sin_cache, is_neox):
        assert 32 % max(head_size // 16, 1) == 0, "a head's threads must share a warp"
        assert query.dtype == key.dtype and len(query) == len(key) == len(positions)
        for tensor in query, key:
            heads = tensor.view(len(tensor), -1, head_size)
            vectors(heads)
            heads.copy_(flushed(rotate(heads, cos_sin_cache, positions, is_neox)))

    def mla_rope_quantize_fp8(
        self, cos_sin_cache, pos_ids, is_neox, quant_scale_q, quant_scale_kv, enable_pdl, **parts
    ):
        assert len(parts) == 8 and type(quant_scale_q) is type(quant_scale_kv) is float
        for name in "q_rope", "k_rope", "q_nope", "k_nope":
            x, out = parts[name], parts[f"{name}_out"]
            assert x.ndim == 3 and x.shape == out.shape and x.dtype in SIXTEEN_BIT and out.dtype == E4M3
            for tensor in x, out:
                vectors(tensor)
                assert max(tensor.stride()) < 2**32
            values = rotate(x, cos_sin_cache, pos_ids, is_neox) if name.endswith("rope") else flushed(x)
            out.copy_((values * (quant_scale_q if name[0] == "q" else quant_scale_kv)).clamp(-448, 448))
