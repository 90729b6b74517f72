"""Finding kernel libraries without importing them, and dropping those that will not load."""

import json
import pickle
import sys
import warnings

import pytest

from tokenspeed_kernel.platform import (
    CapabilityRequirement,
    LibraryUnavailableError,
    Platform,
    PlatformInfo,
    builtin_platform,
    installed_libraries,
    library_failures,
    load_library,
    mark_library_failed,
    platform_for_device,
)

TRITON = ("triton/__init__.py", "triton/experimental/gluon/__init__.py")
FLASHINFER = ("flashinfer/__init__.py", "flashinfer/fused_moe/__init__.py")
AITER = ("aiter/__init__.py", "aiter/jit/core.py")


def libraries(platform):
    return {name[4:] for name in platform.features if name.startswith("lib:")}


def add_version(site, distribution, version):
    site(f"{distribution}-{version}.dist-info/METADATA", text=f"Name: {distribution}\nVersion: {version}\n")


def test_libraries_and_versions_are_found_without_importing(site):
    site(*TRITON, *AITER)
    add_version(site, "triton", "9.9")
    found = installed_libraries()
    assert (set(found), found["triton"], found["gluon"]) == ({"triton", "gluon", "aiter"}, "9.9", "9.9")


@pytest.mark.parametrize(
    ("version", "counts"),
    [
        *((version, False) for version in ("", "0.6.13", "0.7", "0.7.6.post1", "0.7.7rc1", "0.7.7.dev20261001")),
        *((version, True) for version in ("0.7.7", "0.7.7+cu130", "0.7.7.post1", "0.7.10", "0.8.0rc1", "1.0")),
    ],
)
def test_flashinfers_fa3_counts_from_the_release_without_its_race(site, gpus, version, counts):
    gpus({})
    site(*FLASHINFER)
    if version:
        add_version(site, "flashinfer_python", version)
    assert libraries(PlatformInfo.detect()) == {"flashinfer", *["flashinfer_fa3"] * counts}


def test_namesakes_do_not_count(site):
    site("aiter/__init__.py", "aiter/map_aiter.py", "deep_gemm/notes.txt", "deep_ep.py")
    assert installed_libraries() == {}


@pytest.mark.parametrize(
    ("card", "hip", "expected"),
    [
        ({}, None, "triton gluon flashinfer deep_gemm deep_ep"),
        ({"major": 8}, None, "triton gluon flashinfer deep_ep"),
        ({"major": 12}, None, "triton gluon flashinfer deep_ep"),
        ({"major": 6}, None, ""),
        ({"gcnArchName": "gfx942"}, "7.0", "triton gluon aiter"),
    ],
)
def test_a_gpu_lists_only_libraries_that_run_on_it(site, gpus, card, hip, expected):
    site(*TRITON, *FLASHINFER, *AITER, "deep_gemm/__init__.py", "deep_ep/__init__.py")
    gpus(card, hip=hip)
    assert libraries(Platform.get()) == set(expected.split())
    assert platform_for_device("cpu").features == set()


