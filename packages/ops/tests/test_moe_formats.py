"""FP8 and integer layers as an engine holds them, and the choice of a kernel for what a plan was not told."""

import re

import pytest
import torch
from torch.testing import assert_close

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.moe.formats import kernel_traits
from tokenspeed_kernel.ops.moe.layer import layer_of, owner_of, share_of

E, HIDDEN, INNER = 8, 320, 192
SIZES = {"hidden_size": HIDDEN, "intermediate_size": INNER}


def plan_for(kind, solution="reference", **options):
    return tk.moe_plan(kind, torch.float32, solution=solution, **options)


def blocks(size):
    def spread(scales, rows, columns):
        return scales.repeat_interleave(size, 1).repeat_interleave(size, 2)[:, :rows, :columns]

    return lambda rows, columns: (-(-rows // size), -(-columns // size)), spread


def whole(shape):
    return shape, lambda scales, rows, columns: scales.reshape(E, -1, 1)


FORMS = {
    "128": blocks(128),
    "64": blocks(64),
    "channel": whole(lambda rows, columns: (rows, 1)),
    "flat channel": whole(lambda rows, columns: (rows,)),
    "tensor": whole(lambda rows, columns: (1,)),
}


def fp8_and_dense(make_experts, form, name="weight_scale", dtype=torch.float32):
    """The same layer twice."""
    (shape, spread), generator = FORMS[form], torch.Generator().manual_seed(0)
    w, dense = make_experts("fp8", **SIZES), make_experts(**SIZES)
    del w.w13_weight_scale_inv, w.w2_weight_scale_inv
    for prefix, parts in ("w13", w.w13_weight.chunk(2, 1)), ("w2", [w.w2_weight]):
        sizes = parts[0].shape[1:]
        scales = [((0.5 + torch.rand(E, *shape(*sizes), generator=generator)) / 16).to(dtype) for _ in parts]
        setattr(w, f"{prefix}_{name}", torch.cat(scales, 1))
        values = [part.float() * spread(each.float(), *sizes) for part, each in zip(parts, scales, strict=True)]
        setattr(dense, f"{prefix}_weight", torch.cat(values, 1))
    if form == "tensor":
        w.w2_weight_scale = w.w2_weight_scale[:, 0]
    return w, dense


@pytest.mark.parametrize(
    ("form", "name", "dtype", "block"),
    [
        ("128", "weight_scale_inv", torch.bfloat16, None),
        ("128", "weight_scale_inv", torch.float8_e8m0fnu, (128, 128)),
        ("128", "weight_scale", torch.float16, None),
        ("64", "weight_scale_inv", torch.float32, (64, 64)),
        ("64", "weight_scale", torch.float8_e8m0fnu, None),
        ("channel", "weight_scale", torch.bfloat16, None),
        ("flat channel", "weight_scale", torch.float32, (1, -1)),
        ("tensor", "weight_scale", torch.float32, None),
    ],
)
def test_fp8_scales_as_engines_store_them(make_experts, make_tokens, form, name, dtype, block):
    w, dense = fp8_and_dense(make_experts, form, name, dtype)
    plan, (x, logits) = plan_for("fp8", fp8_scale_block_shape=block), make_tokens(w)
    expected, stored = tk.moe_apply(plan_for("unquant"), x, dense, logits), getattr(w, f"w2_{name}")
    assert_close(tk.moe_apply(plan, x, w, logits), expected)
    tk.moe_process_weights(plan, w)
    assert getattr(w, f"w2_{name}").dtype == torch.float32
    getattr(w, f"w2_{name}").copy_(stored)  # as a loader would
    assert_close(tk.moe_apply(plan, x, w, logits), expected)


def test_one_scale_may_serve_gate_and_up(make_experts, make_tokens, device):
    w = make_experts("fp8", device=device, w13_input_layout="interleaved")
    w.w13_weight_scale_inv = w.w13_weight_scale_inv[:, :1]
    x, logits = make_tokens(w, 2)
    expected = tk.moe_apply(plan_for("fp8"), x, w, logits)
    w.w13_weight_scale, w.w2_weight_scale = (
        vars(w).pop(f"{each}_weight_scale_inv").flatten() for each in ("w13", "w2")
    )
    for solution in "reference", "triton":
        assert_close(tk.moe_apply(plan_for("fp8", solution), x, w, logits), expected)


def int4_layer(make_experts):
    w = make_experts("mxfp4", **SIZES)
    w.w13_weight_scale, w.w2_weight_scale = torch.ones(E, 2 * INNER, 5) / 64, torch.ones(E, HIDDEN, 3) / 64
    return w


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"group_size": 128}, "w.w13_weight_scale must be a torch.float32 tensor of shape [8, 384, 3]"),
        ({"w2_group_size": -1}, "w.w2_weight_scale must be a torch.float32 tensor of shape [8, 320, 1]"),
        ({"group_size": 6}, "w.group_size must be a multiple of 4"),
        ({"group_size": 0}, "w.group_size must be an integer of 1 or more"),
        ({"w2_weight_scale": torch.ones(E, HIDDEN, 2)}, "w.w2_weight_scale has 2 groups of 192 columns; set w.group_"),
        ({"w2_weight_scale": None}, "w.w2_weight_scale must be"),
        ({"w2_weight": torch.ones(E, HIDDEN, 24, dtype=torch.int32)}, "w.w2_weight must be a torch.uint8 tensor"),
        ({"w2_weight_zero_point": torch.ones(E, 40, 3).int()}, "zero_point must be a torch.int8 tensor of shape [8, 3"),
        ({"w2_weight_order": torch.ones(E, INNER).long()}, "w.w2_weight_order must be a torch.int32 tensor"),
        ({"w2_weight_order": torch.ones(E, 256).int(), "group_size": 64}, "w.w2_weight must be a torch.uint8 tensor"),
        ({"w2_weight_g_idx": torch.ones(E, INNER)}, "w.w2_weight_g_idx is not read"),
        ({"w13_qzeros": torch.ones(1)}, "w.w13_qzeros is not read"),
        ({"activation": "relu2"}, "of shape [8, 192, 160], got a torch.uint8"),
        ({"activation": "gelu_tanh", "swiglu_beta": 1}, "the activation is 'gelu_tanh', which has none"),
        ({"num_experts": 23, "ep_size": 3, "ep_rank": 2, "num_local_experts": 8}, "rank 2 of ep_size=3 then holds 7"),
        ({"num_experts": 23, "ep_rank": 1}, "so w needs an ep_size"),
        ({"ep_size": 9, "ep_rank": 8}, "each of ep_size=9 ranks needs an expert"),
    ],
)
def test_bad_layers(make_experts, changes, text):
    w = int4_layer(make_experts)
    tk.moe_process_weights(plan_for("int4"), w)
    vars(w).update(changes)
    with pytest.raises(ValueError, match=re.escape(text)):
        tk.moe_process_weights(plan_for("int4"), w)


