"""The sampling references give known bits, and the definitions fail near misses and allow near-ties."""

import math

import pytest
import torch

from tokenspeed_kernel.numerics.check import Status, check_kernel, make_inputs
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.numerics.sampling import sample
from tokenspeed_kernel.ops.sampling.formats import signature
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec

pytestmark = pytest.mark.usefixtures("planting")

BF16 = signature(torch.bfloat16)
PLAIN = {"temperature": 1.0, "top_k": None, "top_p": None, "min_p": None, "seed": 0, "offset": 0}
# Random123's known answers for philox4x32 with 10 rounds: counter, key, result.
VECTORS = [
    ("00000000 00000000 00000000 00000000", "00000000 00000000", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff ffffffff ffffffff ffffffff", "ffffffff ffffffff", "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ("243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0", "d16cfe09 94fdcceb 5001e420 24126ea1"),
]


@pytest.mark.parametrize("philox", [sample.philox, sample.exact_philox], ids=["reference", "definition"])
@pytest.mark.parametrize("vector", VECTORS, ids=["zeros", "ones", "pi"])
def test_philox_gives_the_published_answers(device, philox, vector):
    counter, key, expected = ([int(word, 16) for word in words.split()] for words in vector)
    result = philox(list(torch.tensor(counter, device=device)), list(torch.tensor(key, device=device)))
    assert [int(word) for word in result] == expected


def test_seed_offset_and_id_have_their_places_in_the_key_and_the_counter():
    seed, offset = torch.tensor([[0x299F31D0_A4093822]]), torch.tensor([[0x83707344_13198A2E - 2**64]])
    counter, key = torch.tensor([2, 0, 0x13198A2E, 0x83707344]), torch.tensor([0xA4093822, 0x299F31D0])
    expected = (sample.exact_philox(list(counter), list(key)).double() + 0.5) / 2**32
    assert torch.equal(sample.uniforms(11, seed, offset)[0, 8:], expected[:3])


def first_failure(mode, impl, *, tags=()):
    """The first case that this kernel fails, if any."""
    spec = KernelSpec("planted", "sampling", mode, format_signatures={BF16}, tags=set(tags))
    KernelRegistry.get().register(spec, impl)
    for case in get_definition("sampling", mode).cases(spec, BF16, builtin_platform("cpu")):
        result = check_kernel(spec, BF16, case, device="cpu")
        assert result.status in (Status.PASSED, Status.FAILED), result.reason
        if result.status is Status.FAILED:
            return result
    return None


def changed(**changes):
    """The reference, given each named argument that is set as `change(value, call)`."""

    def kernel(**call):
        return sample.torch_sample(
            **call | {name: change(call[name], call) for name, change in changes.items() if call[name] is not None}
        )

    return kernel


def rewritten(*, ties="by id", total="top_k", slip=0, min_p_of="best"):
    """A sampler in float64, whose defaults are right. `slip` moves the edge of top_p by that many tokens."""

    def kernel(out, **call):
        ids, log_weights, *_ = sample.candidates(call | dict.fromkeys(("top_k", "top_p", "min_p")))
        top_k, top_p, min_p = (
            sample.column(call, "top_k"),
            sample.column(call, "top_p", 1),
            sample.column(call, "min_p"),
        )
        size, every = ids.shape[1], log_weights.exp()
        ranks, values = torch.arange(size), call["logits"].gather(1, ids)

        def first(count):
            last = values.gather(1, count.clamp(1, size) - 1)
            return (ranks < count) | ((values == last) & (ties == "all"))

        leading = first(top_k.where(top_k > 0, size))
        weights = every * leading
        likely = ~(weights / (1 if min_p_of == "best" else weights.sum(1, keepdim=True)) < min_p)
        whole = {"top_k": weights, "vocabulary": every, "min_p": weights * likely}[total].sum(1, keepdim=True)
        nucleus = (weights.cumsum(1) - weights < top_p * whole).sum(1, keepdim=True) + slip
        kept = (leading & likely & first(nucleus.where(top_p < 1, size))) | (ranks == 0)
        u = sample.uniforms(size, sample.column(call, "seed"), sample.column(call, "offset")).gather(1, ids)
        scores = (log_weights - (-torch.log1p(-u)).log()).where(kept, -math.inf)
        return out.copy_(ids.gather(1, scores.argmax(1, keepdim=True))[:, 0])

    return kernel


def with_row_index(offset, call):
    return offset + torch.arange(len(call["logits"]))


SAMPLE_FAULTS = {
    "top_k keeps one more": changed(top_k=lambda k, _: k + (k > 0)),
    "top_k keeps one less": changed(top_k=lambda k, _: k - (k > 1) * 1),
    "top_p keeps one more": rewritten(slip=1),
    "top_p keeps one less": rewritten(slip=-1),
    "every tie at the edge is kept": rewritten(ties="all"),
    "top_p of the whole vocabulary": rewritten(total="vocabulary"),
    "top_p of what min_p leaves": rewritten(total="min_p"),
    "min_p of the total": rewritten(min_p_of="total"),
    "a row index in the noise": changed(offset=with_row_index),
    "the first row's seed for all": changed(seed=lambda seed, _: seed[:1] if torch.is_tensor(seed) else seed),
    "a 32-bit seed": changed(seed=lambda seed, _: torch.as_tensor(seed).long().reshape(-1) & 0xFFFFFFFF),
    "a 32-bit offset": changed(offset=lambda offset, _: torch.as_tensor(offset).long().reshape(-1) & 0xFFFFFFFF),
    "a floor under the temperature": changed(
        temperature=lambda heat, _: torch.as_tensor(heat).reshape(-1).clamp_min(1e-5)
    ),
    "NaN taken for zero": changed(logits=lambda logits, _: logits.masked_fill(logits.isnan(), 0)),
    **{f"{name} ignored": changed(**{name: lambda *_, off=off: off}) for name, off in PLAIN.items()},
}
ARGMAX_FAULTS = {
    "NaN wins": lambda x: x.argmax(1),
    "NaN ties with -inf": lambda x: x.masked_fill(x.isnan(), -math.inf).argmax(1),
    "ties to the highest id": lambda x: x.shape[1] - 1 - sample.torch_argmax(x.flip(1)),
    "-0.0 below 0.0": lambda x: sample.torch_argmax(x.masked_fill((x == 0) & x.signbit(), -1e-30)),
    "-1 without a number": lambda x: sample.torch_argmax(x).masked_fill(x.isnan().all(1), -1),
    "the last token unread": lambda x: sample.torch_argmax(x[:, : max(1, x.shape[1] - 1)]),
    "padded with zeros": lambda x: sample.torch_argmax(torch.nn.functional.pad(x, (0, 1))) % x.shape[1],
}


def test_a_right_sampler_in_another_precision_passes():
    assert not first_failure("sample", rewritten(), tags=["determinism"])


@pytest.mark.parametrize("fault", SAMPLE_FAULTS)
def test_a_faulty_sampler_fails(fault):
    assert first_failure("sample", SAMPLE_FAULTS[fault])


@pytest.mark.parametrize("fault", ARGMAX_FAULTS)
def test_a_faulty_argmax_fails(fault):
    assert first_failure("argmax", lambda logits, out: out.copy_(ARGMAX_FAULTS[fault](logits)))


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda out, **call: sample.torch_sample(**call).to(out.dtype), "did not return the `out` tensor"),
        (lambda out, **call: out, "out of range"),
    ],
)
def test_a_sampler_must_fill_and_return_out(kernel, reason):
    assert reason in first_failure("sample", kernel).reason


