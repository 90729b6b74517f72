"""Stored and shipped measurements: when they decide, and when they are ignored."""

import functools
import json

import attrs
import pytest

from tokenspeed_kernel.platform import CapabilityRequirement, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection import (
    NoKernelFoundError,
    SelectionPolicy,
    Selector,
    ShapeClass,
    Trial,
    TuningFile,
    autotune_frozen,
    fingerprint,
    freeze_autotuning,
    load_tuning_file,
    record_measurement,
    set_selection_policy,
    set_tuner,
    timed_choice,
    tuning_lookup,
    tuning_request,
    tuning_store,
    unfreeze_autotuning,
)

WIDE = {"tile": 128}


def shape(M, N=1024, **options):
    return ShapeClass({"M": M}, {"N": N}, options)


@pytest.fixture(autouse=True)
def kernels(add, tuning_file):
    add("first", 15)
    add("second", 10, launch_configs=lambda signature, call, platform: [WIDE] if call["N"] >= 1024 else [])


@pytest.fixture
def store(why):
    """Stores trials for a class, as a tuner would. Times are by keyword, and `wide` is for the other launch."""

    def record(found, *others, objective="default", wide=None, **times):
        trials = [Trial(name, time_us=time) for name, time in times.items()]
        trials += [Trial("second", WIDE, time_us=wide)] if wide else []
        record_measurement(tuning_request(why(shape=found, objective=objective)), [*trials, *others])
        KernelRegistry.get().clear_cache()

    return record


@pytest.fixture
def versions(monkeypatch):
    def install(**found):
        for module in fingerprint, tuning_lookup:
            monkeypatch.setattr(module, "library_versions", lambda: found)
        KernelRegistry.get().clear_cache()

    return install


@pytest.fixture
def autotune():
    """AUTOTUNE with a tuner that stores its times, and prefers the last candidate. Returns its requests."""
    requests = []

    class Storing:
        def measure(self, request):
            requests.append(request)
            record_measurement(request, [Trial(s.name, time_us=9.0 - i) for i, s in enumerate(request.candidates)])

    set_selection_policy(SelectionPolicy("autotune"))
    set_tuner(Storing())
    return requests


def test_a_stored_measurement_decides_for_its_class_and_says_so(store, select, why, tuning_file):
    store(shape(16), first=3.0, second=2.0, wide=1.5)
    load_tuning_file()
    kernel, decision = select(shape=shape(9)), why(shape=shape(9))
    assert (kernel.name, kernel.config, kernel.impl.keywords) == ("second", WIDE, {"config": WIDE})
    assert (decision.decided_by, decision.evidence.origin) == ("measurement", str(tuning_file))
    assert all(text in str(decision) for text in ("M=9..16 N=1024", "1.50 us  second [tile=128]", "3.00 us  first"))
    assert json.loads(json.dumps(decision.to_dict()))["evidence"]["trials"][0]["config"] == WIDE


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (shape(32), ("second", WIDE)),
        (shape(16, N=512), ("second", None)),  # where the kernel does not offer that launch
        (shape(64), ("first", None)),
        (shape(16, N=1 << 16), ("first", None)),
        (shape(16, causal=True), ("first", None)),
    ],
)
def test_a_measurement_reaches_only_its_neighbours(store, select, other, expected):
    store(shape(16), first=3.0, second=2.0, wide=1.5)
    assert (select(shape=other).name, select(shape=other).config) == expected


def test_the_user_s_own_word_outranks_a_measurement(store, select, add, favour):
    store(shape(16), first=3.0, second=2.0, wide=1.5)
    chosen = functools.partial(select, shape=shape(16))
    assert (chosen(override="first").name, chosen(override="second").config) == ("first", None)
    favour("first")
    assert chosen().name == "first"
    favour("neither")
    add("weak", 1)
    assert chosen().name == "second"
    add("plugin", 19)
    assert chosen().name == "plugin"


def test_the_policy_can_leave_it_to_the_ranking(store, select):
    store(shape(16), first=3.0, second=2.0)
    set_selection_policy(SelectionPolicy(use_measurements=False))
    assert select(shape=shape(16)).name == "first"


RAISED = Trial("first", status="failed", reason="it raised OSError")
WRONG = Trial("first", status="failed", reason="off by one")


def test_what_raised_is_set_aside_with_its_reason(store, select, why, warned):
    store(shape(16), RAISED, second=2.0)
    store(shape(512), attrs.evolve(RAISED, kernel="second"), first=3.0, wide=1.0)
    assert (select(shape=shape(16)).name, select(shape=shape(512)).name) == ("second", "first")
    assert "first is set aside: it raised OSError" in str(why(shape=shape(16)))
    assert not warned()
    assert select(shape=shape(16), solution="first").name == "first"
    assert "it raised OSError" in warned()[0]


