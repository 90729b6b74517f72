"""`generate` and `generate_batch` keep their meaning. On a CPU, the step that a GPU captures runs eagerly."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import decoding, generation, kv, optimize, report

TOLERANCE = {"atol": 3e-5, "rtol": 1e-4}
FULL = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """Short answers then cross pages, and outgrow the cache."""
    monkeypatch.setattr(decoding, "PAGE_SIZE", 4)
    monkeypatch.setattr(generation, "_HEADROOM", 1)


@pytest.fixture
def replays(monkeypatch):
    """Decodes as on a GPU, one step ahead and into one buffer. It lists the batch size of each capture."""
    captured, init = [], decoding.Decoder.__init__

    class Graph:
        def __init__(self, run, stream):
            self.run, self.result = run, run()
            captured.append(len(self.result))

        def replay(self):
            return self.result.copy_(self.run())

    monkeypatch.setattr(decoding, "capture", Graph)
    monkeypatch.setattr(
        decoding.Decoder, "__init__", lambda self, stack: init(self, stack) or setattr(self, "captures", True)
    )
    return captured


def compare(models, fallback=None, **arguments):
    """Returns our result. `fallback` is part of the reason for transformers' loop, if that is to run."""
    theirs, ours = (model.generate(**copy.deepcopy({"max_new_tokens": 6} | arguments | FULL)) for model in models)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    assert_close(ours.sequences, theirs.sequences)
    assert_close((ours.logits, ours.scores), (theirs.logits, theirs.scores), **TOLERANCE)
    reason = report(models[1]).last_fallback
    assert reason is None if fallback is None else fallback in reason
    return ours, theirs


def test_a_padded_batch_gets_eager_tokens_logits_and_caches(pair, architecture, prompts):
    models = pair(architecture)
    ids = models[1].generate(**prompts, max_new_tokens=6)
    assert report(models[1]).last_fallback is None
    ours, theirs = compare(models, "DynamicCache itself" if architecture == "deepseek_v3" else None, **prompts)
    assert_close(ids, theirs.sequences)
    real = torch.cat([prompts["attention_mask"], torch.ones(3, 5)], dim=1).bool()
    for mine, other in zip(ours.past_key_values.layers, theirs.past_key_values.layers, strict=True):
        assert mine.get_seq_length() == other.get_seq_length() == 14
        for name in "keys", "values":
            a, b = (getattr(layer, name).transpose(1, 2)[real[:, -other.keys.shape[2] :]] for layer in (mine, other))
            assert_close(a, b, **TOLERANCE)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_cache_that_is_passed_in_is_continued_and_updated(pair, name, prompts):
    results = []
    for model in pair(name):
        cache, ids, mask = DynamicCache(config=model.config), prompts["input_ids"], prompts["attention_mask"]
        for _ in range(2):
            ids = model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=3)
            ids = torch.cat([ids, ids[:, -2:]], dim=1)  # the next turn
            mask = torch.cat([mask, mask.new_ones(3, 5)], dim=1)
        results.append((ids, model(ids[:, -3:], mask, past_key_values=cache).logits))
    assert_close(*results, **TOLERANCE)
    assert report(model).last_fallback is None


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [5, 6]},
        {"eos_token_id": list(range(2, 96, 2)), "min_new_tokens": 2},
        {"position_ids": torch.arange(9)[None] * 3 + 2},
        {"guidance_scale": 2.0},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row + 2, len(ids)]},
        {"max_new_tokens": 1},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_fast_loop_takes_these_settings(pair, prompts, settings):
    compare(pair("llama"), **prompts, **settings)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 3}, "neither greedy"),
        ({"use_cache": False}, "no cache"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"output_attentions": True}, "output_attentions"),
        ({"prefill_chunk_size": 4}, "prefill_chunk_size"),
        ({"cache_implementation": "static"}, "StaticCache"),
        ({"attention_mask": torch.tensor([[1, 1, 0, 0, 1, 1, 1, 1, 1]] * 3)}, "not padding on the left"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_other_settings_take_the_stock_loop(pair, prompts, settings, reason):
    compare(pair("llama"), reason, **prompts | settings)


def test_embeddings_assistants_and_a_static_cache_give_the_same_tokens(pair, prompts):
    (theirs, ours), ids = pair("llama"), prompts["input_ids"][:1]
    expected = theirs.generate(ids, max_new_tokens=8)
    assert_close(ours.generate(inputs_embeds=ours.model.embed_tokens(ids), max_new_tokens=8), expected[:, 9:])
    for settings in (
        {"assistant_model": pair("qwen2")[1]},
        {"prompt_lookup_num_tokens": 2},
        {"cache_implementation": "static"},
    ):
        assert_close(ours.generate(ids, max_new_tokens=8, **settings), expected)
    assert report(ours).last_fallback is None


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("llama", {"max_position_embeddings": 11, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, None),
        (
            "phi3",
            {
                "original_max_position_embeddings": 11,
                "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
            },
            "original_max_position_embeddings",
        ),
    ],
    ids=["dynamic", "longrope"],
)
def test_rope_that_changes_with_the_length(build, prompts, name, settings, reason):
    models = build(name, **settings), optimize(build(name, **settings))
    compare(models, reason, **prompts)
    compare(models, **prompts, max_new_tokens=2)


