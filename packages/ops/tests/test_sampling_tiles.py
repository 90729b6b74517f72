"""The sampling kernel with tiles so small that a short row takes every loop and branch of a long one."""

import pytest
import torch

from tokenspeed_kernel import sample
from tokenspeed_kernel.ops.sampling.triton import sample as kernel


@pytest.mark.parametrize("ties", [False, True])
def test_small_tiles_give_the_references_draws(device, monkeypatch, ties):
    monkeypatch.setattr(kernel, "_TILING", kernel.Tiling(chunk=4, tops=8, narrow=2, wide=4, long_list=4))
    logits = torch.randn(4, 300, generator=torch.Generator().manual_seed(0)).to(device)
    logits = logits.round() if ties else logits
    settings = {
        "top_k": torch.tensor([0, 0, 5, 40], device=device),
        "top_p": torch.tensor([0.2, 1.0, 1.0, 0.5], device=device),
        "min_p": torch.tensor([0.0, 0.3, 0.0, 0.0], device=device),
        "seed": torch.arange(4, device=device),
        "offset": 0,
    }
    expected = sample(logits, **settings, solution="reference")
    assert sample(logits, **settings, solution="triton").tolist() == expected.tolist()
