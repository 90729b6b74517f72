"""What `argmax` and `sample` return, and what they refuse."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.core.aliasing import share_memory
from tokenspeed_kernel.ops.sampling.formats import signature
from tokenspeed_kernel.profiling import ShapeCapture
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, register_kernel
from tokenspeed_kernel.selection import kernel_override

NAN, INF = math.nan, math.inf
both_ops = pytest.mark.parametrize("op", ["argmax", "sample"])
both_solutions = pytest.mark.parametrize("solution", ["reference", "triton"])
FIXED = {"argmax": {}, "sample": {"seed": 0, "offset": 0}}
ODD_ROWS = [
    ([1, 3, 3, 2], 1),
    ([NAN, 1, 2, NAN], 2),
    ([-1, -0.0, 0.0, -1], 1),
    ([NAN, NAN, -INF, -INF], 2),
    ([NAN, NAN, NAN, NAN], 0),
    ([NAN, 1, INF, INF], 2),
]


@pytest.fixture
def randn(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


@pytest.fixture
def spy():
    """Registers a kernel above all others that runs the reference, and gives the list of its calls."""
    load_builtin_kernels()

    def register(mode, **declared):
        calls, reference = [], KernelRegistry.get().get_impl(f"torch_{mode}")
        declared |= {"signatures": [signature(torch.float32)], "priority": Priority.PLUGIN}

        @register_kernel("sampling", mode, name="spy", solution="spy", **declared)
        def kernel(*args, **call):
            calls.append((args, dict(call)))
            call.pop("enable_pdl", None)
            return reference(*args, **call)

        return calls

    yield register
    KernelRegistry.reset()


@pytest.mark.parametrize(
    ("dtype", "solution"), [(torch.bfloat16, "reference"), (torch.float16, "triton"), (torch.float64, None)]
)
def test_argmax_skips_nan_and_takes_the_first_of_equals(device, dtype, solution):
    rows, expected = zip(*ODD_ROWS, strict=True)
    ids = tk.argmax(torch.tensor(rows, dtype=dtype, device=device), solution=solution)
    assert (ids.dtype, ids.tolist()) == (torch.int64, list(expected))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn])
def test_argmax_of_another_dtype_falls_back_to_torch(device, dtype):
    logits, out = torch.tensor([[0, 1, 1], [1, 0, 0]], device=device).to(dtype), torch.empty(2, device=device).int()
    assert tk.argmax(logits, out=out) is out
    assert out.tolist() == [1, 0]


def test_argmax_without_a_kernel_falls_back_unless_one_was_named(device):
    logits = torch.tensor([[NAN, 1, 2]], device=device)
    load_builtin_kernels()
    try:
        for spec in KernelRegistry.get().get_for_operator("sampling", "argmax"):
            KernelRegistry.get()._unregister(spec.name)
        assert tk.argmax(logits).tolist() == [2]
        assert torch.compile(tk.argmax, fullgraph=True, backend="eager")(logits).tolist() == [2]
        for named in {"solution": "triton"}, {"override": "triton_argmax"}:
            with pytest.raises(tk.NoKernelFoundError):
                tk.argmax(logits, **named)
        with kernel_override("sampling", "argmax", "triton"), pytest.raises(tk.NoKernelFoundError):
            tk.argmax(logits)
    finally:
        KernelRegistry.reset()
    with pytest.raises(tk.NoKernelFoundError):
        tk.argmax(logits.double(), solution="reference")


@both_solutions
def test_sample_is_argmax_where_there_is_nothing_to_draw(device, solution):
    rows, expected = zip(*ODD_ROWS, strict=True)
    logits = torch.tensor(rows, device=device)
    for settings in {"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}:
        assert tk.sample(logits[:3], solution=solution, **settings).tolist() == list(expected[:3])
    assert tk.sample(logits[3:], solution=solution).tolist() == list(expected[3:])


@both_solutions
def test_a_draw_follows_the_documented_noise(device, solution):
    """Philox's first published answer makes these the noise of tokens 0 to 3 for seed 0 and offset 0."""
    bits = torch.tensor([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8], dtype=torch.float64)
    level = (-torch.log1p(-(bits + 0.5) / 2**32)).log()
    logits = (level + 1e-3 * torch.eye(4)).float().to(device)
    assert tk.sample(logits, seed=0, offset=0, solution=solution).tolist() == [0, 1, 2, 3]


