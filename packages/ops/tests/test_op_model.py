"""What an op gets from its declaration, shown on one that is made up here."""

import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import tokenspeed_kernel.ops.transform  # noqa: F401
from tokenspeed_kernel.ops.core import op as model
from tokenspeed_kernel.ops.core.arguments import FLOATS, PDL, Input, Output, Problem, Result, Scalar, Static
from tokenspeed_kernel.ops.core.scalars import count, float32
from tokenspeed_kernel.ops.quantization.formats import signature
from tokenspeed_kernel.registry import KernelRegistry, register_kernel
from tokenspeed_kernel.selection import NoKernelFoundError, kernel_override

X, BIAS = torch.arange(24.0).reshape(2, 3, 4), torch.ones(4)


@pytest.fixture
def shift(monkeypatch):
    """`x * scale + bias + steps`, and its sum if there is a bias. `calls` has what its kernel got."""
    monkeypatch.setattr(model, "_declared", {})
    monkeypatch.setattr(KernelRegistry, "_instance", None)
    op = model.Op(
        "transform.shift",
        x=Input("*M K", FLOATS),
        bias=Input("K", "x", optional=True),
        scale=Scalar(float, float32),
        steps=Static(int, count),
        out=Output(like="x", may_be=("x",), suits=lambda out: out.stride(-1) == 1),
        total=Result("*M", torch.float32, given="bias"),
        enable_pdl=PDL,
    )
    op.described, op.calls = [], []

    @op.describe
    def _(a, size):
        if type(size.M) is int:  # and no symbol
            op.described.append(size.M)
        return Problem(signature(a.x.dtype), {"M": size.M, "K": size.K}, options={"steps": a.steps})

    @register_kernel("transform", "shift", solution="test", signatures=signature(torch.float32))
    def kernel(*, x, bias, scale, steps, out, total):
        op.calls.append({"x": x, "bias": bias, "out": out})
        for row in range(len(x)):  # One by one, so that an overlap would show.
            out[row] = x[row] * (1 if scale is None else scale) + (0 if bias is None else bias) + steps
        if total is not None:
            total.copy_(out.sum(1))

    def call(x, bias=None, scale=None, steps=0, out=None):
        return op.call(x, bias, scale, steps, out, True, None, None)

    call.op = op
    return call


def test_leading_axes_are_flattened_for_the_kernel_and_restored(shift):
    result, total = shift(X, BIAS, 2.0, 3)
    assert shift.op.calls[0]["x"].shape == (6, 4)
    assert torch.equal(result, 2 * X + 4) and torch.equal(total, result.sum(2))
    assert torch.equal(shift(X[0, 0]), X[0, 0])


def test_a_layout_is_described_once_and_its_class_shares_a_selector(shift):
    for rows in 5, 5, 5, 6, 5, 2, 4:
        shift(X.flatten(0, 1)[:rows], scale=float(len(shift.op.calls)))
    assert shift.op.described == [5]
    five, six, two, four = (plan.selector for plan in shift.op.plans.values())
    assert five is six and len({five, two, four}) == 3


def test_a_check_of_a_length_holds_at_every_new_one(shift):
    @shift.op.check
    def _(a, size):
        if isinstance(size.M, int) and (size.M + 1) // 2 % 5 == 0:
            raise ValueError(f"{size.M} rows")

    for rows in range(2, 32):
        with pytest.raises(ValueError, match=f"^{rows} rows") if rows % 10 in (9, 0) else nullcontext():
            assert shift(torch.zeros(rows, 4), steps=1).sum() == 4 * rows
    assert shift.op.described == [2]


def test_sizes_and_strides_that_turn_out_to_vary_are_followed_too(shift):
    for rows in range(2, 8):
        x = torch.arange(rows * 4.0).reshape(4, rows).T
        assert torch.equal(shift(x, steps=1), x + 1)
    assert shift.op.described == [2, 3]


class Holder:
    def __init__(self, rows):
        self.rows = rows


@pytest.mark.parametrize("hold", [Holder, float, str, range, lambda rows: {rows}, lambda rows: rows**2])
def test_a_length_that_cannot_be_followed_is_planned_each_time(shift, hold):
    shift.op.check(lambda a, size: setattr(a, "held", hold(size.M)))
    for rows in range(2, 8):
        shift(torch.zeros(rows, 4))
    assert shift.op.described == [*range(2, 8)]


