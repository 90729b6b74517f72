"""`optimize` replaces what it recognizes, leaves the rest, and keeps the meaning of `forward` and of the weights."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import kv, linear, optimize, report, restore
from tokenspeed_kernel.selection import NoKernelFoundError

TOLERANCE = {"atol": 3e-5, "rtol": 1e-4}
GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def assert_same_forward(ours, theirs, prompts):
    real = prompts["attention_mask"].bool()
    assert_close(ours(**prompts).logits[real], theirs(**prompts).logits[real], **TOLERANCE)


def assert_same(ours, theirs, prompts):
    assert_same_forward(ours, theirs, prompts)
    assert_close(ours.generate(**prompts, **GREEDY).logits, theirs.generate(**prompts, **GREEDY).logits, **TOLERANCE)


@pytest.fixture
def count(monkeypatch):
    """`count(owner, name)` is a list that gets the arguments of each call."""

    def watch(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
        return calls

    return watch


def test_all_but_the_embeddings_is_replaced_and_gives_eager_logits(pair, architecture, prompts, count):
    theirs, ours = pair(architecture)
    assert set(report(ours).left) == {"model.embed_tokens", "model.rotary_emb"}
    assert (report(ours).replaced["model.layers.0.self_attn"] == "fused attention") == (architecture != "deepseek_v3")
    attended = count(kv, "flash_attn_with_kvcache")
    assert_same_forward(ours, theirs, prompts)
    assert len(attended) == 2


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("tokens", [1, 4, 9])
def test_sdpa_leaves_out_masks_and_a_cache_still_extends(build, name, tokens, prompts, count):
    theirs, ours, ids = build(name), optimize(build(name)), prompts["input_ids"][:1]
    ours.set_attn_implementation("sdpa")
    attended = count(kv.Dense, "attend")
    first = ours(ids[:, :tokens])
    second = ours(ids[:, :3], past_key_values=first.past_key_values)
    expected = theirs(torch.cat([ids[:, :tokens], ids[:, :3]], dim=1)).logits
    assert_close(torch.cat([first.logits, second.logits], dim=1), expected, **TOLERANCE)
    assert len(attended) == 4


def test_a_decode_step_has_the_fusions_of_the_example(pair, prompts, count):
    _, model = pair("qwen3")
    model.generate(**prompts, max_new_tokens=1)
    calls = {
        name: count(tk, name) for name in ("rmsnorm", "qk_rmsnorm", "apply_rope", "store_kv_cache", "silu_and_mul")
    }
    calls["linear"] = count(linear, "linear")
    model.generate(**prompts, max_new_tokens=1)
    counts = {name: len(made) for name, made in calls.items()}
    assert counts == {
        "rmsnorm": 5,
        "qk_rmsnorm": 2,
        "apply_rope": 2,
        "store_kv_cache": 0,
        "silu_and_mul": 2,
        "linear": 9,
    }
    assert [len(args) for args in calls["rmsnorm"]] == [3, 4, 4, 4, 4]  # all but the first add the residual


class CenteredNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class ClippedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=10)) * self.up_proj(x))


class SwappedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("name", "kind", "reason"),
    [
        ("post_attention_layernorm", CenteredNorm, "not an RMS norm"),
        ("mlp", ClippedMLP, "not an MLP gated by"),
        ("self_attn.k_proj", DoubledLinear, "not a plain matrix product"),
        ("mlp", SwappedMLP, None),
    ],
)
def test_a_module_goes_by_what_it_computes_and_the_rest_stays_fast(build, prompts, name, kind, reason):
    theirs, name = build("llama"), f"model.layers.1.{name}"
    theirs.get_submodule(name).__class__ = kind
    ours = optimize(copy.deepcopy(theirs))
    assert_same(ours, theirs, prompts)
    found = report(ours)
    assert name in found.replaced if reason is None else reason in found.left[name] and reason in str(found)
    assert found.last_fallback is None


@pytest.mark.parametrize(
    ("name", "settings", "attention", "no_fast_loop"),
    [
        ("olmo", {"clip_qkv": 8.0}, "in the module's own code", None),
        ("olmo2", {}, "in the module's own code", None),
        ("cohere", {}, "in the module's own code", None),
        ("granite", {"residual_multiplier": 0.5, "logits_scaling": 4.0, "attention_multiplier": 0.1}, "fused", None),
        ("granite", {"embedding_multiplier": 3.0}, "fused", "does more than"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "fused", None),
        ("glm", {"head_dim": 32}, "fused", None),
        ("gpt2", {}, "in the module's own code", "does more than"),
    ],
)
def test_other_architectures_keep_the_code_that_differs(build, prompts, name, settings, attention, no_fast_loop):
    theirs, ours = build(name, **settings), optimize(build(name, **settings))
    assert_same(ours, theirs, prompts)
    found = report(ours)
    assert [attention in text for text in found.replaced.values() if "attention" in text] == [True, True]
    assert no_fast_loop in found.no_fast_loop if no_fast_loop else found.last_fallback is None


class PackedParameter(nn.Parameter):
    """As a quantization library's."""


