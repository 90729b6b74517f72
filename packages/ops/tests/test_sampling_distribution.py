"""`sample` draws tokens as often as transformers' logits warpers say. Seeds are fixed, so no test fails by chance."""

from itertools import cycle

import pytest
import torch

import tokenspeed_kernel as tk

warpers = pytest.importorskip("transformers.generation.logits_process")

SETTINGS = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.7, "top_k": 12},
    {"top_p": 0.8},
    {"temperature": 1.3, "min_p": 0.05},
    {"temperature": 2.0, "top_k": 25, "top_p": 0.7},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.1},
]
LEAST_P_VALUE = 1e-4


def make_logits(size, device="cpu"):
    return (2 * torch.randn(size, generator=torch.Generator().manual_seed(size))).to(device)


def probabilities(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    scores = warpers.TemperatureLogitsWarper(temperature)(None, logits.double().cpu()[None])
    filters = (warpers.TopKLogitsWarper, top_k), (warpers.TopPLogitsWarper, top_p), (warpers.MinPLogitsWarper, min_p)
    for warper, value in filters:
        if value is not None:
            scores = warper(value)(None, scores)
    return scores[0].softmax(0)


def draw(logits, count, solution, *, varied="offset", batch=4096, **settings):
    """`count` draws from one row, under consecutive offsets or seeds."""
    steps = torch.arange(count, device=logits.device).split(batch)
    settings = {"seed": 1234, "offset": 0, "solution": solution} | settings
    return torch.cat([tk.sample(logits.expand(len(step), -1), **settings | {varied: step}) for step in steps]).cpu()


def p_value(ids, chances, order=None):
    """Pearson's chi-square test. Neighbours in `order` share a bin until it expects 10 draws."""
    order = torch.arange(len(chances)) if order is None else order
    expected, counts = (chances * len(ids))[order], ids.bincount(minlength=len(chances))[order].double()
    bins, current, filled = [], 0, 0.0
    for amount in expected.tolist():
        bins.append(current)
        current, filled = (current + 1, 0.0) if filled + amount >= 10 else (current, filled + amount)
    bins = torch.tensor(bins).clamp_max(current - 1)
    expected, counts = bins.bincount(expected), bins.bincount(counts)
    assert len(expected) > 1
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2).double(), statistic / 2).item()


def assert_distributed(ids, logits, settings):
    # In a real vocabulary, a token's share of the mass can be less than fp32's rounding of top_p.
    widest = {name: value * (1 + 2e-5) if name == "top_p" else value for name, value in settings.items()}
    assert probabilities(logits, **widest)[ids].min() > 0
    chances = probabilities(logits, **settings)
    # Bins of neighbouring ids show a bias by position, and bins of like chances one by rank.
    for order in None, chances.argsort(descending=True):
        assert p_value(ids, chances, order) > LEAST_P_VALUE


@pytest.mark.parametrize(("settings", "varied"), list(zip(SETTINGS, cycle(["offset", "seed"]))), ids=str)
def test_the_reference_has_the_right_distribution(settings, varied):
    logits = make_logits(41)
    assert_distributed(draw(logits, 20000, "reference", varied=varied, **settings), logits, settings)


@pytest.mark.parametrize("slip", [{"temperature": 2.2}, {"top_k": 30}, {"top_p": 0.75}], ids=str)
def test_these_draws_would_show_a_small_slip(slip):
    logits, settings = make_logits(41), SETTINGS[5]
    ids = draw(logits, 20000, "reference", **settings)
    assert p_value(ids, probabilities(logits, **settings | slip)) < LEAST_P_VALUE


@pytest.mark.parametrize("varied", ["offset", "seed"])
@pytest.mark.parametrize("solution", ["reference", pytest.param("triton", marks=pytest.mark.gpu)])
def test_consecutive_draws_are_independent(device, solution, varied):
    logits = make_logits(9, device) / 4
    first, second = draw(logits, 40000, solution, varied=varied).view(-1, 2).T
    chances = probabilities(logits)
    assert p_value(first * 9 + second, chances.outer(chances).flatten()) > LEAST_P_VALUE


def test_draws_without_a_seed_have_the_right_distribution():
    torch.manual_seed(0)
    logits = make_logits(41)
    ids = torch.cat([tk.sample(logits.expand(2000, -1), solution="reference") for _ in range(10)])
    assert_distributed(ids, logits, {})


def test_a_few_triton_draws_are_the_references(device):
    logits, settings = make_logits(41, device), SETTINGS[5]
    ids = draw(logits, 12, "triton", **settings)
    assert torch.equal(ids, draw(logits, 12, "reference", **settings))
    assert probabilities(logits, **settings)[ids].min() > 0
    assert len(ids.unique()) > 4


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "varied"), [(151936, "offset"), (50257, "seed")])
@pytest.mark.parametrize("settings", [*SETTINGS, {"top_k": 9000, "top_p": 0.95}, {"min_p": 1e-3}], ids=str)
def test_triton_has_the_right_distribution_over_a_real_vocabulary(device, settings, size, varied):
    logits = make_logits(size, device)
    assert_distributed(draw(logits, 2**19, "triton", varied=varied, **settings), logits, settings)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [SETTINGS[1], SETTINGS[4]], ids=str)
def test_triton_has_the_right_distribution_in_bf16(device, settings):
    """Without top_k and top_p, where transformers breaks the many ties in its own way."""
    logits = make_logits(128256, device).bfloat16()
    assert_distributed(draw(logits, 2**19, "triton", **settings), logits, settings)
