"""Tensors whose values do not simply lie in their memory, and writes that autograd has to see."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

import tokenspeed_kernel as tk

OPS = {
    "rmsnorm": ("x", lambda x, w: tk.rmsnorm(x, w[0], 1e-6)),
    "mm": ("A", lambda x, w: tk.mm(x, w)),
}


@pytest.fixture
def operands(device):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(rows, 64, generator=generator).to(device) for rows in (4, 16)]


@pytest.fixture(scope="module")
def mesh(device):
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(device.type, (1,))
    dist.destroy_process_group()


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize("op", OPS)
def test_a_dtensor_is_refused(mesh, operands, op):
    (name, call), (x, w) = OPS[op], operands
    expected, spread = call(x, w), DTensor.from_local(x, mesh, [Replicate()])
    with pytest.raises(TypeError, match=rf"{op}: {name} is of type DTensor.*to_local\(\) or its full_tensor\(\)"):
        call(spread, w)
    assert torch.equal(call(spread.to_local(), w), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_a_functional_all_reduce_is_waited_for(mesh, operands, op, compiled):
    call, (x, w) = OPS[op][1], operands
    expected, pending = call(x, w), all_reduce(x, "sum", mesh)
    assert isinstance(pending, AsyncCollectiveTensor)
    torch.compiler.reset()
    result = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(pending, w)
    assert compiled or pending.completed
    assert torch.equal(result, expected)


def normed_in_place(x, w):
    tk.rmsnorm(x, w[0], 1e-6, out=x)
    return x + 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_graph_does_not_write_into_a_pending_result(mesh, operands, mode, fullgraph):
    x, w = operands
    torch.compiler.reset()
    with mode():
        expected, pending = normed_in_place(x.clone(), w), all_reduce(x, "sum", mesh)
        compiled = torch.compile(normed_in_place, fullgraph=fullgraph, backend="aot_eager")
        with pytest.raises(Exception, match=r"rmsnorm: out is the pending result.*trigger_wait"):
            compiled(pending, w)
        assert torch.equal(compiled(pending.trigger_wait(), w), expected)


@pytest.mark.parametrize("op", OPS)
def test_a_negated_view_keeps_its_sign(operands, op):
    call, (x, w) = OPS[op][1], operands
    pairs = torch.complex(x, x)
    expected = -call(pairs.imag, w)
    assert pairs.conj().imag.is_neg()
    torch.testing.assert_close(call(pairs.conj().imag, w), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("op", OPS)
def test_a_trace_refuses_a_negated_view_and_a_dtensor(mesh, operands, op, mode):
    (x, w), compiled = operands, torch.compile(OPS[op][1], backend="aot_eager")
    torch.compiler.reset()
    with mode():
        compiled(x, w)
        with pytest.raises(Exception, match=r"negative bit.*resolve_neg"):
            compiled(torch._neg_view(x), w)
        with pytest.raises(Exception, match=r"is of type DTensor.*to_local"):
            compiled(DTensor.from_local(x, mesh, [Replicate()]), w)


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("change", "text"),
    [
        (torch.Tensor.to_sparse, "has the layout torch.sparse_coo; pass its to_dense"),
        (torch.Tensor.to_sparse_csr, "has the layout torch.sparse_csr; pass its to_dense"),
        (lambda x: torch.nested.nested_tensor(list(x)), "is a nested tensor"),
        (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), "is of type NestedTensor"),
    ],
)
def test_other_layouts_are_refused(operands, op, change, text):
    (name, call), (x, w) = OPS[op], operands
    call(x, w)
    with pytest.raises(TypeError, match=f"{op}: {name} {text}"):
        call(change(x), w)


@pytest.mark.parametrize("op", OPS)
def test_a_tensor_without_storage_is_refused(operands, op):
    (name, call), (x, w) = OPS[op], operands
    call(x, w)
    with pytest.raises(TypeError, match=f"{op}: {name} has no storage"):
        torch.vmap(call, in_dims=(0, None))(x[None], w)


def test_a_freed_weight_is_refused(operands):
    x, w = operands
    tk.mm(x, w)
    with pytest.raises(TypeError, match="mm: B has no storage"):
        tk.mm(x, freed(w))
    with pytest.raises(TypeError, match="rmsnorm: weight has no storage"):
        tk.rmsnorm(x, freed(w[0]), 1e-6)


@pytest.mark.parametrize("op", OPS)
def test_a_subclass_with_plain_storage_is_taken(operands, op):
    class Loaded(torch.nn.Parameter):
        """As an engine's weights are."""

    call, (x, w) = OPS[op][1], operands
    assert torch.equal(call(Loaded(x, requires_grad=False), Loaded(w, requires_grad=False)), call(x, w))


@pytest.mark.parametrize("change", [torch._neg_view, torch.Tensor.to_sparse, AsyncCollectiveTensor])
def test_an_expert_layer_refuses_such_weights(make_experts, make_tokens, change):
    plan, w = tk.moe_plan("unquant", torch.float32, activation="silu", solution="reference"), make_experts()
    x, logits = make_tokens(w)
    tk.moe_apply(plan, x, w, logits)
    w.w2_weight = change(w.w2_weight)
    with pytest.raises(TypeError, match=r"moe_apply: w\.w2_weight .*; pass its"):
        tk.moe_apply(plan, x, w, logits)


def test_a_trace_refuses_a_negated_expert_weight(make_experts, make_tokens):
    plan, w = tk.moe_plan("unquant", torch.float32, activation="silu", solution="reference"), make_experts()
    w.w2_weight = torch._neg_view(w.w2_weight)
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"negative bit.*resolve_neg"):
        torch.compile(lambda x, logits: tk.moe_apply(plan, x, w, logits), backend="aot_eager")(*make_tokens(w))


@pytest.mark.parametrize("wrap", [lambda h: h, AsyncCollectiveTensor], ids=["plain", "pending"])
def test_overwriting_a_saved_tensor_fails_its_backward(operands, wrap):
    x, w = operands
    h = wrap(x)
    loss = (h * torch.ones_like(w[0], requires_grad=True)).sum()
    tk.rmsnorm(h, w[0], 1e-6, out=h)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_has_no_counter_to_move(operands):
    x, w = operands
    with torch.inference_mode():
        h = x.clone()
        assert torch.equal(tk.rmsnorm(h, w[0], 1e-6, out=h), tk.rmsnorm(x, w[0], 1e-6))


def test_calls_are_checked_without_torchs_layout_check(monkeypatch, operands):
    monkeypatch.setattr("tokenspeed_kernel.ops.core.op.torch_shortcuts", lambda device: None)
    x, w = operands[0][:3], operands[1][:7]
    for _ in range(2):
        torch.testing.assert_close(tk.mm(x, w), x @ w.T, rtol=1e-2, atol=5e-2)
    with pytest.raises(TypeError, match="mm: B has the layout"):
        tk.mm(x, w.to_sparse())
