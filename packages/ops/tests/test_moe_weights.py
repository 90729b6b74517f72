"""The life of a layer's weights: prepared, prepared again, reloaded, copied, moved, and half prepared."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.moe.layer import layer_of

NAMES = ("w13_weight", "w2_weight")


def plan_for(kind="unquant", **options):
    return tk.moe_plan(kind, torch.float32, **options)


def shuffle(plan, w):
    """Like a vendor's preprocessor, it keeps the shapes, adds attributes, and does harm if it runs twice."""
    w.w13_weight.copy_(w.w13_weight.roll(1, 1))
    w.w2_weight.div_(4)
    factor, zeros = w.w2_weight.new_full((), 4), w.w2_weight.new_zeros(w.w2_weight.shape[:2])
    w.factor, w.shift = torch.nn.Parameter(factor), {"rows": 1}
    w.w2_weight_bias = torch.nn.Parameter(zeros)


def unshuffled(reference, w, **call):
    plain = SimpleNamespace(**vars(w))
    plain.w13_weight, plain.w2_weight = w.w13_weight.roll(-w.shift["rows"], 1), w.w2_weight * w.factor
    return reference(w=plain, **call)


@pytest.fixture(params=["module", "namespace"])
def case(request, device, make_experts, make_tokens, moe_kernel):
    """A layer that has been prepared once for a shuffling kernel."""
    moe_kernel(run=unshuffled, weight_preprocessor=shuffle)
    plan, w = plan_for(), make_experts(device=device, module=request.param == "module")
    x, logits = make_tokens(w)
    top = logits.topk(2)

    def run(w, plan=plan):
        return tk.moe_apply(plan, x.to(w.w2_weight.device), w, None, *(t.to(w.w2_weight.device) for t in top))

    def check(w, seed=0):
        expected = run(make_experts(device=device, seed=seed), plan_for(solution="reference"))
        assert_close(run(w), expected, check_device=False)

    def load(seed, names=NAMES, experts=slice(None)):
        for name in names:
            getattr(w, name).data[experts] = getattr(make_experts(device=device, seed=seed), name)[experts]

    tk.moe_process_weights(plan, w)
    return SimpleNamespace(plan=plan, w=w, run=run, check=check, load=load)


