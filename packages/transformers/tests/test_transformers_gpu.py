"""On a GPU: the real kernels in CUDA graphs, against eager transformers in float32 on the CPU."""

import copy
import warnings

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from tokenspeed_kernel.integrations.transformers import decoding, generation, graphs, optimize, report

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
NEW = 70  # more than a page


@pytest.fixture
def replays(monkeypatch):
    """The graph of each replay."""
    seen, replay = [], graphs.Graph.replay
    monkeypatch.setattr(graphs.Graph, "replay", lambda self: seen.append(self.graph) or replay(self))
    return seen


def on_gpu(build, name, **settings):
    settings = ({} if name == "deepseek_v3" else SIZES) | settings
    theirs = build(name, **settings).bfloat16()
    return copy.deepcopy(theirs).float(), optimize(theirs.cuda())


def assert_follows(theirs, ours, input_ids, attention_mask, new=NEW, error=0.04):
    """Our logits against theirs for the same tokens. Rounding may route a token to another expert, hence the median."""
    arguments = {"attention_mask": attention_mask.cuda(), "max_new_tokens": new}
    logits = []
    ids = ours.generate(input_ids.cuda(), **arguments, logits_processor=[lambda _, s: logits.append(s) or s]).cpu()
    assert report(ours).last_fallback is None
    mask = torch.cat([attention_mask, attention_mask.new_ones(len(ids), new)], dim=1)
    expected = theirs(ids, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, -new - 1 : -1]
    logits = torch.stack(logits, dim=1).cpu()
    assert torch.equal(logits.argmax(2), ids[:, -new:])
    errors = (logits - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.median(dim=1).values.max() < error and errors.quantile(0.75) < 2 * error, errors


def test_graphs_and_forward_give_eager_logits(build, architecture, prompts, replays, monkeypatch):
    monkeypatch.setattr(decoding, "_WARM_UP_TOKENS", [4])  # fewer kernels to compile
    theirs, ours = on_gpu(build, architecture)
    assert_follows(theirs, ours, **prompts)
    assert len(replays) == NEW - 1 and len(set(replays)) == 1
    real = prompts["attention_mask"].bool()
    result = ours(**{name: tensor.cuda() for name, tensor in prompts.items()}).logits.float().cpu()[real]
    expected = theirs(**prompts).logits[real]
    assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.04


def test_block_fp8_follows_its_dequantized_weights(fp8_pair, prompts, replays, monkeypatch):
    monkeypatch.setattr(decoding, "_WARM_UP_TOKENS", [4])
    theirs, ours = fp8_pair
    assert_follows(theirs.float(), optimize(ours.cuda()), **prompts, error=0.08)  # FP8 activations err by 4% in a GEMM
    assert len(replays) == NEW - 1


def test_one_graph_serves_new_lengths_and_new_weights_and_the_cache_grows(build, prompts, replays, monkeypatch):
    monkeypatch.setattr(generation, "_HEADROOM", 1)
    theirs, ours = on_gpu(build, "llama")
    assert_follows(theirs, ours, **prompts)
    assert len(set(replays)) == 2
    for model in theirs, ours:
        model.load_state_dict({key: tensor.flip(-1) for key, tensor in model.state_dict().items()})
    assert_follows(theirs, ours, **{name: tensor[:, 4:] for name, tensor in prompts.items()})
    assert len(set(replays)) == 2


def test_sampling_repeats_with_a_seed_and_no_step_drains_the_gpu(build, prompts):
    _, ours = on_gpu(build, "llama")
    inputs = {name: tensor.cuda() for name, tensor in prompts.items()}

    def sample(seed, new):
        torch.manual_seed(seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                settings = {"do_sample": True, "top_p": 0.9, "eos_token_id": 95, "min_new_tokens": new}
                ids = ours.generate(**inputs, **settings, max_new_tokens=new)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return ids.tolist(), sum("called a synchronizing" in str(warning.message) for warning in caught)

    first, again, other, shorter = sample(0, 40), sample(0, 40), sample(1, 40), sample(0, 4)
    assert first[0] == again[0] != other[0]
    assert again[1] == shorter[1] > 0  # Only the set-up waits.


def test_a_module_that_waits_for_the_gpu_decodes_without_graphs(build, prompts, replays):
    theirs, ours = on_gpu(build, "llama")
    embed = ours.model.embed_tokens.forward
    ours.model.embed_tokens.forward = lambda ids: embed(ids.clamp(max=ids.max().item()))
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert_follows(theirs, ours, **prompts, new=8)
    assert not replays
    assert torch.rand(2, device="cuda").isfinite().all()  # No capture has failed and left the generator unusable.


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generate_batch_in_graphs_picks_eager_tokens(build, name):
    theirs, ours = on_gpu(build, name, max_position_embeddings=1024)
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(2, 96, (length,), generator=generator).tolist() for length in (3, 300, 1, 250, 40)]
    config = GenerationConfig(max_new_tokens=20, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256)
    results = ours.generate_batch(texts, config, batching, progress_bar=False)
    for text, result in zip(texts, results.values(), strict=True):
        assert len(result.generated_tokens) == 20, result.error
        logits = theirs(torch.tensor([text + result.generated_tokens])).logits[0, -21:-1]
        chosen = logits.gather(1, torch.tensor(result.generated_tokens)[:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.15 * logits.std()  # the best, or all but tied with it
