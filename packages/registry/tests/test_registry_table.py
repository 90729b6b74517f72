"""Registering kernels, looking them up and caching selections."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, Priority, describe_kernel, register_kernel
from tokenspeed_kernel.registry.kernel_registry import MAX_ENTRIES
from tokenspeed_kernel.signature import format_signatures

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def kernel(name=None, impl=abs, family="f", dtypes="bf16", **fields):
    signatures = format_signatures("x", "dense", dtypes)
    return register_kernel(family, "m", name=name, solution="s", signatures=signatures, **fields)(impl)


def test_order_is_priority_then_registration(registry, names):
    for name, priority in [("z", 5), ("y", Priority.PERFORMANT + 1), ("a", 5)]:
        kernel(name, priority=priority)
    assert [spec.name for spec in registry.get_for_operator("f", "m")] == ["y", "z", "a"]
    assert names() == ["z", "y", "a"]


@pytest.mark.parametrize("second", [{"impl": len}, {"dtypes": "fp16"}, {"family": "g"}])
def test_losing_a_kernel_to_its_namesake_warns_at_the_call(registry, second):
    kernel("k")
    with pytest.warns(UserWarning, match="'k' was already registered.*replaces abs") as caught:
        kernel("k", **second)
    assert caught[0].filename == __file__
    assert registry.list_operators() == [(second.get("family", "f"), "m")]


def test_registering_the_same_kernel_again_is_quiet(registry):
    kernel()
    kernel(dtypes=["bf16", "fp16"], priority=3)
    assert [(spec.name, spec.priority) for spec in registry.list_kernels()] == [("s_f_m", 3)]


@pytest.mark.parametrize("priority", [-1, 20])
def test_the_decorator_checks_the_priority(priority):
    with pytest.raises(ValueError, match="priority must be in"):
        kernel(priority=priority)


def test_an_implementation_must_be_callable(registry, names):
    with pytest.raises(TypeError, match="must be callable"):
        kernel(impl=None)
    with pytest.raises(TypeError, match="must be callable"):
        registry.register(KernelSpec("k", "f", "m"), None)
    assert names() == []


def test_moving_a_name_drops_the_selections_of_both_operators(registry):
    kernel("k")
    for family in "fgh":
        registry.cache_put((family, "m"), "cached")
    with pytest.warns(UserWarning):
        kernel("k", family="g")
    assert list(registry._selection_cache) == [("h", "m")]


def test_invalidation_by_operator_and_by_family(registry):
    for key in [("f", "m", 1), ("f", "n", 1), ("g", "m", 1)]:
        registry.cache_put(key, "cached")
    registry.invalidate("f", "m")
    assert len(registry._selection_cache) == 2
    registry.invalidate("f")
    assert list(registry._selection_cache) == [("g", "m", 1)]


@pytest.mark.parametrize(
    "change",
    [
        lambda registry: kernel("better", priority=19),
        lambda registry: registry._unregister("k"),
        lambda registry: registry.invalidate("f"),
        lambda registry: registry.clear_cache(),
        lambda registry: KernelRegistry.reset(),
    ],
)
def test_a_ranking_that_a_change_overtook_is_not_cached(registry, change):
    kernel("k")
    cache, generation = registry._selection_cache, KernelRegistry.generation
    registry.cache_put(("f", "m"), "winner", generation=generation)
    assert registry.cache_get(("f", "m")) == "winner"
    change(registry)
    registry.cache_put(("f", "m"), "stale", generation=generation)
    assert registry._selection_cache is cache
    assert not cache


def test_the_cache_is_bounded_and_keeps_the_newest(registry):
    for size in range(MAX_ENTRIES + 10):
        registry.cache_put(("f", "m", size), size)
    assert len(registry._selection_cache) == MAX_ENTRIES
    assert (registry.cache_get(("f", "m", 9)), registry.cache_get(("f", "m", 10))) == (None, 10)
    kernel()
    assert not registry._selection_cache


def test_threads_can_register_and_query_at_once(names):
    def work(index):
        kernel(f"k{index}")
        return f"k{index}" in [spec.name for spec in KernelRegistry.get().get_for_operator("f", "m")]

    KernelRegistry.reset()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(100)))
    assert len(names()) == 100


@pytest.mark.parametrize(("priority", "text"), [(10, "10 (PERFORMANT+2)"), (16, "16 (PLUGIN)"), (-5, "-5 (outside")])
def test_describe_any_priority(registry, priority, text):
    spec = KernelSpec("fast_mm", "f", "m", priority=priority, weight_preprocessor=functools.partial(sorted))
    registry.register(spec, abs)
    assert f"Priority: {text}" in describe_kernel("fast_mm")
    assert "Weight preprocessor: sorted" in describe_kernel("fast_mm")
    assert "not found. Did you mean 'fast_mm'?" in describe_kernel("fastmm")
