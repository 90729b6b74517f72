"""Loading built-in kernels from providers."""

import contextlib
import importlib
import subprocess
import sys
import threading

import pytest

from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ORDER = ["z1", "z2", "top", "sub_a", "sub_b", "last"]


@pytest.fixture
def layers(site):
    site.module("fake_z", "kernel('z1'); kernel('z2')")
    site.module("fake_pkg/__init__", "from . import b, a\nkernel('top')")
    site.module("fake_pkg/a", "kernel('sub_a')")
    site.module("fake_pkg/b", "kernel('sub_b')")
    site.module("fake_last", "import fake_z\nkernel('last')")
    site.provider("two", "fake_last", "fake_z")
    site.provider("one", "fake_z", "fake_pkg")
    return site


def test_no_providers_is_no_error(site, registry, names):
    load_builtin_kernels()
    assert registry.builtins_loaded
    assert names() == []


@pytest.mark.parametrize("first", [None, "fake_last", "fake_pkg.b"])
@pytest.mark.parametrize("reset", [False, True])
def test_order_does_not_depend_on_what_was_imported_first(layers, names, first, reset):
    if first:
        importlib.import_module(first)
    if reset:
        KernelRegistry.reset()
    load_builtin_kernels()
    assert names() == ORDER


def test_loading_again_changes_nothing(layers, registry, names):
    assert not registry.builtins_loaded
    load_builtin_kernels()
    registry._unregister("z1")
    generation = KernelRegistry.generation
    load_builtin_kernels()
    assert (names(), KernelRegistry.generation, registry.builtins_loaded) == (ORDER[1:], generation, True)


def test_an_emptied_registry_is_filled_again(layers, registry, names):
    load_builtin_kernels()
    for name in ORDER:
        registry._unregister(name)
    load_builtin_kernels()
    assert names() == ORDER


def test_a_reset_registry_with_one_user_kernel_gets_the_builtins(layers, registry, names):
    layers.module("fake_user", "kernel('not_built_in')")
    importlib.import_module("fake_user")
    load_builtin_kernels()
    KernelRegistry.reset()
    KernelRegistry.get().register(KernelSpec("mine", "f", "m"), abs)
    load_builtin_kernels()
    assert names() == ["mine", *ORDER]
    assert KernelRegistry.get().get_impl("top") is registry.get_impl("top")


@pytest.mark.parametrize("imported_directly", [False, True])
def test_a_users_kernel_keeps_its_name(layers, registry, imported_directly):
    registry.register(KernelSpec("z1", "f", "m"), abs)
    if imported_directly:
        importlib.import_module("fake_z")
    load_builtin_kernels()
    assert registry.get_impl("z1") is abs


def test_partials_and_foreign_functions_belong_to_the_module_that_registered_them(site, names):
    site.module("fake_k", "import functools, math\nkernel('a', math.floor)\nkernel('b', functools.partial(pow, 2))")
    site.provider("p", "fake_k")
    importlib.import_module("fake_k")
    KernelRegistry.reset()
    load_builtin_kernels()
    assert names() == ["a", "b"]
    assert KernelRegistry.get().get_impl("b")(5) == 32


def test_a_reloaded_module_is_quiet_and_its_new_kernels_are_the_ones_replayed(layers, registry, names):
    load_builtin_kernels()
    layers.module("fake_z", "kernel('z1', abs)")
    importlib.reload(sys.modules["fake_z"])
    assert registry.get_impl("z1") is abs
    KernelRegistry.reset()
    load_builtin_kernels()
    assert names() == [name for name in ORDER if name != "z2"]
    assert KernelRegistry.get().get_impl("z1") is abs


@pytest.mark.parametrize("imported_directly", [False, True])
def test_a_broken_module_gives_one_warning_and_no_kernels(layers, names, imported_directly):
    layers.module("fake_broken/__init__", "from . import fine\nkernel('half')\nraise OSError('no libfoo')")
    layers.module("fake_broken/fine", "kernel('fine')")
    layers.provider("broken", "fake_broken")
    if imported_directly:
        with contextlib.suppress(OSError):
            importlib.import_module("fake_broken")
    with pytest.warns(UserWarning, match="fake_broken.*OSError: no libfoo") as caught:
        load_builtin_kernels()
        load_builtin_kernels()
    assert (len(caught), names()) == (1, ORDER)


@pytest.mark.parametrize("text", ["KERNEL_MODULES = ('fake_z')", "", "def"])
def test_a_broken_provider_does_not_stop_the_others(layers, names, text):
    layers.write("fake_providers/bad.py", text)
    with pytest.warns(UserWarning, match="fake_providers.bad") as caught:
        load_builtin_kernels()
    assert (len(caught), names()) == (1, ORDER)


@pytest.mark.parametrize("bodies", [("kernel('k')", "kernel('k', abs)"), ("kernel('k'); kernel('k', abs)", "")])
def test_two_builtins_with_one_name_warn(site, registry, bodies):
    site.module("fake_a", bodies[0])
    site.module("fake_b", bodies[1])
    site.provider("p", "fake_a", "fake_b")
    with pytest.warns(UserWarning, match="'k' was already registered") as caught:
        load_builtin_kernels()
    assert (len(caught), registry.get_impl("k")) == (1, abs)


@pytest.mark.parametrize("imported_directly", [False, True])
def test_a_kernel_module_may_load_the_builtins_itself(layers, names, imported_directly):
    layers.module("fake_last", "import tokenspeed_kernel.registry as r\nr.load_builtin_kernels()\nkernel('last')")
    if imported_directly:
        importlib.import_module("fake_last")
    load_builtin_kernels()
    assert names() == ORDER


def start(target, *args):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


def test_loading_while_another_thread_is_importing_a_kernel_module(site, names):
    site.module("fake_sync", "import threading\nimporting, loading = threading.Event(), threading.Event()")
    site.module("fake_first", "import fake_sync\nkernel('first')\nfake_sync.loading.set()")
    site.module("fake_slow", "import fake_sync as s\nkernel('a')\ns.importing.set()\ns.loading.wait(30)\nkernel('b')")
    site.provider("p", "fake_first", "fake_slow")
    sync = importlib.import_module("fake_sync")
    seen = []

    def load():
        load_builtin_kernels()
        seen.append(names())

    threads = [start(importlib.import_module, "fake_slow")]
    assert sync.importing.wait(30)
    threads += [start(load) for _ in range(4)]
    for thread in threads:
        thread.join(30)
    assert seen == [["first", "a", "b"]] * 4


WITHOUT_TORCH = """
import sys, warnings
sys.modules["torch"] = None
warnings.simplefilter("ignore")
import tokenspeed_kernel.plugins
from tokenspeed_kernel.registry import *

assert KernelRegistry.get().list_kernels() == []
load_builtin_kernels()
print(KernelRegistry.get().get_by_name("mine").format_signature_for_storage_dtype("bf16", "x"))
"""


def test_a_provider_in_the_real_namespace_loads_without_torch(site):
    site.module("fake_k", "kernel('mine')")
    site.write("tokenspeed_kernel/providers/extra.py", "KERNEL_MODULES = ('fake_k',)")
    script = f"import sys; sys.path.append({str(site.root)!r})\n{WITHOUT_TORCH}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "x=dense[storage=torch.bfloat16]\n", result.stderr
