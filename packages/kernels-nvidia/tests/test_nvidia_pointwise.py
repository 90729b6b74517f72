"""FlashInfer's norms, activations and rotary embeddings: when they are selected, and what they are handed."""

import functools
import inspect
import math
import sys
import types

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.ops.activation import flashinfer as activation_paths
from tokenspeed_kernel.ops.layernorm import flashinfer as layernorm_paths
from tokenspeed_kernel.ops.layernorm.flashinfer import kernels as norm_kernels
from tokenspeed_kernel.platform import Platform, builtin_platform, library_failures
from tokenspeed_kernel.registry import KernelRegistry, Priority

BF16, FP8, EPS = torch.bfloat16, torch.float8_e4m3fn, 1e-6
FLASHINFER, REFERENCE = {"solution": "flashinfer"}, {"solution": "reference"}


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=BF16: torch.randn(shape, generator=generator).to(device, dtype)


@pytest.fixture
def calls(normal, device):
    """A call of each FlashInfer kernel through the public ops. Each takes the op's keywords, and makes its operands."""

    def lookup(size=64):
        return {"positions": torch.arange(3, device=device), "cos_sin_cache": normal(3, size, dtype=torch.float32)}

    def norm(op, adding, size=96, dtype=BF16, weight_dtype=BF16, **options):
        residual = normal(3, size, dtype=dtype) if adding else None
        return op(normal(3, size, dtype=dtype), normal(size, dtype=weight_dtype), EPS, residual, **options)

    def rope(size=64, **options):
        return tk.apply_rope(q=normal(3, 256), k=normal(3, 128), head_size=128, **lookup(size), **options)

    def mla(size=64, nope=128, **options):
        parts = {"q_rope": normal(3, 2, size), "k_rope": normal(3, size), "q_nope": normal(3, 2, nope)}
        return tk.apply_rope_mla(**parts, k_nope=normal(3, nope), **lookup(size), **options)

    def qk(**options):
        return tk.qk_rmsnorm(normal(3, 192), normal(3, 96), normal(96), normal(96), EPS, **options)

    return {
        "rmsnorm": functools.partial(norm, tk.rmsnorm, False),
        "add_rmsnorm": functools.partial(norm, tk.rmsnorm, True),
        "qk_rmsnorm": qk,
        "rmsnorm_quantize_fp8": functools.partial(norm, tk.rmsnorm_quantize_fp8, False, scale=0.5),
        "add_rmsnorm_quantize_fp8": functools.partial(norm, tk.rmsnorm_quantize_fp8, True, scale=0.5),
        "silu_and_mul": lambda size=8, **options: tk.silu_and_mul(normal(3, 2 * size), **options),
        "gelu_and_mul": lambda **options: tk.gelu_and_mul(normal(3, 16), **options),
        "rope": rope,
        "rope_mla": mla,
    }


def lose_triton():
    h100 = builtin_platform("h100")
    Platform.override(attrs.evolve(h100, runtime_features=h100.runtime_features - {"lib:triton"}))


def test_they_rank_between_triton_and_the_references(pointwise, calls):
    lose_triton()
    for name, call in calls.items():
        assert KernelRegistry.get().get_by_name(f"flashinfer_{name}").priority < Priority.PORTABLE
        pointwise.calls.clear()
        call()
        assert pointwise.calls, name