def test_the_interpreter_makes_triton_eligible_on_the_cpu(site, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert platform_for_device("cpu").features == set()
    site(*TRITON)
    Platform.reset()
    expected = {"lib:triton", "runtime:triton_interpreter", "tensor_core:f16", "tensor_core:f8"}
    assert platform_for_device("cpu").features == expected


@pytest.mark.parametrize(
    ("folder", "module", "ready"),
    [
        ("flashinfer/data/aot", "fused_moe_90", True),
        ("flashinfer_jit_cache/jit_cache", "fused_moe_90", True),
        ("../workspace/.cache/flashinfer/0.6.13/90a/cached_ops", "fused_moe_90", True),
        ("../workspace/.cache/flashinfer/0.5.0/90a/cached_ops", "fused_moe_90", False),
        ("../workspace/.cache/flashinfer/0.6.13/89_90a/cached_ops", "fused_moe_90", True),
        ("../workspace/.cache/flashinfer/0.6.13/100a/cached_ops", "fused_moe_90", False),
        ("flashinfer/data/aot", "fused_moe_100", False),
        ("flashinfer/data/aot", "norm", False),
    ],
)
def test_flashinfer_moe_counts_once_built_for_this_version_and_chip(site, gpus, folder, module, ready):
    gpus({})
    site(*FLASHINFER, f"{folder}/{module}/build.ninja")
    add_version(site, "flashinfer_python", "0.6.13")
    assert libraries(PlatformInfo.detect()) == {"flashinfer"}
    site(f"{folder}/{module}/{module}.so")
    assert ("flashinfer_moe" in libraries(PlatformInfo.detect())) == ready


def test_opting_in_allows_the_flashinfer_moe_build(site, gpus, monkeypatch):
    gpus({})
    monkeypatch.setenv("TOKENSPEED_KERNEL_BUILD_FLASHINFER_MOE", "1")
    assert libraries(PlatformInfo.detect()) == set()
    site(*FLASHINFER)
    assert libraries(PlatformInfo.detect()) == {"flashinfer", "flashinfer_moe"}


def test_on_blackwell_flashinfer_moe_also_needs_the_cubins_that_it_would_download(site, gpus):
    gpus({"major": 10})
    site(
        *FLASHINFER, *(f"flashinfer/data/aot/{name}/{name}.so" for name in ("fused_moe_100", "fused_moe_trtllm_sm100"))
    )
    assert libraries(PlatformInfo.detect()) == {"flashinfer"}
    site("flashinfer_cubin/__init__.py")
    assert libraries(PlatformInfo.detect()) == {"flashinfer", "flashinfer_moe"}


@pytest.mark.parametrize(
    ("major", "minor", "module"),
    [(10, 0, "fp4_gemm_cutlass"), (10, 3, "fp4_gemm_cutlass_sm103"), (12, 1, "fp4_gemm_cutlass_sm120")],
)
def test_flashinfer_fp4_counts_once_built_or_asked_for(site, gpus, monkeypatch, major, minor, module):
    gpus({"major": major, "minor": minor})
    site(*FLASHINFER, "flashinfer/gemm/__init__.py")
    assert libraries(PlatformInfo.detect()) == {"flashinfer"}
    with monkeypatch.context() as patch:
        patch.setenv("TOKENSPEED_KERNEL_BUILD_FLASHINFER_FP4", "1")
        assert libraries(PlatformInfo.detect()) == {"flashinfer", "flashinfer_fp4"}
    site(f"flashinfer/data/aot/{module}/{module}.so")
    assert libraries(PlatformInfo.detect()) == {"flashinfer", "flashinfer_fp4"}


@pytest.fixture
def provider(site, monkeypatch):
    """Installs FlashInfer 0.7 and the package that finds its providers. Calling it installs a provider."""
    for name in "DISABLE_VERSION_CHECK", "DISABLE_JIT", "CUBIN_DIR":
        monkeypatch.delenv(f"FLASHINFER_{name}", raising=False)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not path.endswith("-packages")])
    site(*FLASHINFER, "flashinfer/gemm/__init__.py", "flashinfer_jit_cache/__init__.py")
    add_version(site, "flashinfer_python", "0.7.8")
    add_version(site, "flashinfer_jit_cache", "0.7.8+cu130")

    def install(target, *modules, **changes):
        folder, name = f"flashinfer_jit_cache/providers/{target}", f"flashinfer_jit_cache_{target}"
        manifest = {"schema_version": 1, "version": "0.7.8+cu130", "cuda_architectures": [target], "modules": modules}
        site(f"{folder}/__init__.py", *(f"{folder}/jit_cache/{module}/{module}.so" for module in modules))
        site(f"{folder}/manifest.json", text=json.dumps(manifest | changes))
        add_version(site, name, "0.7.8+cu130")
        entry = f"[flashinfer.jit_cache.providers]\n{target} = {folder.replace('/', '.')}:get_provider\n"
        site(f"{name}-0.7.8+cu130.dist-info/entry_points.txt", text=entry)

    return install


def has_moe():
    return "flashinfer_moe" in libraries(PlatformInfo.detect())


@pytest.mark.parametrize(
    ("target", "major", "minor", "ready"),
    [
        ("sm120f", 12, 0, True),
        ("sm120f", 12, 1, True),
        ("sm121a", 12, 1, True),
        ("sm120a", 12, 1, False),
        ("sm121a", 12, 0, False),
        ("sm100f", 12, 0, False),
    ],
)
def test_a_provider_counts_on_the_chips_that_run_its_code(provider, gpus, target, major, minor, ready):
    gpus({"major": major, "minor": minor})
    provider(target, "fused_moe_120", "fp4_gemm_cutlass_sm120")
    parts = {"flashinfer_moe", "flashinfer_fp4"}
    assert libraries(PlatformInfo.detect()) == {"flashinfer", *(parts if ready else ())}
    assert parts <= set(installed_libraries())
    assert not [name for name in sys.modules if name.startswith("flashinfer_jit_cache")]


@pytest.mark.parametrize(
    "changes", [{"version": "0.7.8+cu129"}, {"schema_version": 2}, {"cuda_architectures": None}], ids=str
)
def test_a_provider_that_flashinfer_would_ignore_does_not_count(provider, gpus, changes):
    gpus({})
    provider("sm90a", "fused_moe_90", **changes)
    assert not has_moe()
    provider("sm90", "fused_moe_90")
    assert has_moe()


