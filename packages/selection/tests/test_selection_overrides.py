"""The four kinds of override, the sources of the objective, and their scope among threads and tasks."""

import asyncio
import contextvars
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection import (
    NoKernelFoundError,
    OverridesFileError,
    SelectionOracle,
    SelectionPolicy,
    Selector,
    _global_overrides,
    kernel_objective,
    kernel_override,
    register_oracle,
    set_selection_policy,
)
from tokenspeed_kernel.selection import overrides as overrides_module

VARIABLE = "TOKENSPEED_KERNEL_OVERRIDE_GEMM_MM"
AMD = CapabilityRequirement(vendors={"amd"})


@pytest.fixture
def abc(add):
    add("best", 15)
    for name, tag in zip("abcd", ("latency", "throughput", "portability", "determinism"), strict=True):
        add(name, tags={tag})


def test_each_override_beats_the_weaker_ones_and_is_explained(abc, select, why, load, monkeypatch):
    def outcome(**arguments):
        explanation = why(**arguments)
        assert explanation.selected == select(**arguments).name
        assert f"1. {explanation.selected}" in str(explanation)
        assert f"(from {explanation.override.source})" in str(explanation)
        return explanation.selected, explanation.override.source

    path = load("gemm.mm: a")
    assert outcome() == ("a", f"{path}:1")
    assert outcome(override="b") == ("b", "the override argument")
    with kernel_override("gemm", "mm", "c"):
        assert outcome(override="b") == ("c", "kernel_override()")
        monkeypatch.setenv(VARIABLE, "d")
        assert outcome(override="b") == ("d", VARIABLE)


def test_each_source_of_the_objective_beats_the_weaker_ones(abc, select, load):
    set_selection_policy(SelectionPolicy(default_objective="latency"))
    assert select().name == "a"
    load("gemm.mm: {objective: throughput}")
    assert select().name == "b"
    with kernel_objective("portability"):
        assert select().name == "c"
        assert select(objective="determinism").name == "d"
        with kernel_objective("default"):
            assert select().name == "best"


def test_a_requested_solution_beats_the_file_only(abc, select, why, load):
    load("gemm.mm: {name: a, solution: c}")
    assert select().name == "a"
    assert select(solution="b").name == "b"
    assert select(solution="b", override="d").name == "d"
    assert "replaces the requested solution 'b'" in str(why(solution="b", override="d"))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("other", r"not found(?s:.*)another operator, norm\.rms"),
        ("amd", "vendor mismatch"),
        ("half", "format signature mismatch"),
        ("narrow", "head_dim=128"),
        ("fitts", "Override 'fitts' not found(?s:.*)Did you mean 'fits'"),
        ("latency", "It is an objective"),
    ],
)
def test_an_override_that_cannot_run_is_refused_with_its_reason(add, select, why, fp16, name, reason):
    add("fits")
    add("other", op="norm.rms")
    add("amd", capability=AMD)
    add("half", format_signatures={fp16})
    add("narrow", traits={"head_dim": {64}})
    with pytest.raises(NoKernelFoundError, match=reason) as raised:
        select(override=name, traits={"head_dim": 128})
    assert "from the override argument" in str(raised.value) and "fits" in str(raised.value)
    assert "[SELECTED]" not in str(why(override=name, traits={"head_dim": 128}))


def test_a_solution_override_filters_and_ranks_within_the_solution(add, select):
    add("cutlass", 19)
    add("triton_amd", 15, capability=AMD)
    add("triton_any", 9)
    add("triton_exact", 5, tags={"determinism"})
    assert select(override="triton").name == select(override="Triton").name == "triton_any"
    assert select(override="triton", objective="determinism").name == "triton_exact"


def test_the_variable_is_trimmed_and_read_on_every_call(abc, select, monkeypatch):
    for value, expected in [("a ", "a"), ("b", "b"), (" ", "best"), ("c", "c")]:
        monkeypatch.setenv(VARIABLE, value)
        assert select().name == expected
    monkeypatch.delenv(VARIABLE)
    assert select().name == "best"


def test_the_variable_is_read_from_a_replaced_environ(abc, select, monkeypatch):
    assert select().name == "best"
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {VARIABLE: "a"})
        assert select().name == "a"
    assert select().name == "best"


def test_blocks_may_end_in_any_order(abc, select):
    first, second = kernel_override("gemm", "mm", "a"), kernel_override("gemm", "mm", "b")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert select().name == "b"
    second.__exit__(None, None, None)
    assert select().name == "best"


def test_a_block_ends_on_an_exception_and_stays_cleared(abc, select):
    with pytest.raises(KeyError), kernel_override("gemm", "mm", "a"):
        raise KeyError
    assert select().name == "best"
    with kernel_override("gemm", "mm", "a"):
        with kernel_override("gemm", "mm", "b"):
            _global_overrides.clear()
        assert select().name == "best"


