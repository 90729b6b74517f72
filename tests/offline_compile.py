"""Compile the real launches of the Triton kernels for a simulated GPU, and print what came out as JSON.

    python tests/offline_compile.py h100

It needs a process of its own: the interpreter must be off, and a failed compile can abort Python.
"""

import json
import re
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

import tokenspeed_kernel as tk
from tokenspeed_kernel.platform import Platform, builtin_platform

MATRIX = re.compile(r"(?:wgmma\.mma|mma\.sync|tcgen05\.mma|v_mfma)\S*")


def unset_registers(sass):
    """The uniform registers that an addition reads before any instruction has named them: a miscompile."""
    named, unset = set(), []
    for operation, operands in re.findall(r"\t(?:@\S+ )?([A-Z][A-Z0-9.x_]*) ([^;]*);", sass):
        registers = [int(number) for number in re.findall(r"UR(\d+)", operands)]
        if operation.startswith("UIADD3"):
            unset += [f"UR{number}" for number in registers[1:] if number not in named]
        named.update(registers)
        if registers and re.search(r"\.(64|WIDE)", operation):
            named.add(registers[0] + 1)
    return unset


class RecordingDriver:
    """Takes the place of Triton's GPU driver. Kernels are compiled and loaded, and their launches do nothing."""

    def __init__(self, platform):
        major, minor = platform.arch_version.major, platform.arch_version.minor
        self.target = GPUTarget("cuda", 10 * major + minor, 32)
        if platform.is_amd:
            self.target = GPUTarget("hip", {4: "gfx942", 5: "gfx950"}[minor], 64)
        self.shared_memory = platform.max_shared_memory_per_block
        self.utils = self

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_device_properties(self, _device):
        return {"max_shared_mem": self.shared_memory}

    def load_binary(self, name, *_):
        return name, name, 0, 0, 1024

    def launcher_cls(self, *_):
        return lambda *_: None