class Recorder:
    """A streamer, a logits processor and a stopping criterion."""

    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")

    def process(self, ids, scores):
        self.events.append(("process", ids.tolist()))
        return scores.roll(ids.shape[1], dims=1)

    def stop(self, ids, scores, **kwargs):
        self.events.append(("stop", ids.tolist(), len(scores)))
        return ids.shape[1] >= torch.tensor([13, 11, 12])


def test_running_a_step_ahead_shows_nowhere(build, prompts, replays):
    seen = []
    for model in build("gemma2"), optimize(build("gemma2")):
        user = Recorder()
        hooks = {"streamer": user, "logits_processor": [user.process], "stopping_criteria": [user.stop]}
        result = model.generate(**prompts, **hooks, **FULL, max_new_tokens=20, eos_token_id=95)
        seen.append((user.events, result.sequences.tolist(), result.past_key_values.get_seq_length()))
    assert seen[0] == seen[1]
    assert replays and seen[1][2] == 12


def test_experts_warm_up_once_for_each_kind_of_layer(build, prompts, replays, monkeypatch):
    models, sizes, apply = (build("mixtral"), optimize(build("mixtral"))), [], tk.moe_apply
    monkeypatch.setattr(decoding, "_WARM_UP_TOKENS", [40, 20])
    monkeypatch.setattr(tk, "moe_apply", lambda plan, x, *args: sizes.append(len(x)) or apply(plan, x, *args))
    for _ in range(2):
        compare(models, **prompts, max_new_tokens=1)
    assert sizes == [40, 20, 16, 16, 16, 16]


def test_graphs_are_kept_for_new_lengths_and_dropped_when_memory_moves(build, prompts, replays):
    theirs, ours = models = build("llama"), optimize(build("llama"))
    ids = prompts["input_ids"][:1]
    compare(models, input_ids=ids.repeat(2, 3), max_new_tokens=2)
    for length in 9, 2, 5:
        compare(models, input_ids=ids[:, :length])
        with torch.inference_mode():
            compare(models, input_ids=ids[:, :length].repeat(2, 1))
    assert replays == [2, 1]
    ours.load_state_dict(theirs.state_dict())
    compare(models, input_ids=ids, max_new_tokens=2)
    assert replays == [2, 1]
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()), assign=True)
    compare(models, input_ids=ids, max_new_tokens=2)
    assert replays == [2, 1, 1]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.5, "top_k": 6, "top_p": 0.8}, {"top_k": 0, "min_p": 0.4}, {"top_k": 200, "typical_p": 0.2}],
    ids=str,
)
def test_sampling_draws_from_the_distribution_of_transformers(pair, prompts, settings):
    theirs, ours = pair("llama")
    arguments = {"input_ids": prompts["input_ids"][:1, :1], "do_sample": True, "max_new_tokens": 1, **settings}
    expected = theirs.generate(**arguments, **FULL).scores[0][0].softmax(0)
    draws = []
    for extra in {}, FULL:
        torch.manual_seed(0)
        result = ours.generate(**arguments, **extra, num_return_sequences=600)
        draws.append(getattr(result, "sequences", result)[:, -1])
    assert report(ours).last_fallback is None
    assert_close(*draws)  # The seed repeats a run, whether `sample` or transformers filters the logits.
    shares = draws[0].bincount(minlength=96) / 600
    assert not shares[expected == 0].any()
    assert (shares - expected).abs().max() < 0.07  # 3.5 standard deviations