@pytest.mark.parametrize("clone", [lambda w: w, copy.copy, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_preparing_again_is_harmless_on_the_layer_and_its_copies(case, clone):
    w = clone(case.w)
    case.check(w)
    tk.moe_process_weights(case.plan, w)
    tk.moe_process_weights(plan_for(a2a_backend="none"), w)
    case.check(w)


@pytest.mark.parametrize("case", ["module"], indirect=True)
def test_a_prepared_module_can_move_but_not_be_cast(case):
    case.w._apply(lambda tensor: tensor.to("cpu", copy=True))  # what .to() does, here even on the CPU
    tk.moe_process_weights(case.plan, case.w)
    case.check(case.w)
    case.w.half()
    with pytest.raises(ValueError, match=r"w\.w13_weight was a torch\.float32 tensor .* is now a torch\.float16"):
        case.run(case.w)
    with pytest.raises(ValueError, match="still in that kernel's layout"):
        tk.moe_process_weights(tk.moe_plan("unquant", torch.float16), case.w)


@pytest.mark.parametrize("seed", [0, 7])
def test_weights_reloaded_in_place_are_prepared_again(case, seed):
    case.load(seed)
    for _ in range(2):
        tk.moe_process_weights(case.plan, case.w)
        case.check(case.w, seed)


@pytest.mark.parametrize("part", [{"names": NAMES[:1]}, {"experts": slice(0, 7)}])
def test_a_partial_reload_is_refused_until_it_is_complete(case, part):
    case.load(7, **part)
    with pytest.raises(ValueError, match=r"w\.w13_weight has changed .* still in that kernel's layout"):
        tk.moe_process_weights(case.plan, case.w)
    case.load(7)
    tk.moe_process_weights(case.plan, case.w)
    case.check(case.w, 7)


def test_prepared_weights_serve_no_other_kernel_until_reloaded(case, make_experts, device):
    other = plan_for(solution="reference")
    for use in lambda: case.run(case.w, other), lambda: tk.moe_process_weights(other, case.w):
        with pytest.raises(ValueError, match="apply_kernel_name is 'spy', but this call needs 'torch_moe_apply'"):
            use()
    case.load(3)
    tk.moe_process_weights(other, case.w)
    assert case.w.w2_weight_bias is None  # the preprocessor's, not the checkpoint's
    assert_close(case.run(case.w, other), case.run(make_experts(device=device, seed=3), other))
    with pytest.raises(ValueError, match=r"spy needs its weights prepared; call moe_process_weights"):
        case.run(case.w)


def test_a_setting_cannot_change_under_prepared_weights(case):
    case.check(case.w)
    case.w.swiglu_beta = 1.0
    for use in lambda: case.run(case.w), lambda: tk.moe_process_weights(case.plan, case.w):
        with pytest.raises(ValueError, match=r"swiglu_beta=None, which is now 1\.0"):
            use()


@pytest.mark.parametrize("case", ["module"], indirect=True)
def test_torch_compile_carries_what_the_preprocessor_added(case, make_tokens):
    w = copy.deepcopy(case.w)
    x, logits = make_tokens(w)
    args = x, w, None, *logits.topk(2)
    compiled = torch.compile(lambda *args: tk.moe_apply(case.plan, *args), fullgraph=True, backend="eager")
    assert torch.equal(compiled(*args), tk.moe_apply(case.plan, *args))


@pytest.mark.parametrize("is_half_done", [False, True])
def test_a_preprocessor_that_fails(make_experts, make_tokens, moe_kernel, is_half_done):
    attempts = []

    def flaky(plan, w):
        attempts.append(w)
        if len(attempts) > 1:
            return shuffle(plan, w)
        if is_half_done:
            w.w13_weight = w.w13_weight.roll(1, 1)
        raise MemoryError("no room")

    moe_kernel(run=unshuffled, weight_preprocessor=flaky)
    plan, w, fresh = plan_for(), make_experts(), make_experts()
    x, logits = make_tokens(w)
    with pytest.raises(MemoryError):
        tk.moe_process_weights(plan, w)
    with pytest.raises(ValueError, match="half way .MemoryError: no room" if is_half_done else "needs its weights"):
        tk.moe_apply(plan, x, w, logits)
    if is_half_done:
        with pytest.raises(ValueError, match="half way"):
            tk.moe_process_weights(plan, w)
        w.w13_weight.copy_(fresh.w13_weight)
    tk.moe_process_weights(plan, w)
    assert_close(tk.moe_apply(plan, x, w, logits), tk.moe_apply(plan_for(solution="reference"), x, fresh, logits))


def test_a_preprocessor_may_free_and_reshape(make_experts, make_tokens, moe_kernel):
    def repack(plan, w):
        w.packed, w.w2_weight = w.w13_weight.flatten(), w.w2_weight.view(torch.int32).flatten(1)
        del w.w13_weight

    calls = moe_kernel(run=lambda _, x, **call: x, weight_preprocessor=repack)
    plan, w = plan_for("mxfp4"), make_experts("mxfp4")
    x, logits = make_tokens(w)
    for _ in range(2):
        tk.moe_process_weights(plan, w)
        tk.moe_apply(plan, x, w, logits)
    assert len(calls) == 2 and w.w2_weight.shape == (8, 256)
    w.packed = w.packed.to("meta")
    with pytest.raises(ValueError, match=r"w\.packed is on meta but x is on cpu"):
        tk.moe_apply(plan, x, w, logits)


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("module", [False, True])
def test_kernels_get_uint8_codes_and_contiguous_rows(make_experts, make_tokens, moe_kernel, module, processed):
    calls, plan = moe_kernel(), plan_for("mxfp4")
    w, plain = (make_experts("mxfp4", bias=True, module=module) for _ in range(2))
    odd = {
        "w13_weight": plain.w13_weight.mT.contiguous().mT.view(torch.float4_e2m1fn_x2),
        "w2_weight_scale": plain.w2_weight_scale.view(torch.float8_e8m0fnu),
        "w2_weight_bias": plain.w2_weight_bias.detach().T.contiguous().T,
    }
    for name, tensor in odd.items():
        setattr(w, name, torch.nn.Parameter(tensor, requires_grad=False) if module else tensor)
    (x, logits), bias = make_tokens(w), w.w2_weight_bias
    if processed:
        tk.moe_process_weights(plan, w)
    assert torch.equal(tk.moe_apply(plan, x, w, logits), tk.moe_apply(plan, x, plain, logits))
    given = [getattr(calls[0]["w"], name) for name in odd]
    assert [(t.dtype, t.stride(-1)) for t in given] == [(torch.uint8, 1), (torch.uint8, 1), (torch.float32, 1)]
    # A loader can still copy into them.
    assert [getattr(w, name).dtype for name in odd] == [tensor.dtype for tensor in odd.values()]
    assert (w.w2_weight_bias.stride(-1) == 1) == processed and (w.w2_weight_bias is bias) == (module or not processed)


@pytest.mark.parametrize(
    ("kind", "stored", "settings", "ispp"),
    [
        ("mxfp4", 96, {"intermediate_size": 144, "tp_size": 2}, 72),
        ("mxfp4", 128, {"intermediate_size": 72}, 128),
        ("nvfp4", 48, {"intermediate_size": None, "hidden_size": None, "num_experts": None}, None),
        ("fp8", 160, {}, 160),
        ("fp8", 160, {"w13_input_layout": "interleaved", "w13_weight_scale_inv": torch.ones(8, 3, 1)}, None),
    ],
)
def test_sizes_that_checkpoints_have(make_experts, kind, stored, settings, ispp):
    w = make_experts(kind, intermediate_size=stored)
    vars(w).update(settings)
    tk.moe_process_weights(plan_for(kind, ispp=ispp), w)
    assert (layer_of(w).experts, layer_of(w).hidden, layer_of(w).inner) == (8, 64, stored)
