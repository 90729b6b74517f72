"""Running a checked `mm` or `bmm`: the caller's tensors in the forms that the selected kernel declares."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch

from tokenspeed_kernel.ops.core.dispatch import Dispatcher
from tokenspeed_kernel.ops.core.mutation import mark_written
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.microscaled import as_dtype
from tokenspeed_kernel.ops.gemm.problem import Arguments, describe, squares
from tokenspeed_kernel.ops.quantization import quantize_fp8_with_scale
from tokenspeed_kernel.ops.quantization.calling import takes_pdl
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import add_bias, as_factor, may_overlap
from tokenspeed_kernel.selection import SelectedKernel

# out, A, B, A_scales, B_scales, bias, alpha, enable_pdl. A plain tuple, which is quicker to build than a record.
Operands = tuple[Any, ...]


@attrs.frozen
class _Calling:
    """How one kernel wants to be called, read from its spec."""

    kernel: SelectedKernel
    impl: Callable[..., torch.Tensor]
    transpose_a: bool
    transpose_b: bool
    features: frozenset[str]
    swizzled: tuple[bool, bool]  # the layouts in which it gets the one-byte scales of A and B


class Plan:
    """All that calls with the same shapes, dtypes and options have in common."""

    __slots__ = (
        "_calling",
        "_empty",
        "_flatten",
        "_problem",
        "_scales_fit",
        "direct",
        "dispatcher",
        "is_kn",
        "squares",
    )

    def __init__(self, args: Arguments, override: str | None, expected_kernel_name: str | None) -> None:
        op = args.op
        p = self._problem = describe(args)
        self.squares, self.is_kn = squares(args, p), p.b_is_kn
        self._scales_fit = p.scaling == "channel" and all(
            scales is not None and scales.shape == (*p.batch, channels)
            for scales, channels in ((args.A_scales, p.M), (args.B_scales, p.N))
        )
        self._flatten = op == "mm" and args.A.ndim != 2
        shape = {"M": p.M, "N": p.N, "K": p.K}
        if op == "mm":
            traits = formats.mm_traits(p.M, p.N, p.K, p.out_dtype, has_alpha=args.alpha is not None)
        else:
            shape = {"B": p.batch[0], **shape}
            traits = formats.bmm_traits(p.batch[0], p.M, p.N, p.K, p.out_dtype, has_alpha=args.alpha is not None)
            traits |= stride_traits(args.A, args.B, args.out)
        self._empty = not all(shape.values())
        self.direct = op == "mm" and args.out is None and not self._flatten and not self._empty
        self._calling: _Calling | None = None
        self.dispatcher = Dispatcher(
            "gemm",
            op,
            p.signature,
            device=args.A.device,
            dtype=args.B.dtype,
            shape=shape,
            traits=traits,
            override=override,
            expected_kernel_name=expected_kernel_name,
        )

    def run(self, operands: Operands) -> torch.Tensor:
        """What a `direct` call can skip, around `dispatcher.run(invoke, operands)`."""
        p = self._problem
        out, A, B, A_scales, B_scales, bias, alpha, enable_pdl = operands
        if bias is not None and p.batch:
            bias = bias.expand(*p.batch, p.N)
        result: torch.Tensor
        target = None
        if self._empty:  # no rows, no columns, or a sum of nothing
            result = add_bias(A.new_zeros((*p.batch, p.M, p.N), dtype=p.out_dtype), bias)
        else:
            if out is not None:
                target = self._target(out, (A, B, A_scales, B_scales, bias, alpha))
            if self._flatten:
                A = A.reshape(p.M, -1)
            result = self.dispatcher.run(self.invoke, (target, A, B, A_scales, B_scales, bias, alpha, enable_pdl))
        if out is not None:
            if result is target:
                mark_written(out)
            else:
                out.detach().copy_(result.reshape(p.out_shape))
            result = out
        elif self._flatten:
            result = result.reshape(p.out_shape)
        return result

    def _target(self, out: torch.Tensor, inputs: tuple[object, ...]) -> torch.Tensor | None:
        """`out` as a kernel can write it, or None if the result has to be copied there."""
        if any(isinstance(x, torch.Tensor) and may_overlap(out, x) for x in inputs):
            return None
        if out.is_contiguous():
            return out.view(-1, out.shape[-1]) if self._flatten else out
        if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
            raise ValueError("out is an expanded view, so its elements share memory; pass a tensor of its own")
        return out if not self._flatten and out.stride(-1) == 1 and out.stride(-2) >= out.shape[-1] else None

    def invoke(self, kernel: SelectedKernel, operands: Operands) -> torch.Tensor:
        out, A, B, A_scales, B_scales, bias, alpha, enable_pdl = operands
        p, calling = self._problem, self._calling
        if calling is None or calling.kernel is not kernel:
            calling = self._calling = self._read_spec(kernel)
        features = calling.features
        if B_scales is not None:
            if p.microscales is not None:
                A, B, A_scales, B_scales = self._microscaled(A, B, A_scales, B_scales, calling.swizzled)
            elif not self._scales_fit:
                if A_scales is None:
                    A, A_scales = self._quantize(A, B.dtype, "column_major_scales" in features, enable_pdl)
                A_scales, B_scales = self._shape_scales(A_scales, B_scales)
        if calling.transpose_a:
            A = A.mT
        if calling.transpose_b:
            B = B.mT
        if alpha is not None:
            alpha = as_factor(alpha, A.device)

        block_size = None if p.block is None else list(p.block)
        if bias is None and out is None and not enable_pdl:
            return calling.impl(A, B, A_scales, B_scales, p.out_dtype, alpha=alpha, block_size=block_size)
        declared: dict[str, Any] = {}
        if bias is not None and "bias" in features:
            declared["bias"], bias = bias, None
        if out is not None and "out" in features:
            declared["out"] = out
        if enable_pdl and takes_pdl(kernel, enable_pdl):
            declared["enable_pdl"] = True
        result = calling.impl(A, B, A_scales, B_scales, p.out_dtype, alpha=alpha, block_size=block_size, **declared)
        return add_bias(result, bias)

    def _read_spec(self, kernel: SelectedKernel) -> _Calling:
        p, spec = self._problem, kernel.spec
        impl, swizzled = kernel.impl, (False, False)
        if p.microscales is not None:
            layouts, (a, b) = formats.scale_layouts(spec.traits), p.microscales
            if len(layouts) > 1:
                swizzled = (a is not None and a.swizzled, b.swizzled)
                impl = partial(impl, swizzled=swizzled)
            elif "swizzled" in layouts:
                swizzled = (True, True)
        swapped = formats.swapped_operands(spec.traits)
        return _Calling(kernel, impl, "A" in swapped, ("B" in swapped) != p.b_is_kn, spec.features, swizzled)

    def _microscaled(
        self,
        A: torch.Tensor,
        B: torch.Tensor,
        A_scales: torch.Tensor | None,
        B_scales: torch.Tensor,
        swizzled: tuple[bool, bool],
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor]:
        """The operands in the dtypes of the signature, and their scales in the kernel's layouts."""
        p = self._problem
        assert p.scaling is not None and p.microscales is not None
        stored, (a, b) = FORMATS[p.scaling], p.microscales
        if a is not None and A_scales is not None:
            A, A_scales = as_dtype(A, stored.dtype), a.arrange(A_scales, stored.scale_dtype, swizzled[0])
        return A, as_dtype(B, stored.dtype), A_scales, b.arrange(B_scales, stored.scale_dtype, swizzled[1])

    def _quantize(
        self, A: torch.Tensor, dtype: torch.dtype, column_major: bool, enable_pdl: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        block = self._problem.block
        if block is None:
            return quantize_fp8_with_scale(A, "token", enable_pdl=enable_pdl, dtype=dtype)
        return quantize_fp8_with_scale(
            A, "token_group", block[1], enable_pdl=enable_pdl, dtype=dtype, column_major_scales=column_major
        )

    def _shape_scales(self, A_scales: torch.Tensor, B_scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the scales in the one shape that kernels take for each granularity."""
        p = self._problem
        if p.scaling == "tensor":
            return A_scales.reshape(1), B_scales.reshape(1)
        if p.scaling == "channel":
            return self._per_channel(A_scales, p.M), self._per_channel(B_scales, p.N)
        if A_scales.shape[:-1] != (*p.batch, p.M):
            A_scales = A_scales.reshape(*p.batch, p.M, -1)
        return A_scales, B_scales.mT if p.b_is_kn else B_scales

    def _per_channel(self, scales: torch.Tensor, channels: int) -> torch.Tensor:
        shape = (*self._problem.batch, channels)
        if scales.shape == shape:
            return scales
        if len(shape) == 1 and scales.numel() == channels:
            return scales.flatten()
        if scales.numel() == 1:
            return scales.reshape(1).expand(shape)
        scales = scales.reshape(*shape[:-1], -1)
        return scales if scales.shape == shape else scales.expand(shape)


def stride_traits(A: torch.Tensor, B: torch.Tensor, out: torch.Tensor | None) -> dict[str, object]:
    return {
        "a_inner_stride_one": A.stride(-1) == 1,
        "b_n_stride_one": B.stride(-2) == 1,
        "out_inner_stride_one": out is None or out.stride(-1) == 1,
    }