def test_a_layer_with_another_librarys_weight_is_left_and_its_attention_still_replaced(build, prompts, count):
    theirs, ours, name = build("olmo2"), build("olmo2"), "model.layers.0.self_attn.k_proj"
    ours.get_submodule(name).weight = PackedParameter(ours.get_submodule(name).weight.data)
    assert "of type PackedParameter" in report(optimize(ours)).left[name]
    attended = count(kv, "flash_attn_with_kvcache")
    assert_same(ours, theirs, prompts)
    assert len(attended) == 2 and report(ours).last_fallback is None


def masks():
    causal = torch.ones(9, 9, dtype=torch.bool).tril()
    prefix, lowest = causal.clone(), torch.finfo(torch.float32).min
    prefix[:4, :4] = True
    biased = torch.where(causal, 0.0, -1.0)
    return [torch.where(prefix, 0.0, lowest), biased, torch.where(causal, 0.0, lowest), causal]


def test_masks_of_any_kind_keep_their_meaning_even_if_changed_in_place(pair, prompts):
    theirs, ours = pair("llama")
    ids, shared = prompts["input_ids"], torch.zeros(3, 1, 9, 9)
    for mask in [*reversed(masks()), prompts["attention_mask"].flip(1)]:
        if mask.shape == (9, 9):
            mask = shared.copy_(mask) if mask.is_floating_point() else mask.expand(3, 1, 9, 9)
        assert_close(ours(ids, mask).logits, theirs(ids, mask).logits, **TOLERANCE)


def test_packed_and_shifted_positions_keep_their_meaning(pair, prompts):
    theirs, ours = pair("llama")
    for positions in [0, 1, 2, 3, 0, 1, 2, 3, 4], [7, 8, 9, 10, 11, 12, 13, 14, 15]:
        inputs = {"input_ids": prompts["input_ids"], "position_ids": torch.tensor([positions]), "use_cache": False}
        assert_close(ours(**inputs).logits, theirs(**inputs).logits, **TOLERANCE)


def test_attentions_hidden_states_and_router_logits_come_back_and_the_fast_loop_returns(build, prompts):
    theirs, ours = build("mixtral"), optimize(build("mixtral"))
    for name in "attentions", "hidden_states", "router_logits":
        results = [model(prompts["input_ids"], **{f"output_{name}": True})[name] for model in (ours, theirs)]
        assert_close(*results, **TOLERANCE)
    assert_same(ours, theirs, prompts)
    assert report(ours).last_fallback is None


@pytest.mark.parametrize("name", ["self_attn.k_proj", "self_attn.q_norm", "mlp.act_fn", "input_layernorm", "mlp"])
def test_a_hook_takes_effect_for_as_long_as_it_is_there(build, prompts, name):
    theirs, ours, name = build("qwen3"), optimize(build("qwen3")), f"model.layers.1.{name}"
    hooks = [model.get_submodule(name).register_forward_hook(lambda _, __, y: y + 1) for model in (ours, theirs)]
    assert_same(ours, theirs, prompts)
    assert report(ours).last_fallback == f"{name} has a hook"
    for hook in hooks:
        hook.remove()
    assert_same(ours, theirs, prompts)
    assert report(ours).last_fallback is None


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
@pytest.mark.parametrize("training", [False, True])
def test_gradients_and_dropout_are_the_originals(build, prompts, name, training):
    models = build(name, attention_dropout=0.5), optimize(build(name, attention_dropout=0.5))
    gradients, logits = [], []
    for model in models:
        torch.manual_seed(0)
        with torch.enable_grad():
            model.train(training)(**prompts, labels=prompts["input_ids"]).loss.backward()
        gradients.append({key: parameter.grad for key, parameter in model.named_parameters()})
        logits.append(model.generate(**prompts, **GREEDY).logits)
    assert_close(*gradients, **TOLERANCE)
    assert_close(*logits, **TOLERANCE)


def storage_bytes(model):
    return sum({p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}.values())


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gpt_oss"])
def test_weights_are_held_once_and_save_as_before(pair, name, tmp_path):
    theirs, ours = pair(name)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert storage_bytes(ours) == storage_bytes(theirs)
    ours.save_pretrained(tmp_path)
    for model in ours, transformers.AutoModelForCausalLM.from_pretrained(tmp_path):
        assert_close(model.state_dict(), theirs.state_dict(), atol=0, rtol=0)


class Adapter(nn.Module):
    """As LoRA wraps a layer."""

    def __init__(self, base):
        super().__init__()
        self.base, self.in_features, self.out_features, self.scaling = base, base.in_features, base.out_features, 0.5

    def forward(self, x):
        return self.base(x) + self.scaling * x[..., : self.out_features]