def test_wrong_values_put_a_kernel_out_for_the_format_until_its_source_changes(
    store, select, why, warned, versions, favour
):
    versions(torch="2.11", flashinfer="0.6")
    store(shape(1), first=1.0, second=2.0)
    store(shape(16), WRONG, second=2.0)
    others = shape(1), shape(4096), shape(4, N=8), shape(16, causal=True), None
    for change in (
        load_tuning_file,
        lambda: store(shape(16), Trial("first", status="skipped", reason="no memory"), second=2.0),
        lambda: versions(torch="2.11", flashinfer="0.7"),
        lambda: set_selection_policy(SelectionPolicy(use_measurements=False)),
        lambda: favour("first"),
    ):
        change()
        assert {select(shape=each).name for each in others} == {"second"}
    assert [select(platform=builtin_platform(name)).name for name in ("h200", "b200")] == ["second", "first"]
    assert ["off by one" in warning for warning in warned() if "stale" not in warning] == [True]
    assert "first is set aside: off by one" in str(why())
    registry = KernelRegistry.get()
    with pytest.warns(UserWarning, match="replaces"):
        registry.register(registry.get_by_name("first"), len)
    assert select(shape=shape(16)).name == "first"


def test_a_wrong_kernel_loses_the_shapes_and_plans_that_it_had(select, why, warned, bf16):
    earlier, plan = (Selector("gemm", "mm", bf16, shape=shape(1), kernel=name) for name in (None, "first"))
    assert earlier.get().name == plan.get().name == "first"
    record_measurement(tuning_request(why(shape=shape(4096))), [WRONG])
    assert earlier.get().name == "second"
    with pytest.raises(NoKernelFoundError, match="first: off by one\nMake the plan again") as raised:
        plan.get()
    assert len(lines := str(raised.value).splitlines()) == 4 and "`tskernel explain gemm.mm --verbose`" in lines[-1]
    assert select(override="first").name == "first" and "an override names it" in warned()[-1]


def test_a_wrong_launch_is_out_for_every_shape(store, select):
    store(shape(1), first=3.0, second=2.0, wide=1.5)
    store(shape(4096), Trial("second", WIDE, "failed", reason="off by one"), first=3.0, second=2.0)
    assert (select(shape=shape(1)).name, select(shape=shape(1)).config) == ("second", None)
    store(shape(4096), first=3.0, second=2.0, wide=1.5)  # as `tune --force` after a repair that no digest sees
    assert select(shape=shape(1)).config == WIDE


def test_an_exception_holds_at_other_batch_sizes_and_outlives_its_rivals_code(store, select):
    store(shape(16), RAISED, second=2.0)
    store(shape(1), first=1.0, second=2.0)
    assert [select(shape=each).name for each in (shape(1), shape(4096), shape(4096, N=8))] == [
        "first",
        "second",
        "first",
    ]
    registry = KernelRegistry.get()
    with pytest.warns(UserWarning, match="replaces"):
        registry.register(registry.get_by_name("second"), len)
    assert select(shape=shape(16)).name == "second"


def test_a_measurement_is_stale_on_another_device_library_or_source(store, select, versions, bf16):
    versions(torch="2.11", triton="3.6")
    store(shape(16), first=3.0, second=2.0)
    chosen = functools.partial(select, shape=shape(16))
    assert chosen(platform=builtin_platform("h200")).name == "first"
    assert chosen(platform=attrs.evolve(builtin_platform("h100"), sm_count=60)).name == "first"
    versions(torch="2.11", triton="3.7")
    assert chosen().name == "first"
    versions(torch="2.11", triton="3.6", flashinfer="0.6")
    assert chosen().name == "second"
    registry = KernelRegistry.get()
    with pytest.warns(UserWarning, match="replaces"):
        registry.register(registry.get_by_name("second"), len)
    assert chosen().name == "first"


def test_a_stale_measurement_is_reported_once_and_only_to_its_own_calls(store, select, versions, warned):
    versions(triton="3.6")
    store(shape(16), first=3.0, second=2.0)
    select(shape=shape(16))
    versions(triton="3.7")
    select(shape=shape(16, N=8))
    select(shape=shape(16), platform=builtin_platform("h200"))
    assert not warned()
    for _ in range(2):
        KernelRegistry.get().clear_cache()
        select(shape=shape(16))
    assert [("stale" in warning, "tskernel tune" in warning) for warning in warned()] == [(True, True)]


def test_a_measurement_that_was_made_again_is_not_reported(store, select, versions, warned, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tuning_lookup, "warn_once", lambda message, key: None)
        for version in "3.6", "3.7":
            versions(triton=version)
            store(shape(16), first=3.0, second=2.0)
    assert select(shape=shape(16)).name == "second" and not warned()


