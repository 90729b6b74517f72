"""Discovering outside plugins, installed as real distributions in a temporary folder."""

import importlib
import importlib.metadata
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenspeed_kernel import plugins
from tokenspeed_kernel.plugins import PluginFailure, PluginInfo, discover_plugins, list_plugin_failures, list_plugins
from tokenspeed_kernel.plugins.cli import main
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LOAD_BUILTINS = "import tokenspeed_kernel.registry as r; r.load_builtin_kernels()"


@pytest.fixture(autouse=True)
def only_the_sites_plugins(site, monkeypatch):
    def entry_points(group):
        distributions = importlib.metadata.distributions(path=[str(site.root)])
        return [point for dist in distributions for point in dist.entry_points.select(group=group)]

    monkeypatch.setattr(plugins, "_entry_points", entry_points)
    yield
    plugins.reset_plugins()


@pytest.fixture
def builtins(site):
    site.module("fake_builtin", "kernel('first'); kernel('second')")
    site.provider("p", "fake_builtin")


def test_plugins_load_once_in_name_order(site, names):
    site.plugin("beta", "kernel('b', priority=17)")
    site.plugin("alpha", "kernel('a2', priority=16); kernel('a1', priority=16)")
    assert list_plugins() == []
    expected = [
        PluginInfo("alpha", "alpha_pkg", "1.2", 2, ("a1", "a2")),
        PluginInfo("beta", "beta_pkg", "1.2", 1, ("b",)),
    ]
    assert discover_plugins() == expected
    assert (discover_plugins(), list_plugins(), names()) == ([], expected, ["a2", "a1", "b"])


def test_running_a_plugin_again_is_quiet_and_still_counts_its_kernels(site, registry):
    site.plugin("p", "kernel('k')")
    loaded, impl = discover_plugins(), registry.get_impl("k")
    assert discover_plugins(force=True) == loaded
    assert registry.get_impl("k") is not impl
    plugins.reset_plugins()
    assert (list_plugins(), discover_plugins()) == ([], loaded)


@pytest.mark.parametrize(
    ("ending", "reason"),
    [("raise OSError('no libfoo')", "OSError: no libfoo"), ("raise SystemExit(3)", "SystemExit: 3")],
)
def test_a_failing_plugin_is_rolled_back_and_listed(site, names, ending, reason):
    site.plugin("bad", f"kernel('half', priority=19)\n{ending}")
    site.plugin("good", "kernel('good')")
    with pytest.warns(UserWarning, match="Failed to load kernel plugin 'bad'"):
        assert [plugin.name for plugin in discover_plugins()] == ["good"]
    assert names() == ["good"]
    assert list_plugin_failures() == [PluginFailure("bad", "bad_pkg", "1.2", reason)]