def other_weights(model):
    return {key: tensor.flip(-1).clone() for key, tensor in model.state_dict().items()}


def add_adapter(model):
    attention = model.model.layers[0].self_attn
    attention.v_proj = Adapter(attention.v_proj).eval()


CHANGES = {
    "load": lambda model: model.load_state_dict(other_weights(model)),
    "assign": lambda model: model.load_state_dict(other_weights(model), assign=True),
    "cast": lambda model: model.half().float(),
    "write": lambda model: model.model.layers[0].self_attn.k_proj.weight.data.mul_(2),
    "adapter": add_adapter,
    "eps": lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 0.5),
    "scaling": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.5),
    "patch": lambda model: setattr(model.model.layers[0].self_attn.q_proj, "forward", lambda x: x.tile(2)),
    "vocabulary": lambda model: model.resize_token_embeddings(128, mean_resizing=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_to_the_model_gives_a_stale_result(build, prompts, change):
    theirs, ours = build("gpt_oss"), optimize(build("gpt_oss"))
    before = ours.generate(**prompts, **GREEDY).logits[0]
    for model in ours, theirs:
        torch.manual_seed(0)
        CHANGES[change](model)
    assert_same(ours, theirs, prompts)
    assert not torch.equal(ours.generate(**prompts, **GREEDY).logits[0], before)
    assert report(ours).last_fallback is None


def test_copies_are_independent_and_restore_undoes_it_all(build, prompts):
    theirs, ours, file = build("mixtral"), optimize(build("mixtral")), io.BytesIO()
    ours.generate(**prompts, **GREEDY)
    torch.save(ours, file)
    copies = copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    ours.load_state_dict(other_weights(ours))
    for model in copies:
        assert_same(model, theirs, prompts)
        assert report(model).last_fallback is None
    restored = restore(optimize(copies[0]))
    assert [set(vars(module)) for module in restored.modules()] == [set(vars(module)) for module in theirs.modules()]


@pytest.mark.slow
def test_torch_compile_traces_the_original_code(pair, prompts):
    theirs, ours = pair("qwen3")
    assert_same_forward(torch.compile(ours, backend="eager", fullgraph=True), theirs, prompts)


def test_optimizing_leaves_the_random_numbers_alone(build):
    model = build("llama")
    state = torch.get_rng_state()
    optimize(model)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "deepseek_v3"])
def test_a_model_on_the_meta_device_is_recognized_alike(build, pair, name):
    with torch.device("meta"):
        found = report(optimize(build(name)))
    assert found.replaced == report(pair(name)[1]).replaced
    assert found.no_fast_loop is None


def test_block_fp8_layers_and_experts_follow_their_dequantized_weights(fp8_pair, prompts):
    theirs, ours = fp8_pair
    layer = ours.model.layers[0]
    found = report(optimize(ours))
    assert found.replaced["model.layers.0.self_attn.k_proj"] == "FP8 GEMM"
    assert found.replaced["model.layers.0.mlp.experts"] == "fused experts"
    assert layer.self_attn.q_proj.weight.untyped_storage() is layer.self_attn.v_proj.weight.untyped_storage()
    result, expected = (model.generate(**prompts, **GREEDY).logits[0] for model in (ours, theirs))
    assert (result - expected).norm() < 0.08 * expected.norm()  # FP8 activations err by 4% in each GEMM
    assert report(ours).last_fallback is None


def test_an_override_variable_binds_the_models_calls_and_not_the_probes(build, prompts, monkeypatch):
    expected = report(optimize(build("llama"))).replaced
    monkeypatch.setenv("TOKENSPEED_KERNEL_OVERRIDE_ATTENTION_MHA_PREFILL", "gluon_mha_prefill")
    monkeypatch.setenv("TOKENSPEED_KERNEL_OVERRIDE_ACTIVATION_SILU_AND_MUL", "aiter")
    model = optimize(build("llama"))
    assert report(model).replaced == expected and report(model).no_fast_loop is None
    with pytest.raises(NoKernelFoundError, match="TOKENSPEED_KERNEL_OVERRIDE_"):
        model.generate(**prompts, max_new_tokens=1)


def test_probes_run_on_one_thread_and_the_users_count_comes_back(build, monkeypatch):
    counts, forward, before = set(), LlamaMLP.forward, torch.get_num_threads()
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: counts.add(torch.get_num_threads()) or forward(self, x))
    model = build("llama")
    torch.set_num_threads(3)
    try:
        optimize(model)
        assert counts == {1} and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_bad_input_is_refused_by_name(build):
    with pytest.raises(TypeError, match="PreTrainedModel, not a Linear"):
        optimize(nn.Linear(2, 2))
    model = build("llama")
    with pytest.raises(ValueError, match=r"not optimized; call optimize\(model\)"):
        report(model)
    model.model.layers[1].to("meta")
    with pytest.raises(ValueError, match="LlamaForCausalLM is spread over cpu, meta"):
        optimize(model)