@both_solutions
def test_a_row_draws_the_same_token_in_any_batch_and_position(device, randn, solution):
    logits = randn(5, 300)
    settings = {
        "temperature": torch.tensor([1.0, 0.0, 2.0, 0.7, 3.0], device=device),
        "top_k": torch.tensor([0, 5, 40, 0, 200], device=device),
        "top_p": torch.tensor([1.0, 0.5, 0.9, 0.8, 1.0], device=device),
        "min_p": torch.tensor([0.0, 0.0, 0.0, 0.01, 0.3], device=device),
        "seed": torch.tensor([1, 2, -3, 2**40, 1], device=device),
        "offset": torch.tensor([9, 0, 2**33, 7, 10], device=device),
    }
    whole, order = tk.sample(logits, solution=solution, **settings), [4, 2, 0]
    moved = tk.sample(logits[order], solution=solution, **{name: value[order] for name, value in settings.items()})
    assert torch.equal(moved, whole[order])
    for row in 2, 3:
        numbers = {name: value[row].item() for name, value in settings.items()}
        assert tk.sample(logits[row], solution=solution, **numbers) == whole[row]


def test_rows_with_one_seed_and_offset_share_their_noise(device):
    logits, counting = torch.zeros(32, 1000, device=device), torch.arange(32, device=device)
    assert len(tk.sample(logits, seed=3, offset=0, solution="reference").unique()) == 1
    for name in "seed", "offset":
        assert len(tk.sample(logits, solution="reference", **FIXED["sample"] | {name: counting}).unique()) > 28


@both_solutions
def test_without_a_seed_each_row_and_call_has_fresh_noise_from_torchs_generator(device, solution):
    logits, runs = torch.zeros(6, 1000, device=device), []
    for seed in 0, 0, 1:
        torch.manual_seed(seed)
        runs.append(torch.cat([tk.sample(logits, solution=solution) for _ in range(2)]))
    assert torch.equal(runs[0], runs[1]) and len(torch.cat(runs).unique()) >= 22


def test_a_seeded_draw_leaves_torchs_generator_alone(device):
    logits, after = torch.zeros(2, 50, device=device), []
    for calls in 0, 1:
        torch.manual_seed(0)
        for _ in range(calls):
            tk.sample(logits, seed=1, offset=2)
        after.append(torch.rand(4, device=device))
    assert torch.equal(*after)


@pytest.mark.parametrize(("given", "missing"), [("seed", "offset"), ("offset", "seed")])
@pytest.mark.parametrize("value", [0, torch.arange(3)], ids=["number", "tensor"])
def test_half_of_the_noises_address_is_refused(given, missing, value):
    with pytest.raises(ValueError, match=f"^sample: {given} was given without {missing}. Pass neither .* or both"):
        tk.sample(LOGITS, **{given: value})


@both_ops
@pytest.mark.parametrize("lead", [(), (1,), (2, 2), (0,), (2, 0)], ids=str)
def test_leading_axes_are_kept(device, randn, op, lead):
    logits, rows = randn(*lead, 50), math.prod(lead)
    seeds = torch.arange(rows, device=device)
    settings, flat = ({"seed": seeds.view(lead)}, {"seed": seeds}) if op == "sample" else ({}, {})
    ids = getattr(tk, op)(logits, **FIXED[op] | settings)
    assert (ids.shape, ids.dtype, ids.device) == (lead, torch.int64, logits.device)
    assert torch.equal(ids.flatten(), getattr(tk, op)(logits.view(rows, 50), solution="reference", **FIXED[op] | flat))
    assert getattr(tk, op)(logits).shape == lead


@both_ops
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_out_may_be_any_view(device, randn, op, dtype):
    logits, call = randn(2, 2, 50), partial(getattr(tk, op), **FIXED[op])
    expected = call(logits, solution="reference")
    for index in (0, slice(2), 1), (slice(2), 2, slice(2)):
        buffer = torch.full((3, 3, 3), -7, dtype=dtype, device=device)
        out = buffer[index]
        rows, wanted = (logits, expected) if out.ndim == 2 else (logits[0], expected[0])
        assert call(rows, out=out) is out
        assert out.tolist() == wanted.tolist()
        assert (buffer == -7).sum() == 27 - out.numel()


def test_a_kernel_never_writes_over_what_it_reads(device, randn, spy):
    calls, logits, offset = spy("sample"), randn(3, 50), torch.arange(3, device=device)
    expected = tk.sample(logits, seed=0, offset=offset)
    for out in offset.clone(), None:
        copy = logits.clone()
        given = {"offset": offset, "out": copy.view(torch.int32)[0, :3]} if out is None else {"offset": out, "out": out}
        assert tk.sample(copy, seed=0, **given).tolist() == expected.tolist()
        call = calls[-1][1]
        assert not share_memory(call["out"], call["logits"]) and not share_memory(call["out"], call["offset"])
    out = torch.empty_like(offset)
    tk.sample(logits, seed=0, offset=offset, out=out)
    assert calls[-1][1]["out"] is out


@both_ops
def test_logits_may_require_grad_and_inference_mode_works(randn, op):
    logits, call = randn(2, 50), partial(getattr(tk, op), **FIXED[op])
    expected = call(logits)
    assert torch.equal(call(logits.clone().requires_grad_()), expected)
    with torch.inference_mode():
        assert torch.equal(call(logits.clone(), out=torch.empty_like(expected)), expected)