def test_a_block_does_not_reach_a_running_thread(abc, select):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(select).result().name == "best"
        with kernel_override("gemm", "mm", "a"), kernel_objective("throughput"):
            assert select().name == "a"
            assert pool.submit(select).result().name == "best"
            assert pool.submit(contextvars.copy_context().run, select).result().name == "a"


def test_tasks_keep_their_own_blocks_whichever_ends_first(abc, bf16):
    selector = Selector("gemm", "mm", bf16)

    async def task(block, turns):
        seen = set()
        with block:
            for _ in range(turns):
                await asyncio.sleep(0)
                seen.add(selector.get().name)
        return seen, selector.get().name

    async def main():
        blocks = kernel_override("gemm", "mm", "a"), kernel_override("gemm", "mm", "b"), kernel_objective("debug")
        return await asyncio.gather(*(task(block, turns) for block, turns in zip(blocks, (1, 3, 5), strict=True)))

    assert asyncio.run(main()) == [({"a"}, "best"), ({"b"}, "best"), ({"d"}, "best")]
    assert selector.get().name == "best"


def test_threads_share_a_selector_while_the_registry_changes(abc, add, bf16):
    selector = Selector("gemm", "mm", bf16)
    start = threading.Barrier(5, timeout=60)

    def work(name):
        start.wait()
        with kernel_override("gemm", "mm", name):
            return {selector.get()() for _ in range(3000)}

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(work, "abcd")
        start.wait()
        for _ in range(200):
            add("passing", 19)
            KernelRegistry.get()._unregister("passing")
        assert list(results) == [{"a"}, {"b"}, {"c"}, {"d"}]
    assert selector.get().name == "best"


@pytest.fixture
def during_ranking():
    """Has another thread make a change in the middle of the next ranking."""

    class Interrupted(SelectionOracle):
        def __init__(self, change):
            self.changes = [change]

        def adjust(self, spec, platform, traits):
            if self.changes:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(self.changes.pop()).result(timeout=60)
            return 10

    return lambda change: register_oracle("gemm", Interrupted(change))


def test_a_registration_during_ranking_is_not_lost(add, select, during_ranking):
    add("old")
    during_ranking(lambda: add("new", 19))
    select()
    assert select().name == "new"


def test_a_winner_removed_during_ranking_is_not_returned(add, select, during_ranking):
    add("doomed", 19)
    add("other")
    during_ranking(lambda: KernelRegistry.get()._unregister("doomed"))
    assert select()() == "other"


@pytest.fixture(params=["gemm.mmm", "gem.mm", f"{VARIABLE}M", VARIABLE.lower(), VARIABLE.replace("RIDE", "RIDES")])
def misspelt(request, monkeypatch):
    """An override of `gemm.mm` with a slip in it. Gives where it is, and what was meant."""
    if "." in request.param:
        with kernel_override(*request.param.split("."), "a"):
            yield "kernel_override()", "'gemm.mm'"
    else:
        monkeypatch.setenv(request.param, "a")
        yield request.param, VARIABLE


def test_a_misspelt_block_or_variable_is_reported_as_in_the_file(abc, misspelt, select, why, warned, load):
    assert select().name == select(objective="debug", solution="best").name == "best"
    (warning,) = [each for each in warned() if "no effect" in each]
    assert warning.startswith(f"{misspelt[0]}: ") and f"Did you mean {misspelt[1]}" in warning
    assert warning in why().notes
    load("", strict=True)
    with pytest.raises(OverridesFileError, match="no effect"):
        select()


def test_a_block_or_variable_for_an_operator_that_never_appears_is_reported_at_exit(
    abc, add, select, warned, monkeypatch
):
    with kernel_override("gemm", "matmul", "a"), kernel_override("plugin", "op", "a"):
        select()
    add("plugged", op="plugin.op")
    monkeypatch.setenv("TOKENSPEED_KERNEL_OVERRIDE_GEMM", "a")
    monkeypatch.setenv("TOKENSPEED_KERNEL_OVERRIDES_FILE", "mine.yaml")
    assert not warned()
    overrides_module._report_unmatched_at_exit()
    assert [each.partition(":")[0] for each in warned()] == ["TOKENSPEED_KERNEL_OVERRIDE_GEMM", "kernel_override()"]


def test_a_block_takes_its_operator_in_any_case(abc, select, warned):
    with kernel_override("GEMM", "mm ", "a"):
        assert (select().name, warned()) == ("a", [])


def test_an_empty_field_beside_a_full_one_is_reported(abc, select, load, warned):
    path = load("gemm.mm:\n  solution:\n  objective: latency")
    assert select().name == "a"
    assert [each.startswith(f"{path}:2: 'solution' has no value") for each in warned()] == [True]
