"""Ranking, the cache, errors, explanations and warm-up."""

import copy
import json
import logging
import os
import subprocess
import sys

import attrs
import pytest

from tokenspeed_kernel.platform import (
    ArchVersion,
    CapabilityRequirement,
    Platform,
    builtin_platform,
    mark_library_failed,
)
from tokenspeed_kernel.registry import KernelRegistry, misfits
from tokenspeed_kernel.selection import (
    AutotuneParams,
    NoKernelFoundError,
    SelectionObjective,
    SelectionOracle,
    SelectionPolicy,
    Selector,
    _oracles,
    explain,
    explain_selection,
    get_selection_policy,
    kernel_objective,
    kernel_override,
    register_oracle,
    select_kernel,
    set_selection_policy,
    warmup_selection,
)
from tokenspeed_kernel.selection import selector as selector_module
from tokenspeed_kernel.signature import dense_tensor_format, format_signature

NVIDIA, AMD = CapabilityRequirement(vendors={"nvidia"}), CapabilityRequirement(vendors={"amd"})
H100 = builtin_platform("h100")


def test_platforms_with_one_arch_number_do_not_share_answers(add, select):
    add("tma", 15, capability=CapabilityRequirement(vendors={"nvidia"}, required_features={"memory:tma"}))
    add("nvidia", capability=NVIDIA)
    add("amd", capability=AMD)
    assert select(platform=H100)() == "tma"
    assert select(platform=attrs.evolve(H100, vendor="amd"))() == "amd"
    assert select(platform=attrs.evolve(H100, sm_features=H100.sm_features - {"memory:tma"}))() == "nvidia"


def test_a_library_that_fails_drops_out_even_on_a_simulated_platform(add, select):
    add("deep", 15, capability=CapabilityRequirement(required_features={"lib:deep_gemm"}))
    add("plain")
    assert select(platform=H100).name == "deep"
    with pytest.warns(Warning, match="deep_gemm"):
        mark_library_failed("deep_gemm", "no nvcc")
    assert select(platform=H100).name == "plain"
    Platform.reset()
    assert select(platform=H100).name == "deep"


def test_changing_an_oracle_changes_a_cached_answer(add, select, favour):
    add("high", 15)
    add("low", 5)
    assert select().name == "high"
    for remove in (_oracles.clear, lambda: register_oracle("gemm", None)):
        favour("low")
        assert select().name == "low"
        remove()
        assert select().name == "high"


@pytest.mark.parametrize("score", [None, "19", float("nan")])
def test_an_oracle_that_returns_no_number_is_named(add, select, score):
    class Careless(SelectionOracle):
        def adjust(self, spec, platform, traits):
            return score

    add("only")
    register_oracle("gemm", Careless())
    with pytest.raises(TypeError, match=r"Careless\.adjust returned .* for only"):
        select()


def test_an_unrelated_registration_keeps_the_identical_answer(add, select, bf16):
    add("only")
    first = select(traits={"a": 1, "b": 2})
    add("other", op="norm.rms")
    assert select(traits={"b": 2, "a": 1}) is first
    assert Selector("gemm", "mm", bf16, traits={"a": 1, "b": 2}).get() is first
    assert first.spec is KernelRegistry.get().get_by_name("only")


def test_an_equal_signature_shares_the_answer_but_its_text_is_no_signature(add, select, bf16):
    add("only")
    assert select() is select_kernel("gemm", "mm", copy.deepcopy(bf16))
    with pytest.raises(TypeError, match="parse_signature"):
        select_kernel("gemm", "mm", bf16.text)


def test_traits_are_told_apart_by_name_and_copied(add, select, bf16):
    add("narrow", 15, traits={"a": {1}})
    add("wide")
    traits = {"a": 1, "b": 2}
    selector = Selector("gemm", "mm", bf16, traits=traits)
    assert select(traits=traits).name == "narrow"
    assert select(traits={"b": 1, "a": 2}).name == "wide"
    traits["a"] = 2
    assert select(traits=traits).name == "wide"
    assert selector.get().name == "narrow"


