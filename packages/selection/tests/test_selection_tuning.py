"""The AUTOTUNE strategy, and what keeps the determinism objective honest."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.selection import AutotuneParams, SelectionPolicy, set_selection_policy, set_tuner


@pytest.fixture
def kernels(add):
    add("racy", 15)
    add("exact_high", 9, tags={"determinism"})
    add("exact_low", 8, tags={"determinism"})
    add("amd", 19, capability=CapabilityRequirement(vendors={"amd"}))


@pytest.fixture
def tune():
    """Turns AUTOTUNE on with a tuner that answers with a function, and returns the requests that it gets."""

    class Recording:
        def __init__(self, answer):
            self.answer, self.requests = answer, []

        def measure(self, request):
            self.requests.append(request)
            return self.answer()

    def install(answer):
        set_selection_policy(SelectionPolicy("autotune", autotune_params=AutotuneParams(bench_iters=7)))
        tuner = Recording(answer)
        set_tuner(answer and tuner)
        return tuner.requests

    return install


def test_the_fastest_candidate_wins_and_is_timed_once(kernels, tune, select, why):
    requests = tune(lambda: {"racy": 3.0, "exact_high": 2.0, "exact_low": 1.5, "amd": 0.1})
    assert select(traits={"m": 1}).name == "exact_low"
    explanation = why(traits={"m": 1})
    assert (explanation.selected, explanation.decided_by) == ("exact_low", "tuner")
    assert "1.50 us  [SELECTED]" in str(explanation)
    (request,) = requests
    assert [spec.name for spec in request.candidates] == ["racy", "exact_high", "exact_low"]
    assert (request.traits, request.params.bench_iters) == ({"m": 1}, 7)


@pytest.mark.parametrize("objective", ["determinism", "debug"])
def test_the_tuner_cannot_trade_determinism_for_speed(kernels, tune, select, favour, warned, objective):
    requests = tune(lambda: {"racy": 0.1, "exact_high": 2.0, "exact_low": 1.0})
    favour("racy")
    assert select(objective=objective).name == "exact_low"
    assert [spec.name for spec in requests[0].candidates] == ["exact_high", "exact_low"]
    assert not warned()


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (None, "no tuner is installed"),
        (lambda: None, "could time no candidate"),
        (lambda: {"racy": 1.0, "exact_low": float("nan"), "exact_high": -1}, "could time no candidate"),
        (lambda: 1 / 0, "failed with ZeroDivisionError"),
    ],
)
def test_without_times_the_ranking_decides_and_keeps_the_objective(kernels, tune, select, why, answer, reason):
    requests = tune(answer)
    assert select(objective="determinism") is select(objective="determinism")
    explanation = why(objective="determinism")
    assert (explanation.selected, explanation.decided_by) == ("exact_high", "ranking")
    assert reason in str(explanation)
    assert len(requests) == (answer is not None)


def test_a_failing_tuner_warns_once(kernels, tune, select, warned):
    tune(lambda: 1 / 0)
    for size in range(3):
        select(traits={"m": size})
    assert len(warned()) == 1


def test_a_named_kernel_is_not_tuned_but_a_solution_is(kernels, tune, select):
    requests = tune(lambda: {"racy": 0.1, "exact_high": 2.0, "exact_low": 1.0})
    assert select(override="exact_high").name == "exact_high"
    assert not requests
    assert select(override="exact").name == "exact_low"


def test_only_operators_under_autotune_are_tuned(kernels, tune, select):
    requests = tune(lambda: {"exact_low": 1.0})
    set_selection_policy(SelectionPolicy("autotune", {("gemm", "mm"): "heuristic"}))
    assert (select().name, requests) == ("racy", [])


def test_a_tuner_may_itself_select(kernels, tune, select):
    inner = []
    tune(lambda: inner.append(select().name) or {"exact_low": 1.0})
    assert (select().name, select().name, inner) == ("exact_low", "exact_low", ["racy"])


def test_threads_that_tune_at_once_agree(kernels, tune, select):
    both_timing, answers = threading.Barrier(2, timeout=60), [{"racy": 1.0}, {"exact_low": 1.0}]
    tune(lambda: answers[both_timing.wait()])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.submit(select), pool.submit(select)
    assert first.result() is second.result() is select()


def test_set_tuner_checks_its_argument():
    with pytest.raises(TypeError, match="measure"):
        set_tuner(len)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "the gemm oracle scores it above exact_high, exact_low"),
        ({"override": "racy"}, "the override 'racy' (from the override argument)"),
        ({"solution": "racy"}, "no kernel of solution 'racy' that fits"),
    ],
)
def test_a_winner_without_the_determinism_tag_warns_once(kernels, select, why, favour, warned, arguments, cause):
    favour("racy")
    for size in range(3):
        assert select(objective="determinism", traits={"m": size}, **arguments).name == "racy"
    (warning,) = warned()
    assert cause in warning
    assert warning in why(objective="determinism", **arguments).notes


def test_with_no_deterministic_kernel_nothing_is_timed(add, tune, select, warned):
    add("high", 15)
    add("low")
    requests = tune(lambda: {"low": 1.0})
    assert (select(objective="determinism").name, requests) == ("high", [])
    assert "no kernel that fits" in warned()[0]
    assert select(objective="latency").name == "low"
    assert len(warned()) == 1
