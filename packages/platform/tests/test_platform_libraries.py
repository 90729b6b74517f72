"""Finding kernel libraries without importing them, and dropping those that will not load."""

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