def test_a_launch_that_holds_a_length_is_bound_at_each(shift):
    shift.op.check(lambda a, size: setattr(a, "rows", lambda: size.M))
    shift.op.adapt(lambda kernel, a, constants: partial(kernel.impl, steps=a.rows()))
    for rows in range(9, 17):
        assert shift(torch.zeros(rows, 4))[0, 0] == rows
    assert shift.op.described == [9]


def test_an_overlap_that_only_a_new_length_has_is_seen(shift):
    for rows in 2, 3, 4, 5, 6:
        memory = torch.arange(10.0)[:, None].repeat(1, 4)
        assert shift(memory[:rows], out=memory[4 : 4 + rows])[:, 0].tolist() == [*range(rows)]
        assert (shift.op.calls[-1]["x"].data_ptr() == memory.data_ptr()) == (rows <= 4)


def test_a_number_and_a_tensor_may_take_turns(shift):
    for scale in [2.0, torch.tensor(3.0), None, 4] * 3:
        assert torch.equal(shift(X, scale=scale), X * (1 if scale is None else scale))


def test_an_equal_value_of_another_type_is_checked_anew(shift):
    for _ in range(3):
        shift(X, steps=1)
    for steps in True, 1.0:
        with pytest.raises(ValueError, match="shift: steps must be an integer"):
            shift(X, steps=steps)


def test_an_overlap_is_seen_after_calls_of_the_same_layout_without_one(shift):
    for start in 3, 3, 3, 1, 3, 1:
        rows = X.flatten(0, 1).clone()
        shift(rows[:3], steps=1, out=rows[start : start + 3])
        assert torch.equal(rows[start : start + 3], X[0] + 1)
        assert (shift.op.calls[-1]["x"].data_ptr() == rows.data_ptr()) == (start == 3)


def test_a_tensor_that_was_passed_twice_does_not_vouch_for_another(shift):
    x = BIAS.clone()
    for _ in range(3):
        assert torch.equal(shift(x, x)[0], 2 * BIAS)
    with pytest.raises(ValueError, match=r"bias must have shape \[4\], got \[3\]; x has K=4"):
        shift(x, x[:3])


def test_an_output_that_no_kernel_can_write_is_copied_into(shift):
    out = torch.zeros(2, 3, 8)[..., ::2]
    for steps in 1, 1, 1:
        assert shift(X, steps=steps, out=out.zero_()) is out and torch.equal(out, X + 1)
    assert shift.op.calls[-1]["out"].is_contiguous()


def test_a_plan_keeps_no_tensor_alive(shift):
    x, bias, out = X.clone(), BIAS.clone(), X.clone()
    shift(X[:1], bias, out=X[:1].clone())
    for _ in range(3):
        shift(x, bias, out=out)
    shift.op.calls.clear()
    alive = [weakref.ref(x), weakref.ref(bias), weakref.ref(out)]
    del x, bias, out
    assert [each() for each in alive] == [None, None, None]


def test_a_compiled_call_takes_each_kind_of_argument(shift):
    def both(x, scale, out):
        return shift(x, BIAS, scale, 2, out), shift(x, scale=0.5)

    torch.compiler.reset()
    out = torch.zeros_like(X)
    results = torch.compile(both, fullgraph=True, backend="aot_eager")(X, torch.tensor(2.0), out)
    torch.testing.assert_close(results, ((2 * X + 3, (2 * X + 3).sum(2)), X / 2))
    assert torch.equal(out, 2 * X + 3)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hook_stands_in_when_no_kernel_fits_and_none_was_asked_for(shift, compiled):
    x, out = X.bfloat16(), torch.zeros_like(X, dtype=torch.bfloat16)
    with pytest.raises(NoKernelFoundError):
        shift(x)
    shift.op.when_no_kernel(lambda a, result: result.copy_(a.x + a.steps))

    def both(x, out):
        return shift(x, steps=1), shift(x, steps=2, out=out)

    torch.compiler.reset()
    call = torch.compile(both, fullgraph=True, backend="aot_eager") if compiled else both
    for _ in range(3):
        torch.testing.assert_close((*call(x, out.zero_()), out), (x + 1, x + 2, x + 2))
    with pytest.raises(NoKernelFoundError):
        shift.op.call(x, None, None, 0, None, True, None, "test")
    with kernel_override("transform", "shift", "test"), pytest.raises(NoKernelFoundError):
        call(x, out)