def test_traits_may_be_sets_and_lists(add, select):
    add("narrow", 15, traits={"lay": {"KN"}, "blk": {(128, 128)}})
    add("wide")
    assert select(traits={"lay": {"KN"}, "blk": [128, 128]}) is select(traits={"lay": {"KN"}, "blk": (128, 128)})
    assert select(traits={"lay": {"KN"}, "blk": [128, 128]}).name == "narrow"
    assert select(traits={"blk": [1, 128]}).name == "wide"


@pytest.mark.parametrize("features", ["paged", ["paged"], {"paged"}, iter(["paged"])])
def test_features_may_be_any_collection_or_one_name(add, select, features):
    add("plain", 15)
    add("paged", features={"paged"})
    assert select(features=features).name == "paged"


def test_an_objective_may_be_a_string(add, select, bf16):
    add("high", 15)
    add("quick", tags={"latency"})
    assert select(objective=" Latency") is select(objective=SelectionObjective.LATENCY)
    assert select(objective="latency").name == "quick"
    assert "Objective: latency" in explain_selection("gemm", "mm", bf16, objective="latency")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"objective": "latncy"}, ValueError, "Did you mean 'latency'"),
        ({"objective": None}, TypeError, "objective must be"),
        ({"platform": "h100"}, TypeError, "builtin_platform"),
        ({"traits": ["a"]}, TypeError, "traits must map"),
        ({"traits": {"a": {}}}, TypeError, "Trait 'a'"),
        ({"features": 3}, TypeError, "a feature must be a string"),
        ({"override": len}, TypeError, "named by a string"),
    ],
)
def test_a_bad_argument_is_named(select, why, arguments, error, message):
    for call in (select, why):
        with pytest.raises(error, match=message):
            call(**arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: select_kernel("gemm", "mm", None), "one FormatSignature"),
        (lambda: register_oracle("gemm", SelectionOracle), "an instance"),
        (lambda: register_oracle("gemm.mm", SelectionOracle()), "whole family"),
        (lambda: set_selection_policy("autotune"), "must be a SelectionPolicy"),
        (lambda: SelectionPolicy(op_strategies={"gemm.mm": "autotune"}), "keyed by"),
        (lambda: SelectionPolicy(default_strategy="fastest"), "heuristic, autotune"),
        (lambda: AutotuneParams(bench_iters=0), "bench_iters"),
        (lambda: kernel_override("gemm", "mm", " ").__enter__(), "must not be empty"),
        (lambda: warmup_selection([("gemm", "mm")]), "Each item"),
    ],
)
def test_a_bad_setting_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_installed_policy_is_a_copy():
    policy = SelectionPolicy(default_objective="latency")
    set_selection_policy(policy)
    policy.op_strategies["gemm", "mm"] = "autotune"
    get_selection_policy().autotune_params.bench_iters = 99
    assert get_selection_policy() == SelectionPolicy(default_objective="latency")


def test_caches_stay_bounded(add, select, bf16):
    add("only")
    for size in range(9000):
        select(traits={"size": size})
    assert len(KernelRegistry.get()._selection_cache) < 9000
    assert len(selector_module._selectors) <= selector_module._MAX_SELECTORS
    selector = Selector("gemm", "mm", bf16)
    for index in range(100):
        with kernel_override("norm", "rms", f"kernel{index}"):
            selector.get()
    assert len(selector._answers) <= selector_module._MAX_SCOPES


def test_a_selector_prepares_only_when_it_has_no_answer(add, bf16):
    calls = []

    def prepare():
        calls.append(1)
        if not KernelRegistry.get().list_kernels():
            add("loaded")

    selector = Selector("gemm", "mm", bf16, prepare=prepare)
    for _ in range(3):
        assert selector.get().name == "loaded"
        with kernel_objective("latency"):
            selector.get()
    assert len(calls) == 2
    KernelRegistry.reset()
    assert selector.get().name == "loaded"