@pytest.mark.parametrize(
    ("given", "received"),
    [
        ({}, {"temperature": 1.0, "top_k": None, "top_p": None, "min_p": None, "seed": 0, "offset": 0}),
        ({"top_k": -1, "top_p": 1, "min_p": 0}, {"top_k": None, "top_p": None, "min_p": None}),
        ({"top_k": 50, "top_p": 1.5, "min_p": -1.0}, {"top_k": None, "top_p": None, "min_p": None}),
        ({"top_k": np.int32(49), "top_p": np.float32(0.5), "min_p": 1}, {"top_k": 49, "top_p": 0.5, "min_p": 1.0}),
        ({"temperature": 2, "seed": 2**64 - 1, "offset": 2**63}, {"temperature": 2.0, "seed": -1, "offset": -(2**63)}),
        ({"seed": np.uint64(2**64 - 2), "offset": 2**63 - 1}, {"seed": -2, "offset": 2**63 - 1}),
    ],
)
def test_kernels_get_plain_numbers(randn, spy, given, received):
    calls = spy("sample")
    tk.sample(randn(2, 50), **FIXED["sample"] | given)
    ((args, call),) = calls
    assert not args
    assert [(call[name], type(call[name])) for name in received] == [(v, type(v)) for v in received.values()]


def test_kernels_get_tensors_as_views_with_an_entry_for_each_row(device, randn, spy):
    calls, seed, top_p = spy("sample"), torch.tensor(4, device=device), randn(3, 2).abs()[:, 0]
    tk.sample(randn(3, 50), seed=seed, offset=0, top_p=top_p)
    call = calls[0][1]
    assert (call["seed"].shape, call["seed"].stride(), call["seed"].data_ptr()) == ((3,), (0,), seed.data_ptr())
    assert call["top_p"] is top_p


@both_ops
@pytest.mark.parametrize("features", [set(), {"pdl"}], ids=["plain", "pdl"])
def test_pdl_reaches_only_kernels_that_declare_it_and_no_rows_launch_nothing(randn, spy, op, features):
    calls = spy(op, features=features)
    for rows in 0, 2:
        getattr(tk, op)(randn(rows, 50), enable_pdl=True)
    ((args, call),) = calls
    assert (len(args), call.get("enable_pdl", False)) == (op == "argmax", bool(features))


@both_ops
def test_a_recorded_call_has_its_rows_and_vocabulary(randn, op, monkeypatch):
    records = []
    monkeypatch.setattr("tokenspeed_kernel.profiling.instrumentation.active", True)
    monkeypatch.setattr(ShapeCapture, "record", lambda self, *record: records.append(record))
    getattr(tk, op)(randn(2, 3, 50), solution="reference")
    assert records == [("sampling", op, f"torch_{op}", torch.float32, {"M": 6, "V": 50})]


LOGITS = torch.zeros(3, 8)


@both_ops
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a torch.Tensor"),
        ({"logits": torch.tensor(1.0)}, ValueError, "logits must have at least one axis"),
        ({"logits": torch.zeros(3, 0)}, ValueError, "logits must be .* at least one token"),
        ({"logits": LOGITS.cfloat()}, ValueError, "logits must be .*complex64"),
        ({"out": [0, 0, 0]}, TypeError, "out must be a torch.Tensor"),
        ({"out": torch.zeros(3)}, ValueError, r"out must be int32 or int64 of shape \[3\]"),
        ({"out": torch.zeros(3, 1).long()}, ValueError, r"out must be int32 or int64 of shape \[3\]"),
        ({"out": torch.zeros(3, device="meta").long()}, ValueError, "out is on meta"),
        ({"out": torch.zeros(1).long().expand(3)}, ValueError, "out is an expanded view"),
    ],
)
def test_bad_tensors_are_named(op, arguments, error, message):
    with pytest.raises(error, match=f"^{op}: {message}"):
        getattr(tk, op)(**{"logits": LOGITS} | arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", LOGITS.double()),
        *(("temperature", value) for value in (-0.5, NAN, INF, None, "1", True, torch.ones(3).long(), torch.ones(2))),
        *(("top_k", value) for value in (2.0, True, 2**63, [1, 2, 3], torch.ones(3), torch.ones(3, 1).long())),
        *(("top_p", value) for value in (-0.1, NAN, torch.ones(3, 8))),
        *(("min_p", value) for value in (1.5, NAN, torch.ones(3, device="meta"))),
        *(("seed", value) for value in (1.0, 2**64, -(2**63) - 1, torch.Generator(), torch.ones(3).short())),
        *(("offset", value) for value in (2**64, torch.ones(0).long())),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=f"^sample: {name} "):
        tk.sample(**{"logits": LOGITS, **FIXED["sample"], name: value})