def operands(form, M, N, K, fp8, batch=()):
    def empty(*shape, dtype=torch.float32):
        return torch.empty((*batch, *shape), dtype=dtype, device="meta")

    if form in ("bf16", "fp32"):
        dtype = torch.bfloat16 if form == "bf16" else torch.float32
        return {"A": empty(M, K, dtype=dtype), "B": empty(N, K, dtype=dtype), "bias": empty(N), "alpha": 2.0}
    A, B = empty(M, K, dtype=torch.bfloat16), empty(N, K, dtype=fp8)
    if form == "block":
        return {"A": A, "B": B, "B_scales": empty(-(-N // 128), -(-K // 128)), "block_size": [128, 128]}
    return {"A": A, "B": B if batch else B.T, "B_scales": empty(N)}


def attention(fp8):
    """The largest tiles of each kind, and an FP8 cache if the chip has the type."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    offsets, paging = empty(3, dtype=torch.int32), (empty(2, 8, dtype=torch.int32), empty(2, dtype=torch.int32), 512)
    k, cache = empty(99, 2, 256), empty(9, 64, 2, 256, dtype=fp8 or torch.bfloat16)
    tk.mha_prefill(empty(99, 8, 256), k, k, offsets, [0, 9, 99], 90, solution="triton")
    tk.mha_decode_with_kvcache(empty(2, 8, 256), cache, cache, *paging, 1, solution="triton")
    latent = empty(2, 1, 128, 576), empty(9, 64, 576)
    tk.mla_decode_with_kvcache(*latent, *paging, 128, 512, 64, 0.1, solution="triton")


def expert_layer(weight_dtype, batches):
    """Qwen3-30B-A3B's layer, whose last batch gets the largest tiles."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    w = types.SimpleNamespace(top_k=8)
    for name, rows, columns in ("w13_weight", 1536, 2048), ("w2_weight", 2048, 768):
        if weight_dtype == "unquant":
            setattr(w, name, empty(128, rows, columns))
        elif weight_dtype == "fp8":
            setattr(w, name, empty(128, rows, columns, dtype=torch.float8_e4m3fn))
            setattr(w, f"{name}_scale_inv", empty(128, rows // 128, columns // 128, dtype=torch.float32))
        else:
            setattr(w, name, empty(128, rows, columns // 2, dtype=torch.uint8))
            setattr(w, f"{name}_scale", empty(128, rows, columns // 32, dtype=torch.uint8))
    plan = tk.moe_plan(weight_dtype, solution="triton")
    for tokens in batches:
        tk.moe_apply(plan, empty(tokens, 2048), w, empty(tokens, 128))


def microscaled():
    """Each quantizer, and a product on what it gives."""
    x = torch.empty(300, 4096, dtype=torch.bfloat16, device="meta")
    tk.quantize_mxfp4(x, solution="triton")
    values, scales = tk.quantize_mxfp8(x, solution="triton")
    tk.mm(x.half(), values, B_scales=scales, quant="mxfp8", override="triton")
    values, scales = tk.quantize_nvfp4(x, solution="triton")
    tk.mm(values, values.T, A_scales=scales, B_scales=scales.T, quant="nvfp4", override="triton")


def decoder(tokens, fp8):
    """The rest of a decoder at Llama-3-8B's sizes, with FP8 results if the chip has the type."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, gate_up, ids = empty(tokens, 4096), empty(tokens, 28672), empty(tokens, dtype=torch.int32)
    q, k, v = empty(tokens, 6144).split([4096, 1024, 1024], dim=1)
    cache, table = empty(9, 64, 8, 128, dtype=fp8 or torch.bfloat16), empty(99, 128, dtype=torch.float32)
    if fp8:
        tk.rmsnorm_quantize_fp8(x, empty(4096), 1e-5, x, group_size=128, solution="triton")
        tk.act_and_mul_quantize_fp8(gate_up, "gelu", solution="triton")
        tk.apply_rope_mla(ids, *[empty(tokens, 16, 128)] * 4, table, False, fp8, solution="triton")
    else:
        tk.rmsnorm(x, empty(4096), 1e-5, x, solution="triton")
        tk.gelu_and_mul(gate_up, solution="triton")
    tk.qk_rmsnorm(q, k, empty(128), empty(128), 1e-5, solution="triton")
    store = tk.FusedSetKVBufferArg(v, cache, cache, None, None, ids)
    tk.apply_rope(ids, q, k, 128, table, fused_set_kv_buffer_arg=store, solution="triton")
    tk.store_kv_cache(k, v, cache, cache, ids, solution="triton")
    tk.hadamard_transform(empty(tokens, 128), solution="triton")
    tk.argmax(empty(tokens, 128256), solution="triton")
    tk.sample(empty(tokens, 128256), top_k=ids, top_p=0.9, seed=tokens, offset=tokens, solution="triton")


def calls(platform, thorough):
    """Yields a label after each group of calls."""
    fp8 = platform.fp8e4m3fn.dtype
    has_fp8 = "tensor_core:f8" in platform.features
    for form in ["bf16", "fp32"] + ["channel", "block"] * has_fp8:
        for M in (1, 4096) if form != "fp32" else (1,):
            tk.mm(**operands(form, M, 4096, 4096, fp8), override="triton")
        if thorough:
            tk.bmm(**operands(form, 100, 512, 512, fp8, (3,)), override="triton", enable_pdl=True)
            tk.mm(**operands(form, 5, 77, 333, fp8), override="triton")
        yield form
    if has_fp8:
        x = torch.empty(7, 20000, dtype=torch.bfloat16, device="meta")
        tk.quantize_fp8(x, 2.0, solution="triton")
        tk.quantize_fp8_with_scale(x, "tensor", scale_encoding="ue8m0", solution="triton")
        tk.quantize_fp8_with_scale(x, "token", solution="triton")
        yield "quantize"
    attention(fp8 if has_fp8 else None)
    yield "attention"
    for weight_dtype in "unquant", "fp8", "mxfp4":
        expert_layer(weight_dtype, (1, 4096) if weight_dtype == "mxfp4" else (4096,))
        yield f"moe {weight_dtype}"
    microscaled()
    yield "microscaled"
    decoder(64, fp8 if has_fp8 else None)
    yield "decoder"
    if thorough:
        # ptxas 12.8 miscompiles this call if the tiles of its keys and values have rows of different lengths.
        q, k, v = (torch.empty(99, 8, size, dtype=fp8, device="meta") for size in (64, 64, 32))
        offsets = torch.empty(2, dtype=torch.int32, device="meta")
        tk.mla_prefill(q, k, v, offsets, offsets, 99, 99, 0.1, logit_cap=8.0, override="triton_mla_prefill_fp8")
        yield "attention, narrow values"
        for label, batches in ("batch 1 to 64", range(1, 65)), ("batch 1 to 64 again", range(64, 0, -1)):
            for M in batches:
                tk.mm(**operands("block", M, 2048, 4096, fp8), override="triton")
            yield label
        expert_layer("mxfp4", range(1, 65))
        yield "moe batch 1 to 64"
        for tokens in range(1, 65):
            decoder(tokens, fp8)
        yield "decoder batch 1 to 64"


def main(name):
    platform, compiled, report = builtin_platform(name), [], {}
    Platform.override(platform)
    triton.runtime.driver.set_active(RecordingDriver(platform))
    compile_kernel = triton.compiler.compile

    def recording_compile(*args, **kwargs):
        compiled.append(compile_kernel(*args, **kwargs))
        return compiled[-1]

    triton.compiler.compile = recording_compile
    for label in calls(platform, thorough=platform.is_hopper):
        report[label] = [
            {
                "name": kernel.name,
                "shared": kernel.metadata.shared,
                "unset": unset_registers(kernel.asm["sass"]) if "wgmma" in kernel.asm.get("ptx", "") else [],
                "matrix": MATRIX.findall(kernel.asm["amdgcn" if platform.is_amd else "ptx"])[:1],
            }
            for kernel in compiled
        ]
        compiled.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