def test_an_interrupt_rolls_back_and_propagates(site, names):
    site.plugin("p", "kernel('half')\nraise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        discover_plugins()
    assert names() == []


@pytest.mark.parametrize(
    ("preloaded", "body"),
    [
        (True, "kernel('first', abs)"),
        (True, "import tokenspeed_kernel.registry as r; r.KernelRegistry.get()._unregister('first')"),
        (False, f"{LOAD_BUILTINS}; kernel('first', abs)"),
        (False, f"kernel('first', abs); {LOAD_BUILTINS}"),
        (False, "import fake_builtin; kernel('first', abs)"),
        (False, "kernel('first', abs); import fake_builtin"),
    ],
)
def test_rollback_puts_a_replaced_builtin_back_in_its_place(site, builtins, registry, names, preloaded, body):
    site.plugin("bad", f"{body}\nraise OSError")
    if preloaded:
        load_builtin_kernels()
    with pytest.warns(UserWarning):
        discover_plugins()
    assert names() == ["first", "second"]
    assert registry.get_impl("first")() == "first"


def test_rollback_spares_what_another_thread_registered(site, names):
    body = """
    import threading
    thread = threading.Thread(target=kernel, args=['other'])
    thread.start(); thread.join(); kernel('own')
    raise OSError
    """
    site.plugin("bad", body)
    with pytest.warns(UserWarning, match="Failed"):
        discover_plugins()
    assert names() == ["other"]


@pytest.mark.parametrize(("value", "reason"), [("fake_absent:go", "ModuleNotFoundError"), ("fake_k", "not callable")])
def test_a_bad_entry_point_is_a_failure(site, names, value, reason):
    site.module("fake_k", "kernel('k')")
    site.distribution("pkg", p=value)
    with pytest.warns(UserWarning, match=reason):
        assert discover_plugins() == []
    assert names() == []


def test_a_retry_gets_back_the_kernels_of_the_first_import(site, names, monkeypatch):
    site.module("fake_kernels", "kernel('k')")
    site.plugin("p", "import fake_kernels, os\nos.environ['FAKE_READY']")
    with pytest.warns(UserWarning, match="KeyError"):
        discover_plugins()
    assert names() == []
    monkeypatch.setenv("FAKE_READY", "1")
    assert discover_plugins()[0].kernel_names == ("k",)
    assert list_plugin_failures() == []


def test_replacing_a_builtin_warns_and_counts(site, builtins):
    site.plugin("p", "kernel('first', abs, priority=16)")
    load_builtin_kernels()
    with pytest.warns(UserWarning, match="'first' was already registered.*fake_builtin"):
        assert discover_plugins()[0].kernel_names == ("first",)


def test_a_replacement_keeps_winning_when_builtins_load_later(site, builtins, registry, names):
    site.plugin("p", "kernel('first', abs)")
    loaded = discover_plugins()
    load_builtin_kernels()
    assert (registry.get_impl("first"), names(), list_plugins()) == (abs, ["first", "second"], loaded)


def test_builtins_that_a_plugin_imports_are_not_its_kernels(site, builtins):
    site.plugin("p", "import fake_builtin; kernel('own', priority=16)")
    assert discover_plugins()[0].kernel_names == ("own",)


@pytest.mark.parametrize("imported_before", [False, True])
def test_plugins_load_again_after_a_registry_reset(site, names, imported_before):
    site.module("fake_p/__init__", "from . import eager\ndef register():\n    import fake_lazy; kernel('called')")
    site.module("fake_p/eager", "kernel('eager')")
    site.module("fake_lazy", "kernel('lazy')")
    site.distribution("pkg", p="fake_p:register")
    if imported_before:
        importlib.import_module("fake_p")
    loaded = discover_plugins()
    assert loaded[0].kernel_names == ("called", "eager", "lazy")
    KernelRegistry.reset()
    assert list_plugins() == []
    assert (discover_plugins(), sorted(names())) == (loaded, ["called", "eager", "lazy"])


def test_a_package_that_discovers_while_it_is_imported_does_not_inherit_other_plugins_kernels(site, names):
    site.module("fake_engine/__init__", "import tokenspeed_kernel.plugins as p; p.discover_plugins()")
    site.module("fake_engine/own", "def register(): kernel('own')")
    site.distribution("engine", engine="fake_engine.own:register")
    site.plugin("bad", "kernel('half')\nraise OSError")
    with pytest.warns(UserWarning, match="'bad'"):
        importlib.import_module("fake_engine")
    assert names() == ["own"]


def test_two_packages_with_one_entry_point_name_warn(site, names):
    site.plugin("p", "kernel('k')")
    site.distribution("rival", p="fake_rival:register")
    with pytest.warns(UserWarning, match=r"'p' \(rival\): its entry-point name is also used by p_pkg"):
        discover_plugins()
    assert (names(), [failure.package for failure in list_plugin_failures()]) == (["k"], ["rival"])


@pytest.mark.parametrize(
    ("first", "second", "ties"),
    [
        ("", "", True),
        ("capability=Needs((9, 0))", "capability=Needs(None, (9, 0), vendors={'nvidia'})", True),
        ("capability=Needs((9, 0))", "capability=Needs(None, (8, 9))", False),
        ("capability=Needs(vendors={'amd'})", "capability=Needs(vendors={'nvidia'})", False),
        ("traits={'hd': 64}", "traits={'hd': 128}", False),
        ("", "dtype='fp16'", False),
        ("", "priority=11", False),
    ],
)
def test_equal_priority_warns_only_on_real_overlap(site, recwarn, first, second, ties):
    for name, fields in [("a", first), ("b", second)]:
        site.plugin(
            name, f"from tokenspeed_kernel.platform import CapabilityRequirement as Needs\nkernel({name!r}, {fields})"
        )
    assert len(discover_plugins()) == 2
    assert sum("equal priority" in str(warning.message) for warning in recwarn) == ties


def test_disabling(site, monkeypatch):
    for priority, name in enumerate("abc"):
        site.plugin(name, f"kernel({name!r}, priority={priority})")
    monkeypatch.setenv(plugins.DISABLE_ENV_VAR, "x, a ,")
    plugins.disable_plugin("b")
    assert [plugin.name for plugin in discover_plugins()] == ["c"]
    plugins.enable_plugin("a")
    plugins.enable_plugin("b")
    assert [plugin.name for plugin in discover_plugins()] == ["b"]


def test_concurrent_and_nested_discovery_run_a_plugin_once(site):
    site.plugin("p", "import tokenspeed_kernel.plugins as p; p.discover_plugins(); kernel('k')")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (len(discover_plugins()), len(list_plugins())), range(4)))
    assert sorted(results) == [(0, 1), (0, 1), (0, 1), (1, 1)]


def test_the_command_shows_kernels_and_failures(site, capsys):
    assert main(["list"]) == 0
    assert "No kernel plugins" in capsys.readouterr().out
    site.plugin("good", "kernel('k', priority=17)")
    site.plugin("bad", "raise OSError('no libfoo')")
    assert main(["list"]) == 0
    assert capsys.readouterr().out == "good (good_pkg 1.2): k\nbad (bad_pkg 1.2): FAILED: OSError: no libfoo\n"
    assert main(["info", "good"]) == 0
    assert "k  f.m  priority=17" in capsys.readouterr().out
    plugins.disable_plugin("off")
    for name, why in [("bad", "OSError"), ("off", "it is disabled"), ("god", "no plugin has that name (loaded: good)")]:
        assert main(["info", name]) == 1
        assert f"not loaded: {why}" in capsys.readouterr().err


def test_the_module_command_finds_an_installed_plugin(site):
    site.plugin("p", "kernel('k')")
    result = subprocess.run(
        [sys.executable, "-m", "tokenspeed_kernel.plugins", "info", "p"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("p (p_pkg 1.2)\n  k  f.m")


def test_the_command_warns_of_a_replaced_builtin(site, builtins, capsys):
    site.plugin("p", "kernel('first', abs, priority=16)")
    assert main(["list"]) == 0
    assert "warning: Kernel name 'first' was already registered" in capsys.readouterr().err