def test_shipped_defaults_serve_an_architecture_and_yield_to_the_user_s(
    store, select, add, tuning_file, monkeypatch, versions, bf16
):
    KernelRegistry.get()._unregister("second")
    add("second", capability=CapabilityRequirement(required_features={"lib:triton"}), launch_configs=lambda *_: [WIDE])
    versions(triton="3.6")
    store(shape(16), first=3.0, second=2.0, wide=1.5)
    defaults = tuning_store._index(TuningFile(tuning_file).read().values())
    monkeypatch.setattr(tuning_lookup, "shipped", lambda: defaults)
    tuning_file.unlink()
    load_tuning_file()

    def chosen(name="h200", **changes):
        kernel = select(shape=shape(16), platform=attrs.evolve(builtin_platform(name), **changes))
        return kernel.name, kernel.config

    assert [chosen(), chosen(sm_count=114), chosen("b200")] == [("second", WIDE), ("second", None), ("first", None)]
    assert select().name == "first"
    versions(triton="3.7")
    assert chosen() == ("second", WIDE)
    # No check before first use sees the launch of a kernel that a plan has chosen.
    plan = {"shape": shape(16), "kernel": "second", "platform": builtin_platform("h200")}
    assert Selector("gemm", "mm", bf16, **plan).get().config is None
    monkeypatch.setattr(tuning_lookup, "is_verified", lambda *_: True)
    KernelRegistry.get().clear_cache()
    assert Selector("gemm", "mm", bf16, **plan).get().config == WIDE
    store(shape(16), first=1.0, second=2.0)
    assert chosen("h100") == ("first", None)


def test_a_request_without_a_shape_goes_by_the_mean_and_a_plan_keeps_its_kernel(store, select, bf16, monkeypatch):
    store(shape(1, layer="a"), first=1.0, second=1.5, wide=1.2)
    store(shape(512, layer="a"), first=400.0, second=100.0)
    assert [select(traits={"layer": layer}).name for layer in "ab"] == ["second", "first"]
    monkeypatch.setenv("TOKENSPEED_KERNEL_OVERRIDE_GEMM_MM", "first")
    planned = Selector("gemm", "mm", bf16, shape=shape(1, layer="a"), kernel="second").get()
    assert (planned.name, planned.config) == ("second", WIDE)


def test_autotune_measures_a_class_once_and_again_for_a_new_kernel(autotune, select, add):
    assert {select(shape=shape(M), traits={"m": M}).name for M in (9, 12, 16)} == {"second"}
    load_tuning_file()
    assert (select(shape=shape(16)).name, len(autotune)) == ("second", 1)
    add("third", 1)
    assert (select(shape=shape(16)).name, len(autotune)) == ("third", 2)


def test_nothing_is_timed_or_stored_while_frozen(autotune, select, why, tuning_file):
    freeze_autotuning()
    assert autotune_frozen() and select(shape=shape(16)).name == "first"
    assert "tuning is frozen, so the ranking decided" in str(why(shape=shape(16)))
    assert not autotune and not tuning_file.exists()
    unfreeze_autotuning()
    assert select(shape=shape(16)).name == "second"


def test_a_shape_first_seen_during_capture_is_tuned_afterwards(autotune, bf16, tuning_file, monkeypatch):
    selector = Selector("gemm", "mm", bf16, shape=shape(16))
    with monkeypatch.context() as capture:
        capture.setattr(timed_choice, "is_capturing", lambda: True)
        assert (selector.get().name, autotune, tuning_file.exists()) == ("first", [], False)
    assert selector.get().name == "second"


@pytest.fixture
def exact(add):
    add("exact_high", 5, tags={"determinism"})
    add("exact_low", 4, tags={"determinism"}, launch_configs=lambda *_: [WIDE])


def test_under_determinism_one_kernel_and_its_own_launch_serve_every_batch(exact, store, select):
    store(shape(1), first=0.1, second=1.0, exact_high=2.0, exact_low=3.0)
    store(shape(64), Trial("exact_low", WIDE, time_us=1.0), first=0.1, second=1.0, exact_high=3.0, exact_low=2.0)
    kernels = [select(shape=shape(M), objective="determinism") for M in (1, 64, 4096)]
    assert {(kernel.name, kernel.config) for kernel in kernels} == {("exact_low", None)}


def test_under_determinism_an_answer_given_during_capture_stands(exact, autotune, select, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(timed_choice, "is_capturing", lambda: True)
        captured = select(shape=shape(8), objective="determinism")
    assert select(shape=shape(512), objective="determinism").name == captured.name == "exact_high"
    assert select(shape=shape(512, N=64), objective="determinism").name == "exact_low"
    assert [request.launch_configs(request.candidates[1]) for request in autotune] == [[]]


def test_a_shape_must_be_a_class(select):
    with pytest.raises(TypeError, match="ShapeClass"):
        select(shape={"M": 1})
    with pytest.raises(TypeError, match="integers"):
        ShapeClass({"M": 1.5})