@pytest.mark.parametrize(
    ("platform", "absent"),
    [
        ("a100", ("add_", "fp8", "mla")),
        ("l40s", ("add_",)),
        ("h100", ()),
        ("b200", ()),
        ("rtx5090", ("add_",)),
        ("mi300x", ("",)),
    ],
)
def test_each_runs_only_on_the_chips_that_have_what_it_needs(pointwise, calls, platform, absent):
    Platform.override(builtin_platform(platform))
    for name, call in calls.items():
        if any(part in name for part in absent):
            with pytest.raises(tk.NoKernelFoundError):
                call(**FLASHINFER)
        else:
            call(**FLASHINFER, override=f"flashinfer_{name}")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rmsnorm", {"size": 100}),
        ("rmsnorm", {"weight_dtype": torch.float32}),
        ("rmsnorm", {"dtype": torch.float32, "weight_dtype": torch.float32}),
        ("add_rmsnorm", {"size": 65536}),
        ("rmsnorm_quantize_fp8", {"scale": None}),
        ("rmsnorm_quantize_fp8", {"scale": None, "group_size": 32}),
        ("add_rmsnorm_quantize_fp8", {"gemma": True}),
        ("add_rmsnorm_quantize_fp8", {"dtype": torch.float16}),
        ("silu_and_mul", {"size": 12}),
        ("rope", {"size": 16}),
        ("rope", {"size": 96}),
        ("rope_mla", {"size": 48}),
        ("rope_mla", {"nope": 24}),
        ("rope_mla", {"quantize_dtype": torch.float8_e4m3fnuz}),
    ],
    ids=str,
)
def test_what_a_wrapper_cannot_honour_is_refused(pointwise, calls, name, options):
    with pytest.raises(tk.NoKernelFoundError):
        calls[name](**options, **FLASHINFER)


def test_device_scales_and_the_fused_store_are_refused(pointwise, calls, normal, device):
    slots = torch.arange(3, device=device)
    store = tk.FusedSetKVBufferArg(normal(3, 128), normal(4, 128), normal(4, 128), None, None, slots)
    with pytest.raises(tk.NoKernelFoundError, match="has_fused_kv"):
        calls["rope"](fused_set_kv_buffer_arg=store, **FLASHINFER)
    with pytest.raises(tk.NoKernelFoundError, match="has_scale_kv_tensor"):
        calls["rope_mla"](quant_scale_kv=torch.ones(1, device=device), **FLASHINFER)


@pytest.mark.parametrize(("platform", "asked"), [("h100", False), ("h100", True), ("l40s", True)])
def test_a_launch_starts_early_only_on_request_and_since_hopper(pointwise, calls, platform, asked):
    Platform.override(builtin_platform(platform))
    for name in "rmsnorm", "qk_rmsnorm", "silu_and_mul", "rope_mla":
        calls[name](enable_pdl=asked, **FLASHINFER)
    assert {keywords["enable_pdl"] for _, keywords in pointwise.calls} == {asked and platform == "h100"}


def test_slices_of_a_projection_are_used_where_they_lie(pointwise, normal, device):
    (q, k, _), residual = normal(5, 512).split([256, 128, 128], -1), normal(5, 256)[:, 128:]
    positions, table = torch.arange(5, device=device), normal(8, 64, dtype=torch.float32)
    tk.rmsnorm(k, normal(128), EPS, residual, k, residual_out=residual, **FLASHINFER)
    tk.apply_rope(positions, q, k, 128, table, **FLASHINFER)
    (_, norm), (_, rope) = pointwise.calls
    handed = norm["input"], norm["residual"], rope["query"], rope["key"]
    assert [tensor.data_ptr() for tensor in handed] == [tensor.data_ptr() for tensor in (k, residual, q, k)]


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        step = 0.13 if a.dtype == FP8 else 0.008
        torch.testing.assert_close(a.float(), b.float(), rtol=step, atol=step / 64, equal_nan=True)


@pytest.mark.parametrize("place", [torch.clone, layouts.padded], ids=["contiguous", "padded"])
def test_norms_past_32_bit_offsets_go_in_parts(pointwise, normal, monkeypatch, place):
    pointwise.offsets = 400
    monkeypatch.setattr(norm_kernels, "_MAX_ELEMENTS", 400)
    x, residual, weight, half = place(normal(9, 96)), place(normal(9, 96)), normal(96), normal(48)
    for call in (
        functools.partial(tk.rmsnorm, x, weight, EPS),
        functools.partial(tk.rmsnorm, x, weight, EPS, residual),
        functools.partial(tk.qk_rmsnorm, x, residual, half, half, EPS),
        functools.partial(tk.qk_rmsnorm, x, residual, half, half, EPS, gemma=True),
        functools.partial(tk.rmsnorm_quantize_fp8, x, weight, EPS, scale=0.1),
        functools.partial(tk.rmsnorm_quantize_fp8, x, weight, EPS, residual, scale=0.1),
    ):
        assert_close(call(**FLASHINFER), call(**REFERENCE))