def test_a_selector_follows_its_device(add, bf16):
    add("gpu", 15, capability=NVIDIA)
    add("anywhere")
    selector = Selector("gemm", "mm", bf16, device="cpu")
    assert selector.get().name == "gpu"
    Platform.reset()
    assert selector.get().name == "anywhere"
    with pytest.raises(ValueError, match="not both"):
        Selector("gemm", "mm", bf16, device="cpu", platform=H100)


def test_an_unexpected_kernel_warns_once_on_cached_and_overridden_calls(add, select, warned):
    add("high", 15)
    add("low")
    select(expected_kernel_name="high")
    assert not warned()
    for index in range(3):
        select(expected_kernel_name="low")
        select(expected_kernel_name="high", override="low")
        add(f"other{index}", op="norm.rms")
    cached, overridden = warned()
    assert "selected 'high'" in cached
    assert "selected 'low' (override from the override argument)" in overridden


def test_verbose_logs_each_fresh_selection(add, select, monkeypatch, caplog):
    add("only")
    monkeypatch.setenv("TOKENSPEED_KERNEL_VERBOSE", "1")
    select()
    select()
    assert [(record.levelno, record.getMessage()[:25]) for record in caplog.records] == [
        (logging.INFO, "Selected only for gemm.mm")
    ]


def refusal(select, **request):
    """The error's lines, which must be few and end with where to read the rest."""
    with pytest.raises(NoKernelFoundError) as raised:
        select(**request)
    *lines, last = str(raised.value).splitlines()
    assert "`tskernel explain gemm.mm --verbose`" in last and "explain_selection()" in last
    assert len(lines) <= 6 and len(str(raised.value)) < 1000
    return lines


@pytest.fixture
def crowd(add, fp16):
    """Kernels that are far from any request here: another vendor's, and those of another format."""
    for index in range(40):
        add(f"amd_{index}", 19, capability=AMD)
        add(f"half_{index}", 19, format_signatures={fp16})


def test_the_error_gives_the_nearest_kernels_and_the_explanation_every_one(add, select, why, crowd):
    add("plain")
    first, _, nearest = refusal(select, features={"paged"})
    assert first.startswith("No kernel found for gemm.mm") and "H100" in first and "traits" not in first
    assert nearest == "  - plain: missing features: the kernel lacks paged"
    explanation = why(features={"paged"})
    assert explanation.error.splitlines()[:-1] == refusal(select, features={"paged"})
    for expected in ("amd_39: vendor mismatch", "half_39: format signature mismatch", "plain: missing features"):
        assert str(explanation).count(expected) == 1
    assert "tskernel explain" not in str(explanation)


def test_kernels_that_need_the_same_share_a_line(add, select, crowd):
    add("double", format_signatures={format_signature(y=dense_tensor_format("float64"))})
    assert refusal(select)[2:] == [
        "  - half_0, half_1, half_2 and 37 more: "
        "format signature mismatch: x: storage is torch.bfloat16, needs torch.float16"
    ]


def test_the_error_names_the_refused_traits_and_a_kernel_for_a_later_chip(add, select, crowd):
    add("later", 15, capability=CapabilityRequirement(min_arch_version=ArchVersion(10, 0)))
    for size in range(30):
        add(f"narrow_{size}", traits={"head_dim": {size}})
    first, _, later, narrow, _ = refusal(select, traits={"head_dim": 128, "is_causal": True})
    assert "with traits head_dim=128 on" in first
    assert "later: arch mismatch: needs >= 10.0" in later and "narrow_0: trait mismatch: head_dim=128" in narrow


