"""The check before a kernel's first use on an architecture. Without a GPU, the CPU plays an MI300X."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from types import SimpleNamespace

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import blank_result, case_misfits, definition_of
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.numerics.harness import first_use
from tokenspeed_kernel.numerics.harness.results import Fault, Status
from tokenspeed_kernel.numerics.runners import SkipCase
from tokenspeed_kernel.ops.gemm.formats import dense, mm_traits
from tokenspeed_kernel.ops.moe.plan import kernel_on
from tokenspeed_kernel.platform import TARGETS, Platform, builtin_platform, platform_for_device
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.profiling import shape_capture
from tokenspeed_kernel.registry import KernelRegistry, misfits, register_kernel
from tokenspeed_kernel.selection import NoKernelFoundError, explain, select_kernel, selector
from tokenspeed_kernel.selection import first_use as gate

BF16, SIZES = dense(torch.bfloat16), (5, 24, 40)
UNPROVEN = {"evidence": {"gfx950": "compiled"}}


class Bench:
    def __init__(self, device):
        self.device, self.calls, self.target = device, [], platform_for_device(device).target

    def plant(self, name, priority, spoil=lambda result, **call: result, **declared):
        def impl(A, B, A_scales, B_scales, out_dtype, *, alpha=None, block_size=None):
            self.calls.append((name, "real" if (len(A), *B.shape) == SIZES else "check"))
            product = A.float() @ B.float().T
            return spoil((product if alpha is None else product * alpha).to(out_dtype), alpha=alpha)

        declared = {"signatures": [BF16, dense(torch.float16)], "priority": priority, **UNPROVEN, **declared}
        register_kernel("gemm", "mm", name=name, solution="planted", **declared)(impl)

    def mm(self, dtype=torch.bfloat16, **options):
        """The name of the kernel that ran."""
        M, N, K = SIZES
        tk.mm(*(torch.ones(rows, K, dtype=dtype, device=self.device) for rows in (M, N)), **options)
        return self.calls[-1][0]

    def checks(self, name):
        return self.calls.count((name, "check"))


@pytest.fixture
def bench(planting, device, monkeypatch):
    if device.type == "cpu":
        Platform.override(builtin_platform("mi300x"))
        monkeypatch.setattr(first_use, "real_device", lambda platform, named: device)
        monkeypatch.setattr(first_use, "_MOST_BYTES", 1 << 18)
    yield Bench(device)
    Platform.reset()


def scaled(result, **call):
    return result * 1.25


def raising(error):
    def spoil(result, **call):
        raise error

    return spoil


def test_a_right_kernel_is_checked_once_and_before_it_runs(bench, caplog):
    bench.plant("new", 19)
    assert bench.mm() == bench.mm() == "new"
    assert bench.calls == [("new", "check")] * 2 + [("new", "real")] * 2
    KernelRegistry.get().clear_cache()
    assert (bench.mm(), bench.checks("new"), caplog.text) == ("new", 2, "")


@pytest.mark.parametrize(
    ("spoil", "reason"), [(scaled, "outside their bound"), (raising(RuntimeError("no code object")), "no code object")]
)
def test_a_wrong_kernel_falls_back_with_one_warning(bench, caplog, spoil, reason):
    bench.plant("wrong", 19, spoil)
    bench.plant("next", 18)
    assert bench.mm() == bench.mm() == "next"
    assert ("wrong", "real") not in bench.calls
    (warning,) = caplog.messages
    assert warning.startswith("wrong is withdrawn") and reason in warning and "tskernel verify wrong" in warning
    (rejection,) = (each for each in explain("gemm", "mm", BF16).rejected if each.name == "wrong")
    assert rejection.misfits[0].kind == "withdrawn" and reason in rejection.misfits[0].message
    assert explain("gemm", "mm", BF16, platform=builtin_platform("b200")).selected == "wrong"
    assert explain("gemm", "mm", BF16, override="wrong").selected == "wrong"


def test_each_signature_and_each_option_gets_its_own_check(bench):
    bench.plant("no_fp16", 19, lambda result, alpha: result * 2 if result.dtype == torch.float16 else result)
    bench.plant("no_alpha", 18, lambda result, alpha: result if alpha is None else result * 2)
    bench.plant("right", 17)
    assert (bench.mm(), bench.mm(torch.float16)) == ("no_fp16", "no_alpha")
    assert (bench.mm(torch.float16, alpha=0.5), bench.mm()) == ("right", "no_fp16")


def test_a_shipped_launch_is_checked_too(bench, monkeypatch, caplog):
    def impl(A, B, A_scales, B_scales, out_dtype, *, config=None, **options):
        return (A.float() @ B.float().T * (2 if config else 1)).to(out_dtype)

    register_kernel("gemm", "mm", name="tuned", solution="planted", signatures=BF16, priority=19, **UNPROVEN)(impl)
    case = Case({"M": 2, "N": 16, "K": 32}, name="launched wide", config={"wide": True})
    monkeypatch.setattr(first_use, "launch_cases", lambda *_: [case])
    decision = explain("gemm", "mm", BF16, override="tuned")
    spec, tuned = decision.candidates[0].spec, attrs.evolve(decision.candidates[0], config=case.config)
    assert first_use.check_first_use(spec, decision, None).wrong is None
    assert "launched wide" in first_use.check_first_use(spec, attrs.evolve(decision, candidates=(tuned,)), None).wrong


def test_a_kernel_that_is_registered_again_gets_a_new_check(bench):
    bench.plant("mended", 19, scaled)
    bench.plant("next", 18)
    assert bench.mm() == "next"
    with pytest.warns(UserWarning, match="already registered"):
        bench.plant("mended", 19)
    assert bench.mm() == "mended"


def test_with_no_other_kernel_the_error_gives_the_reason(bench):
    bench.plant("wrong", 19, scaled)
    with pytest.raises(NoKernelFoundError, match=r"wrong: withdrawn: it failed the check"):
        bench.mm(override="planted")


def test_only_a_run_on_this_architecture_spares_the_check(bench):
    elsewhere = {"sm_75": "ran", bench.target: ["compiled", "interpreted", "call-checked"]}
    bench.plant("unproven", 19, scaled, evidence=elsewhere)
    bench.plant("proven", 18, evidence={bench.target: "ran"})
    assert (bench.mm(), bench.checks("proven")) == ("proven", 0)


def test_without_evidence_a_plugins_kernel_is_checked_and_the_programs_own_is_not(bench, monkeypatch):
    bench.plant("stub", 18, scaled, evidence=None)
    register = partial(bench.plant, "acme", 19, scaled, evidence=None)
    plugin = SimpleNamespace(name="acme", value="acme:register", dist=None, load=lambda: register)
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [plugin])
    assert [each.kernel_names for each in discover_plugins()] == [("acme",)]
    assert (bench.mm(), bench.checks("acme"), bench.checks("stub")) == ("stub", 1, 0)


def test_a_named_kernel_an_explanation_and_the_switch_run_no_check(bench, monkeypatch):
    bench.plant("wrong", 19, scaled)
    assert explain("gemm", "mm", BF16).selected == bench.mm(override="wrong") == "wrong"
    monkeypatch.setenv("TOKENSPEED_KERNEL_FIRST_USE_CHECK", "0")
    assert (bench.mm(), bench.checks("wrong")) == ("wrong", 0)


def test_nothing_is_checked_for_a_simulated_gpu_or_without_numerics(planting, monkeypatch, caplog):
    register_kernel("gemm", "mm", name="idle", solution="planted", signatures=BF16, priority=19, **UNPROVEN)(
        pytest.fail
    )
    assert select_kernel("gemm", "mm", BF16, platform=builtin_platform("mi355x")).name == "idle"
    monkeypatch.setattr(gate, "_checker", lambda: None)
    assert select_kernel("gemm", "mm", BF16, solution="planted").name == "idle" and not caplog.text


@contextlib.contextmanager
def capturing(device):
    if device.type == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
        return
    with pytest.MonkeyPatch.context() as patch:
        for module in first_use, selector:
            patch.setattr(module, "is_capturing", lambda: True)
        yield


def test_a_graph_captures_a_proven_kernel_until_an_eager_call_has_checked_the_best(bench, caplog):
    bench.plant("wrong", 19, scaled)
    bench.plant("new", 18)
    bench.plant("proven", 17, evidence={bench.target: "ran"})
    bench.mm(override="proven")
    with capturing(bench.device):
        assert bench.mm() == bench.mm() == "proven"
    (warning,) = caplog.messages
    assert "captured with proven, as wrong is not checked yet" in warning
    assert (bench.checks("wrong"), bench.mm()) == (0, "new")


def test_without_a_proven_kernel_a_capture_asks_for_an_eager_call(bench):
    bench.plant("new", 19)
    with capturing(bench.device), pytest.raises(NoKernelFoundError, match="Make this call once before capturing"):
        bench.mm(override="planted")
    assert not bench.calls and bench.mm(override="planted") == "new"
    KernelRegistry.get().invalidate("gemm")
    with capturing(bench.device):
        assert bench.mm(override="planted") == "new"


@pytest.fixture
def checks(planting, monkeypatch, tmp_path):
    """Stands in for the checks of built-in kernels: `checks.spoil[solution]` changes the result. Each is logged."""
    checks = SimpleNamespace(log=[], spoil={})

    def check(where, spec, signature, case, **_):
        checks.log.append((where, spec.solution))
        changes = checks.spoil.get(where) or checks.spoil.get(spec.solution, {})
        return attrs.evolve(blank_result(spec, signature, case), **{"status": Status.PASSED} | changes)

    monkeypatch.setenv("TOKENSPEED_KERNEL_RECORD_FILE", str(tmp_path / "verified.json"))
    monkeypatch.setattr(first_use, "real_device", lambda platform, named: torch.device("cpu"))
    monkeypatch.setattr(first_use, "check_kernel", partial(check, "here"))
    monkeypatch.setattr(first_use.Checker, "check", staticmethod(partial(check, "child")))
    yield checks
    Platform.reset()


WRONG = {"status": Status.FAILED, "reason": "off", "fault": Fault("wrong", "off")}
NOT_CHECKED = {"status": Status.ERROR, "reason": "no room"}


def vendors_choice(vendor):
    Platform.override(builtin_platform({"aiter": "mi300x", "flashinfer": "h100"}[vendor]))
    if vendor == "flashinfer":
        return tk.moe_plan("unquant", activation="silu")["solution"]
    return select_kernel("gemm", "mm", BF16, traits=mm_traits(64, 256, 256, torch.bfloat16)).spec.solution


@pytest.mark.parametrize("vendor", ["aiter", "flashinfer"])
@pytest.mark.parametrize("outcome", [{}, WRONG, NOT_CHECKED], ids=["passed", "wrong", "not checked"])
def test_a_wrapper_that_has_never_run_is_chosen_only_once_its_check_has_passed(checks, caplog, vendor, outcome):
    checks.spoil[vendor] = outcome
    assert (vendors_choice(vendor) == vendor) == (not outcome)
    assert checks.log[0] == ("here", vendor) and len(caplog.messages) == bool(outcome)


@pytest.mark.parametrize("outcome", [{}, WRONG], ids=["passed", "wrong"])
def test_during_capture_a_child_checks_a_built_in_kernel(checks, outcome):
    checks.spoil["aiter"] = outcome
    with capturing(torch.device("cpu")):
        assert (vendors_choice("aiter") == "aiter") == (not outcome)
    assert {where for where, _ in checks.log} == {"child"}


def test_what_no_child_can_check_is_not_captured_until_an_eager_call_has_checked_it(checks):
    checks.spoil["child"] = NOT_CHECKED
    with capturing(torch.device("cpu")), pytest.raises(NoKernelFoundError, match="once before capturing"):
        vendors_choice("aiter")
    assert vendors_choice("aiter") == "aiter" and checks.log[-1] == ("here", "aiter")
    with capturing(torch.device("cpu")):
        assert vendors_choice("aiter") == "aiter"


def test_without_numerics_a_kernel_with_no_record_gives_way_to_one_that_has_run(bench, monkeypatch):
    monkeypatch.setattr(gate, "_checker", lambda: None)
    monkeypatch.setattr(gate, "_real_targets", lambda: {bench.target})
    bench.plant("new", 19)
    assert bench.mm(override="planted") == "new"
    bench.plant("proven", 18, evidence={bench.target: "ran"})
    assert bench.mm(override="planted") == "proven"


@pytest.mark.parametrize(("chip", "vendor"), [("mi300x", "aiter"), ("mi355x", "aiter"), ("b200", "flashinfer")])
def test_without_numerics_a_wrapper_gives_way_to_portable_kernels_unless_asked_for(checks, monkeypatch, chip, vendor):
    def choice(**options):
        if vendor == "flashinfer":
            return tk.moe_plan("unquant", activation="silu", **options)["solution"]
        return select_kernel(
            "gemm", "mm", BF16, traits=mm_traits(64, 256, 256, torch.bfloat16), **options
        ).spec.solution

    monkeypatch.setattr(gate, "_checker", lambda: None)
    monkeypatch.setattr(gate, "_real_targets", lambda: {"sm_90"})
    Platform.override(platform := builtin_platform(chip))
    assert choice() == vendor  # The chip is only simulated.
    monkeypatch.setattr(gate, "_real_targets", lambda: {platform.target})
    Platform.override(platform)
    for _ in range(2):
        assert choice() == ("torch" if vendor == "aiter" else "triton")
        assert choice(solution=vendor) == vendor


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_after_a_check_without_enough_memory_a_kernel_runs_only_for_want_of_a_proven_one(bench, caplog, error):
    def spoil(result, **call):
        return result if result.shape == SIZES[:2] else raising(error)(result)

    bench.plant("large", 19, spoil)
    assert bench.mm(override="planted") == "large"
    assert "used unchecked" in caplog.text and str(error) in caplog.text
    bench.plant("next", 18)
    assert bench.mm(override="planted") == "next"


def test_the_callers_modes_and_random_state_are_kept_apart(bench, caplog):
    bench.plant("new", 19)
    state, dtype = torch.get_rng_state(), torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast(bench.device.type, torch.float16), torch.device("meta"):
            assert select_kernel("gemm", "mm", BF16).name == "new"
    finally:
        torch.set_default_dtype(dtype)
    assert bench.checks("new") and not caplog.text and torch.equal(torch.get_rng_state(), state)


def test_torchs_product_stays_when_the_user_allows_tf32(bench, request, caplog):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    declared = {"signatures": dense(torch.float32), "priority": 19, **UNPROVEN}
    register_kernel("gemm", "mm", name="tf32", solution="torch", **declared)(scaled)
    assert select_kernel("gemm", "mm", dense(torch.float32)).name == "tf32" and not caplog.text


def test_cases_that_cannot_be_checked_give_way_to_others(bench, caplog):
    def only_with_alpha(result, alpha):
        return raising(SkipCase("refused"))(result) if alpha is None else scaled(result)

    bench.plant("picky", 19, only_with_alpha, weight_preprocessor=print)
    bench.plant("next", 18)
    assert select_kernel("gemm", "mm", BF16).name == "next"
    assert "picky is withdrawn" in caplog.text


def test_no_thread_runs_the_kernel_while_another_checks_it(bench):
    started = threading.Event()
    bench.plant("wrong", 19, lambda result, **call: started.set() or scaled(result))
    bench.plant("next", 18)
    with ThreadPoolExecutor(2) as pool:
        for call in pool.submit(bench.mm), pool.submit(lambda: started.wait(60) and bench.mm()):
            call.result()
    assert bench.calls.count(("next", "real")) == 2 and bench.checks("wrong") == 1


def like_the_reference(reference, name, priority, run):
    registry = KernelRegistry.get()
    spec = attrs.evolve(registry.get_by_name(reference), name=name, solution="planted", priority=priority, **UNPROVEN)
    registry.register(spec, partial(run, registry.get_impl(reference)))


def test_an_expert_layer_is_checked_when_it_is_planned_and_earlier_plans_stand(bench, monkeypatch, caplog):
    def no_bias(impl, **call):
        return impl(**call) * (1 if getattr(call["w"], "w2_weight_bias", None) is None else 1.25)

    like_the_reference("torch_moe_apply", "no_bias", 19, no_bias)
    like_the_reference("torch_moe_apply", "next", 18, lambda impl, **call: impl(**call))
    registry = KernelRegistry.get()
    small = {"tokens": 5, "num_experts": 4, "top_k": 2, "hidden_size": 64, "intermediate_size": 32}
    op = attrs.evolve(
        definition_of(registry.get_by_name("next")), standard_shapes=lambda _: [small, small | {"tokens": 9}]
    )
    monkeypatch.setattr(first_use, "definition_of", lambda _: op)
    earlier = tk.moe_plan("mxfp4")
    assert earlier["apply_kernel_name"] == "no_bias" and not caplog.text
    assert tk.moe_plan("mxfp4", with_bias=True)["apply_kernel_name"] == "next"
    assert "no_bias is withdrawn" in caplog.text
    assert kernel_on("test", earlier, bench.device)[0].name == "no_bias"


def test_an_attention_kernel_is_checked_with_the_calls_window_cap_and_heads(bench, tmp_path):
    def decode(head_dim=64, **options):
        q, cache = (torch.zeros(*shape, head_dim, device=bench.device).bfloat16() for shape in [(1, 6), (1, 16, 2)])
        paging = (torch.tensor(values, dtype=torch.int32, device=bench.device) for values in ([[0]], [9]))
        with shape_capture(path := tmp_path / "shapes.json"):
            tk.mha_decode_with_kvcache(q, cache, cache, *paging, 16, 1, **options)
        (record,) = json.loads(path.read_text())
        return record["kernel_name"]

    faults = {
        "no_window": lambda call: {"window_left": -1},
        "no_cap": lambda call: {"logit_cap": 0.0},
        "no_ratio_of_3": lambda call: {"q": call["q"] * 0} if call["q"].shape[1:] == (6, 40) else {},
        "right": lambda call: {},
    }
    for priority, (name, fault) in zip(range(19, 0, -1), faults.items(), strict=False):
        like_the_reference(
            "torch_mha_decode", name, priority, lambda impl, fault=fault, **call: impl(**call | fault(call))
        )
    assert [decode(), decode(window_left=4095), decode(logit_cap=5.0), decode(40)] == list(faults)


@pytest.mark.parametrize("target", TARGETS)
def test_every_unproven_kernel_has_cases_to_be_checked_on(planting, target):
    platform = builtin_platform(target)
    for spec in KernelRegistry.get().list_kernels():
        needs_ranks = spec.traits.get("supports_all_to_all_ep") == {True}
        if spec.solution == "reference" or spec.has_run_on(platform) or misfits(spec, platform=platform) or needs_ranks:
            continue
        signature = min(spec.format_signatures, key=str)
        traits = {name: min(values, key=repr) for name, values in spec.traits.items() if len(values) == 1}
        decision = SimpleNamespace(format_signature=signature, platform=platform, shape=None, traits=traits)
        cases = list(islice(first_use.cases_for(spec, decision), 1))
        assert cases and not any(case_misfits(spec, signature, case, platform) for case in cases), spec.name