def test_a_call_that_overlaps_another_or_follows_an_error_is_right(pair, prompts):
    theirs, ours = pair("llama")
    expected, inner = theirs.generate(**prompts, max_new_tokens=3), []

    def overlap(ids, scores):
        with ThreadPoolExecutor(1) as pool:
            inner.append(pool.submit(ours.generate, **prompts, max_new_tokens=3).result())
        return scores

    assert_close(ours.generate(**prompts, max_new_tokens=3, logits_processor=[overlap]), expected)
    assert_close(inner, [expected] * 3)
    with pytest.raises(ZeroDivisionError):
        ours.generate(**prompts, max_new_tokens=3, logits_processor=[lambda ids, scores: 1 / 0])
    compare((theirs, ours), **prompts)


def test_a_wrapper_that_changes_the_inputs_of_each_step_gets_the_stock_loop(build, prompts):
    """As PEFT's prompt tuning does."""

    def doubling_positions(prepare):
        return lambda ids, position_ids, **kwargs: prepare(ids, position_ids=2 * position_ids, **kwargs)

    models = build("llama"), optimize(build("llama"))
    for model in models:
        prepare = model.prepare_inputs_for_generation
        model.prepare_inputs_for_generation = functools.wraps(prepare)(doubling_positions(prepare))
    compare(models, "prepare_inputs_for_generation", **prompts)


def test_a_cache_that_does_not_fit_leaves_the_call_to_transformers(build, prompts, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(decoding.Decoder, "_grow", fail)
    compare((build("llama"), optimize(build("llama"))), "did not fit", **prompts)


@pytest.mark.parametrize(
    ("name", "padded"), [("qwen3", False), ("qwen3", True), ("gpt_oss", False), ("gemma2", True), ("mistral", False)]
)
def test_generate_batch_runs_on_paged_attention(pair, name, padded, monkeypatch):
    theirs, ours = pair(name)
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(2, 96, (length,), generator=generator).tolist() for length in (3, 21, 1, 9, 12)]
    texts.append([*texts[1][:17], 5])  # shares pages with another
    expected = [theirs.generate(torch.tensor([text]), max_new_tokens=6)[0, len(text) :].tolist() for text in texts]

    kinds, attend = set(), kv.Paged.attend
    monkeypatch.setattr(
        kv.Paged, "attend", lambda self, *a: kinds.add(self.requests.offsets is None) or attend(self, *a)
    )
    if padded:  # as for CUDA graphs
        runner = transformers.generation.continuous_batching.model_runner.ModelRunner
        monkeypatch.setattr(runner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    page = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
    batching = ContinuousBatchingConfig(**{page: 4}, num_blocks=64, max_batch_tokens=16)
    config = GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    results = ours.generate_batch(texts, config, batching, progress_bar=False, warmup=False)
    assert [result.generated_tokens for result in results.values()] == expected
    assert kinds == {"qwen3": {True, False}, "mistral": set()}.get(name, {False})
    assert ours.config._attn_implementation == "eager"


def test_a_model_on_the_cpu_batches_without_cuda_graphs_beside_a_gpu(pair, monkeypatch):
    _, ours = pair("qwen3")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        config = ours.init_continuous_batching().continuous_batching_config
    assert not any(config.cuda_graph_booleans) and not config.use_async_batching


@pytest.mark.slow
def test_the_triton_kernels_run_a_model_in_bfloat16(build, prompts, device):
    theirs, ours = build("qwen3_moe"), optimize(build("qwen3_moe").to(device, torch.bfloat16))
    expected = theirs.generate(**prompts, max_new_tokens=2, **FULL)
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [int(expected.sequences[row, len(ids)])]}
    result = ours.generate(**{name: t.to(device) for name, t in prompts.items()}, max_new_tokens=2, **FULL, **forced)
    errors = (torch.cat(result.logits).cpu() - torch.cat(expected.logits)).norm(dim=1)
    assert errors.median() < 0.05 * expected.logits[0][0].norm()
    assert report(ours).last_fallback is None


@pytest.mark.parametrize(("value", "columns"), [(torch.nan, [3]), (torch.inf, [3]), (-torch.inf, range(96))], ids=str)
def test_sampling_refuses_logits_that_are_no_distribution(pair, prompts, value, columns):
    def spoil(ids, scores):
        scores[1, list(columns)] = value
        return scores

    for model, message in zip(pair("llama"), ("probability tensor", "cannot sample"), strict=True):
        with pytest.raises(RuntimeError, match=message):
            model.generate(**prompts, do_sample=True, max_new_tokens=3, logits_processor=[spoil])
    assert model.generate(**prompts, do_sample=True, max_new_tokens=3).shape == (3, 12)
    assert report(model).last_fallback is None