def test_modules_of_another_release_count_only_with_flashinfers_check_off(provider, site, gpus, monkeypatch):
    gpus({})
    provider("sm90a", "fused_moe_90")
    site("flashinfer_python-0.7.8.dist-info/METADATA", text="Name: flashinfer_python\nVersion: 0.7.8.post1\n")
    assert not has_moe()
    monkeypatch.setenv("FLASHINFER_DISABLE_VERSION_CHECK", "1")
    assert has_moe()


@pytest.mark.parametrize(
    ("version", "folder", "ready"), [("0.7.8", "", True), ("0.6.13", "", False), ("0.7.8", "x", False)]
)
def test_cubins_count_only_if_flashinfer_would_read_them(provider, site, gpus, monkeypatch, version, folder, ready):
    gpus({"major": 10})
    provider("sm100a", "fused_moe_100", "fused_moe_trtllm_sm100")
    site("flashinfer_cubin/__init__.py")
    add_version(site, "flashinfer_cubin", version)
    monkeypatch.setenv("FLASHINFER_CUBIN_DIR", folder)
    assert has_moe() == ready


@pytest.mark.parametrize(
    ("card", "ready"),
    [
        ({"name": "NVIDIA H200"}, {"shipped", "fused_moe_90"}),
        ({}, {"shipped", "fused_moe_90_h100_prebuilt_d"}),
        ({"name": "NVIDIA H20", "multi_processor_count": 78}, {"fused_moe_90_h20_prebuilt_d"}),
    ],
    ids=["H200", "H100", "H20"],
)
@pytest.mark.parametrize(
    "module", ["shipped", "fused_moe_90", "fused_moe_90_h100_prebuilt_d", "fused_moe_90_h20_prebuilt_d"]
)
def test_a_card_with_a_module_of_its_own_needs_that_one(provider, site, gpus, card, ready, module):
    gpus(card)
    site("flashinfer/jit/fused_moe.py", text="'fused_moe_90_h100_prebuilt_d', 'fused_moe_90_h20_prebuilt_d'")
    if module == "shipped":
        provider("sm90a", "fused_moe_90")
    else:
        site(f"../workspace/.cache/flashinfer/0.7.8/90a/cached_ops/{module}/{module}.so")
    assert has_moe() == (module in ready)


def test_a_working_library_loads():
    assert load_library("json") is sys.modules["json"]
    assert library_failures() == {}


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise OSError('no nvcc')", "OSError: no nvcc"),
        ("assert 0", "AssertionError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_a_library_that_will_not_load_drops_out_with_one_warning(site, gpus, monkeypatch, source, reason):
    monkeypatch.delitem(sys.modules, "deep_ep", raising=False)
    site("deep_ep/__init__.py", text=source)
    gpus({})
    before, generation = Platform.get(), Platform.generation
    with pytest.warns(UserWarning, match=reason) as caught:
        for _ in range(3):
            with pytest.raises(LibraryUnavailableError, match=reason) as raised:
                load_library("deep_ep")
    assert (len(caught), Platform.generation) == (1, generation + 1)
    error = pickle.loads(pickle.dumps(raised.value))
    assert library_failures() == {error.library: error.reason} == {"deep_ep": reason}
    assert libraries(before) == {"deep_ep"}
    assert (
        libraries(Platform.get())
        == libraries(platform_for_device("cuda:0"))
        == libraries(PlatformInfo.detect())
        == set()
    )

    Platform.reset()
    assert (library_failures(), Platform.get()) == ({}, before)


def test_a_failed_library_and_its_parts_are_missing_on_simulated_platforms_too():
    with pytest.warns(UserWarning):
        mark_library_failed("triton", "bad\nwheel")
    gluon = CapabilityRequirement(required_features={"lib:gluon", "lib:flashinfer"})
    assert gluon.missing_features(builtin_platform("b200")) == {"lib:gluon"}
    assert gluon.unmet(builtin_platform("b200")) == ["missing features: lib:gluon (failed to load: bad wheel)"]


def test_a_failure_is_recorded_even_when_warnings_are_errors():
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        mark_library_failed("aiter", "broken")
    assert library_failures() == {"aiter": "broken"}


def test_a_library_may_be_named_by_its_feature_and_its_failure_by_an_exception():
    assert load_library("lib:json") is sys.modules["json"]
    with pytest.warns(UserWarning, match="no nvcc"):
        mark_library_failed("lib:deep_gemm", OSError("no nvcc"))
    needs = CapabilityRequirement(required_features={"lib:deep_gemm"})
    assert needs.unmet(builtin_platform("h100")) == ["missing features: lib:deep_gemm (failed to load: no nvcc)"]