@pytest.mark.parametrize("edge", [{"top_k": 700}, {"top_p": 0.8}, {"min_p": 0.01}], ids=str)
def test_aimed_offsets_make_the_tokens_at_the_edge_win(edge):
    spec = KernelRegistry.get().get_by_name("torch_sample")
    case = Case({"M": 8, "V": 2000}, edge | {"aim": True, "temperature": 2.0})
    inputs = make_inputs(spec, BF16, case, device="cpu")
    found = sample.candidates(inputs)
    last = found.ids.gather(1, found.surely.sum(1, keepdim=True) - 1)[:, 0]
    assert (sample.evaluate(inputs) == last)[1::2].sum() >= 3


def could_win(logits, **settings):
    return sample.draws(PLAIN | settings | {"logits": logits[None]})[1][0].nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("gap", "winners"), [(5e-6, [1, 2]), (-5e-6, [1, 2]), (1e-4, [2]), (-1e-4, [1])])
def test_only_a_near_tie_of_scores_has_two_right_answers(gap, winners):
    zero = torch.zeros(1, 1, dtype=torch.int64)
    level = (-torch.log1p(-sample.uniforms(3, zero, zero)[0])).log()
    logits = (level + torch.tensor([-1, 0, gap])).float()
    assert could_win(logits) == winners
    inputs = PLAIN | {"logits": logits.expand(3, 3)}
    right = sample.evaluate(inputs)
    assert (sample.canonical(torch.arange(3), inputs) == right).nonzero()[:, 0].tolist() == winners


@pytest.mark.parametrize(
    ("settings", "winners"),
    [
        ({"top_p": 2 / 3}, [0, 1]),
        ({"top_p": 2 / 3 * 0.9999}, [0]),
        ({"top_p": 2 / 3 * 1.0001}, [1]),
        ({"min_p": 0.5}, [0, 1]),
        ({"min_p": 0.5 * 1.0001}, [0]),
        ({"min_p": 0.5 * 0.9999}, [1]),
    ],
    ids=str,
)
def test_only_a_token_on_a_filters_edge_may_go_either_way(settings, winners):
    logits = torch.tensor([0, math.log(0.5)])
    lucky = next(offset for offset in range(99) if could_win(logits, offset=offset) == [1])
    assert could_win(logits, offset=lucky, **settings) == winners


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"M": 1}, "missing 'V'"),
        ({"M": 1, "V": 8, "topk": 2}, "unknown shape keys"),
        ({"M": 1, "V": 8, "top_p": "high"}, "top_p must be"),
        ({"M": 1, "V": 8, "top_k": [1.5]}, "'top_k' must list"),
        ({"M": 1, "V": 8, "logits": "odd"}, "'logits' must be one of"),
    ],
)
def test_a_bad_shape_is_named(params, message):
    with pytest.raises(ValueError, match=message):
        get_definition("sampling", "sample").traits(BF16, params)


@pytest.mark.parametrize("mode", ["argmax", "sample"])
def test_the_cost_is_one_reading_of_the_logits(mode):
    assert get_definition("sampling", mode).cost(BF16, {"M": 3, "V": 100}).bytes == 3 * 100 * 2 + 3 * 8