def test_scales_must_be_those_that_the_plan_names(make_experts):
    w, _ = fp8_and_dense(make_experts, "channel")
    with pytest.raises(
        ValueError, match=re.escape("w.w13_weight_scale must be a torch.float32 tensor of shape [8, 6,")
    ):
        tk.moe_process_weights(plan_for("fp8", fp8_scale_block_shape=(64, 64)), w)
    w.w2_weight_scale = w.w2_weight_scale[:, 0]
    with pytest.raises(ValueError, match=r"w\.w2_weight_scale must be .* \[8, 320, 1\].* fp8_scale_block_shape"):
        tk.moe_process_weights(plan_for("fp8"), w)


@pytest.mark.parametrize("need", ["activation", "fp8_scale_block_shape", "supports_uneven_ep"])
def test_a_layer_leaves_a_kernel_that_lacks_what_it_needs(make_experts, make_tokens, moe_kernel, need):
    prepared = []
    usual = moe_kernel(traits=kernel_traits("fp8"), weight_preprocessor=lambda plan, w: prepared.append(w))
    able = moe_kernel("able", priority=15)
    w, _ = fp8_and_dense(make_experts, "64" if need == "fp8_scale_block_shape" else "128")
    uneven = {"num_experts": 23, "ep_size": 3, "ep_rank": 1}
    vars(w).update({"activation": {"activation": "gelu_tanh"}, "supports_uneven_ep": uneven}.get(need, {}))
    plan, (x, logits) = plan_for("fp8", None), make_tokens(w)
    assert plan["apply_kernel_name"] == "spy"
    tk.moe_process_weights(plan, w)
    assert_close(tk.moe_apply(plan, x, w, logits), tk.moe_apply(plan_for("fp8"), x, w, logits))
    assert (len(able), usual, prepared) == (1, [], [])
    with pytest.raises(ValueError, match=f"spy cannot run this layer: trait mismatch: {need}="):
        tk.moe_process_weights(plan_for("fp8", "spy"), w)


def test_the_first_ranks_hold_one_more_expert(make_experts):
    assert [list(share_of(rank, 8, 3)) for rank in range(3)] == [[0, 1, 2], [3, 4, 5], [6, 7]]
    for experts, ranks in (8, 3), (10, 4), (7, 7), (5, 4), (128, 6):
        owners = [rank for rank in range(ranks) for _ in share_of(rank, experts, ranks)]
        found = owner_of(torch.arange(-1, experts), experts, ranks).tolist()
        assert found[0] < 0 and found[1:] == owners == [owner_of(id, experts, ranks) for id in range(experts)]
    w = make_experts(num_experts=2)
    vars(w).update(num_experts=8, ep_rank=2)
    tk.moe_process_weights(plan_for("unquant", ep_size=3), w)
    assert (layer_of(w).first_expert, layer_of(w).rank) == (6, 2)