@pytest.mark.parametrize("adding", [False, True])
def test_quantizing_keeps_nan(pointwise, normal, adding):
    x, weight = normal(4, 96), normal(96)
    x[1, 3], x[2, 5], weight[7] = math.nan, math.inf, math.nan
    call = functools.partial(tk.rmsnorm_quantize_fp8, x, weight, EPS, normal(4, 96) if adding else None, scale=0.1)
    ours = call(**FLASHINFER)
    assert ours[0].float().isnan().sum(-1).tolist() == [1, 96, 2, 1]
    assert_close(ours, call(**REFERENCE))


@pytest.mark.parametrize("is_neox", [False, True])
def test_positions_outside_the_table_leave_other_tokens_alone(pointwise, normal, device, is_neox):
    q, k, table = normal(4, 160), normal(4, 80), normal(8, 32, dtype=torch.float32)
    wild = torch.tensor([7, -1, 0, 2**40], device=device)
    ours = tk.apply_rope(wild, q.clone(), k.clone(), 80, table, is_neox, **FLASHINFER)
    theirs = tk.apply_rope(wild, q.clone(), k.clone(), 80, table, is_neox, **REFERENCE)
    assert_close(ours, theirs)
    assert ours[1][1::2, :32].isnan().all() and ours[1][::2].isfinite().all()
    assert ours[1][:, 32:].equal(k[:, 32:])


def test_without_a_working_nvcc_the_next_kernel_finds_its_inputs_whole(pointwise, normal, monkeypatch):
    def fail(**_):
        raise RuntimeError("Could not find nvcc")

    lose_triton()
    monkeypatch.setattr(pointwise, "fused_add_rmsnorm", fail)
    x, residual, weight = normal(3, 96), normal(3, 96), normal(96)
    expected = tk.rmsnorm(x, weight, EPS, residual, **REFERENCE)
    with pytest.warns(Warning, match="Could not find nvcc"):
        assert_close(tk.rmsnorm(x, weight, EPS, residual, residual_out=x), expected)
    assert "flashinfer" in library_failures()


@pytest.mark.parametrize("prefix", ["", "gemma_"])
def test_the_engines_import_paths_run_the_public_ops(normal, monkeypatch, prefix):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    x, residual, weight, out = normal(3, 20), normal(3, 20), normal(20), normal(3, 20)
    public = functools.partial(tk.rmsnorm, x, weight, EPS, gemma=bool(prefix))
    assert getattr(layernorm_paths, f"{prefix}rmsnorm")(x, weight, EPS, out=out, enable_pdl=True) is out
    assert out.equal(public())
    expected = public(residual)
    assert getattr(layernorm_paths, f"{prefix}fused_add_rmsnorm")(x, residual, weight, EPS, enable_pdl=True) is None
    assert_close((x, residual), expected)
    for name in "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul":
        assert getattr(activation_paths, name) is getattr(tk, name)


def test_every_call_binds_to_flashinfers_own_signature(installed, pointwise, calls):
    for call in calls.values():
        call(**FLASHINFER)
    for name in "rmsnorm", "add_rmsnorm":
        calls[name](gemma=True, **FLASHINFER)
    assert len({name for name, _ in pointwise.calls}) == len(pointwise.functions())
    for name, keywords in pointwise.calls:
        inspect.signature(getattr(installed.rope if name.startswith("mla") else installed, name)).bind(**keywords)


def test_flashinfers_python_passes_partial_heads_on_as_they_lie(installed, pointwise, calls, monkeypatch):
    """It documents flat heads only."""
    launches = []
    compiled = types.SimpleNamespace(apply_rope_pos_ids_cos_sin_cache=lambda *arguments: launches.append(arguments))
    monkeypatch.setattr(installed.rope, "get_rope_module", lambda: compiled)
    q, _ = calls["rope"](**FLASHINFER)
    ((name, keywords),) = pointwise.calls
    getattr(installed, name)(**keywords)
    ((q_in, _, q_out, *_),) = launches
    assert q_in.is_set_to(q.view(3, 2, 128)[..., :64]) and q_out.is_set_to(q_in)