def test_the_error_for_a_solution_keeps_to_its_kernels_and_names_others_that_fit(add, select, crowd):
    add("plain")
    _, _, nearest, others = refusal(select, solution="amd")
    assert "37 more: vendor mismatch" in nearest and others == "Without the solution, these fit: plain."
    assert "Did you mean 'half'" in refusal(select, solution="hlaf")[1]


def test_the_errors_of_overrides_are_short_too(add, select, crowd):
    for index in range(30):
        add(f"plain_{index}", index % 20)
    first, use = refusal(select, override="plian_3")
    assert "Did you mean 'plain_3'" in first and "(plain_19, plain_18, plain_17 and 27 more)" in use
    _, _, nearest, fix = refusal(select, override="half")
    assert "needs torch.float16" in nearest and fix.endswith("plain_19, plain_18, plain_17 and 27 more.")


def test_a_withdrawal_for_one_solution_holds_for_those_selections_alone(add, select, bf16):
    add("best", 15)
    add("other")
    spec, h100 = KernelRegistry.get().get_by_name("best"), builtin_platform("h100")
    KernelRegistry.get().withdraw(spec, h100, bf16, "it has no record", traits={}, solution="")
    assert [select(**request).name for request in ({}, {"solution": "best"}, {"traits": {"m": 1}})] == [
        "other",
        "best",
        "best",
    ]
    assert not misfits(spec, platform=h100, format_signature=bf16, traits={})


def test_the_error_suggests_near_operators_and_solutions(add, select, bf16):
    add("triton_mm")
    with pytest.raises(NoKernelFoundError, match=r"Did you mean 'gemm\.mm'.*load_builtin_kernels"):
        select_kernel("gem", "mm", bf16)
    with pytest.raises(NoKernelFoundError, match="Did you mean 'triton'"):
        select(solution="trition")


def test_the_explanation_has_a_reason_for_traits_arch_and_features(add, why):
    add("narrow", features={"paged"}, traits={"head_dim": {64}})
    add("old", features={"paged"}, capability=CapabilityRequirement(max_arch_version=ArchVersion(8, 0)))
    add("plain")
    text = str(why(features={"paged"}, traits={"head_dim": 128}))
    for expected in ("0 matched, 3 registered", "narrow: trait mismatch", "old: arch", "plain: missing features"):
        assert text.count(expected) == 1
    assert "[SELECTED]" not in text and "No kernel found" in text


def test_a_tie_goes_to_the_earlier_registration_and_is_reported(add, why):
    add("zulu")
    add("alpha")
    assert why().selected == "zulu"
    assert "zulu ties with alpha, and wins by registration order" in str(why())
    add("best", 11)
    assert not why().notes


def test_the_explanation_converts_to_json(add, bf16):
    add("amd", capability=AMD)
    add("plain")
    traits = {"set": {2, 1}, "list": [1, 2], "type": float}
    data = json.loads(json.dumps(explain("gemm", "mm", bf16, traits=traits, override="plain").to_dict()))
    assert (data["selected"], data["decided_by"]) == ("plain", "override")
    assert data["override"] == {"target": "plain", "source": "the override argument"}
    assert data["traits"] == {"set": [1, 2], "list": [1, 2], "type": str(float)}
    assert data["candidates"][0]["score"] == {"oracle": 10, "objective": 0, "priority": 10}
    assert data["rejected"][0]["misfits"][0]["kind"] == "platform"


def test_warm_up_picks_a_signature_that_can_run_here(add, fp16, select):
    add("amd", 19, capability=AMD, format_signatures={fp16})
    add("plain")
    add("elsewhere", op="norm.rms", capability=AMD)
    warmup_selection()
    (warmed,) = KernelRegistry.get()._selection_cache.values()
    assert warmed.kernel is select()


def test_importing_needs_no_torch_and_reads_no_file(tmp_path):
    code = "import sys, tokenspeed_kernel.selection; assert 'torch' not in sys.modules"
    env = {**os.environ, "TOKENSPEED_KERNEL_OVERRIDES_FILE": str(tmp_path / "missing.yaml")}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
