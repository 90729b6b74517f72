"""The Hopper attention mainloop on its GPU: each tiling, and what a stand-in without layouts cannot show."""

from functools import partial

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import Status, check_kernel
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.ops.attention.formats import signature
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels, misfits

pytestmark = pytest.mark.gpu
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def kernel(name, device):
    load_builtin_kernels()
    spec = KernelRegistry.get().get_by_name(name)
    if misfits(spec, platform=platform_for_device(device)):
        pytest.skip("needs Hopper and Gluon")
    return spec


@pytest.mark.parametrize(
    ("name", "dtype", "sizes"),
    [
        *(("gluon_mha_prefill", FP8, {"head_dim": size}) for size in (64, 128, 256)),
        ("gluon_mha_prefill", FP8, {"head_dim": 128, "window_left": 100}),
        *(("gluon_mha_extend", BF16, {"head_dim": size, "page_size": 1}) for size in (64, 256)),
        *(("gluon_mha_extend", BF16, {"head_dim": size, "page_size": 48, "window_left": 100}) for size in (64, 128)),
        ("gluon_mha_extend", BF16, {"head_dim": 192, "v_head_dim": 128, "page_size": 24}),
    ],
    ids=str,
)
def test_each_tiling_meets_the_definition_over_many_items_a_program(device, name, dtype, sizes):
    spec = kernel(name, device)
    lengths = (
        {"seq_lens": [1500, 3, 700]} if "prefill" in name else {"q_lens": [1500, 3, 70], "kv_lens": [1900, 40, 777]}
    )
    case = Case({**lengths, "num_q_heads": 28, "num_kv_heads": 4, **sizes})
    result = check_kernel(spec, signature(spec.mode, dtype), case, device=device)
    assert result.status is Status.PASSED, result.reason


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("jump", [5.0, 9.0, 200.0])
def test_one_warp_raises_its_peak_while_the_others_keep_theirs(device, dtype, jump):
    """The steps go back from the last key, and only row 990 scores key 3 above 0."""
    name = kernel("gluon_mha_prefill", device).name
    q, k, v = torch.zeros(3, 1024, 1, 128, dtype=dtype, device=device)
    q[990, 0, 0], k[3, 0, 0], v[3] = 1.0, jump, 1.0
    offsets = torch.tensor([0, 1024], dtype=torch.int32, device=device)
    out = tk.mha_prefill(q, k, v, offsets, [0, 1024], 1024, softmax_scale=1.0, override=name)
    expected = 1 / torch.arange(1.0, 1025.0, device=device)
    expected[:3], expected[990] = 0.0, 1 / (1 + 990 * torch.tensor(-jump).exp())
    torch.testing.assert_close(out[:, 0, 0].float(), expected, rtol=2**-7, atol=0)


def test_one_token_may_have_any_stride(device):
    name = kernel("gluon_mha_prefill", device).name
    q, k, v = (torch.randn(1, 128, dtype=BF16, device=device).as_strided((1, 1, 128), (3, 5, 1)) for _ in range(3))
    offsets = torch.tensor([0, 1], dtype=torch.int32, device=device)
    torch.testing.assert_close(tk.mha_prefill(q, k, v, offsets, [0, 1], 1, override=name), v, rtol=2**-7, atol=0)


def test_a_small_launch_waits_for_a_kernel_that_lets_it_start_early(device):
    """The activation signals its dependents at once, and writes these rows last."""
    name = kernel("gluon_mha_prefill", device).name
    offsets = torch.tensor([0, 64], dtype=torch.int32, device=device)
    gates, out = (torch.randn(3 * 64, width, dtype=BF16, device=device) for width in (1 << 16, 1 << 15))
    q, k, v = out[:, -128:].unflatten(0, (3, 64, 1))

    def both():
        tk.silu_and_mul(gates, out=out, enable_pdl=True)
        return tk.mha_prefill(q, k, v, offsets, [0, 64], 64, override=name)

    expected, graph = both(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out.fill_(torch.nan)
        result = both()
    for _ in range(50):
        graph.replay()
        assert torch.equal(result, expected)


def test_a_replayed_launch_follows_new_tensors_and_lengths(device):
    """A launcher is replayed from its ninth call on. The extend splits its keys."""
    kernel("gluon_mha_prefill", device)
    table = torch.arange(32, dtype=torch.int32, device=device).view(2, 16)
    for cut in range(10, 34, 2):
        q, k, v = (torch.randn(60, heads, 128, dtype=BF16, device=device) for heads in (8, 2, 2))
        caches = torch.randn(2, 32, 64, 2, 128, dtype=BF16, device=device)
        offsets, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, cut, 60], [30 * cut, 700]))
        for call in (
            partial(tk.mha_prefill, q, k, v, offsets, [0, cut, 60], 60),
            partial(tk.mla_prefill, q, k, v, offsets, offsets, 60, 60, 0.1),
            partial(tk.mha_extend_with_kvcache, q, offsets, None, *caches, table, lengths, 60, 1024, True),
        ):
            torch.testing.assert_close(call(solution="gluon"), call(solution="reference"), atol=2**-6, rtol=2**-6)
