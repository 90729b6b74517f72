"""Where torch or Triton has moved a private name, the public way gives the same answer."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tokenspeed_kernel.ops import internals


def test_the_installed_torch_has_every_shortcut():
    shortcuts = internals.torch_shortcuts("cpu")
    assert shortcuts.empty((2, 3), (1, 2), torch.int8).stride() == (1, 2) and shortcuts.dispatch_modes() == 0


def test_the_mode_of_the_first_caller_does_not_turn_them_off(monkeypatch):
    monkeypatch.setattr(internals, "_can_watch_tensors", internals._can_watch_tensors.__wrapped__)
    with FakeTensorMode():
        assert internals.torch_shortcuts("cpu") is not None


@pytest.mark.parametrize("name", ["_len_torch_dispatch_stack", "_dynamo"])
def test_a_missing_name_turns_the_shortcuts_off(monkeypatch, name):
    monkeypatch.delattr(torch._C, name)
    assert internals.torch_shortcuts("cpu") is None


def test_so_does_a_layout_check_that_tells_nothing_apart(monkeypatch):
    monkeypatch.setattr(internals, "layout_check", lambda tensors: lambda *_: True)
    monkeypatch.setattr(internals, "_can_watch_tensors", internals._can_watch_tensors.__wrapped__)
    assert internals.torch_shortcuts("cpu") is None


def test_a_triton_that_specializes_on_more_is_not_replayed(monkeypatch):
    triton = pytest.importorskip("triton")
    driver = SimpleNamespace(get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32))
    assert internals.plain_launch_check(driver) is not None
    with monkeypatch.context() as patch:
        patch.setattr("triton._C.libtriton.native_specialize_impl", lambda backend, x, *_: x.data_ptr() % 128 == 0)
        assert internals.plain_launch_check(driver) is None
    monkeypatch.setattr(triton.knobs, "runtime", SimpleNamespace())
    assert internals.plain_launch_check(driver) is None


def test_a_modules_tensors_are_found_in_public_too():
    module = torch.nn.BatchNorm1d(2)
    public = SimpleNamespace(named_buffers=module.named_buffers, named_parameters=module.named_parameters)
    assert internals.own_tensors(public) == internals.own_tensors(module) != {}


def test_without_a_version_counter_a_tensor_always_counts_as_written(monkeypatch):
    x = torch.ones(1)
    assert internals.version_of(x) == internals.version_of(x) != internals.version_of(x.add_(1))
    with monkeypatch.context() as patch:
        patch.setattr(torch, "Tensor", object)
        version_of = internals._version_reader()
    assert version_of(x) != version_of(x)


def test_a_trace_that_hides_its_inputs_keeps_writes_out_of_the_graph():
    class Traced(torch.Tensor):
        __torch_dispatch__ = classmethod(pytest.fail)

    x = torch.ones(1)
    assert internals.trace_of(x) is internals.trace_of(torch.nn.Parameter(x)) is None
    x.__class__ = Traced
    with pytest.raises(NotImplementedError, match="hides a graph's inputs"):
        internals.trace_of(x)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 32])
def test_the_public_scaled_product_gives_the_same(monkeypatch, device, rows):
    if torch.cuda.get_device_capability() < (8, 9) or torch.version.hip:
        pytest.skip("needs e4m3fn")
    a, b = (torch.randn(32, 64, device=device).to(torch.float8_e4m3fn) for _ in range(2))
    call = a, b.T, torch.rand(rows, 1, device=device), torch.rand(1, rows, device=device), None, torch.bfloat16
    expected = internals.scaled_mm(*call, None)
    monkeypatch.delattr(torch, "_scaled_mm")
    out = torch.empty_like(expected)
    assert internals.scaled_mm(*call, out) is out
    torch.testing.assert_close(out, expected)
