"""PlatformInfo, the built-in descriptions and capability requirements."""

import pickle

import attrs
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tokenspeed_kernel.platform import (
    OTHER_TARGETS,
    TARGETS,
    ArchVersion,
    CapabilityRequirement,
    InterconnectInfo,
    PlatformInfo,
    builtin_platform,
    builtin_platform_names,
)
from tokenspeed_kernel.platform.arch import amd_features, parse_gfx

H100 = builtin_platform("h100")


def hand_built(vendor, major, minor, shared=0):
    return PlatformInfo(vendor, ArchVersion(major, minor), "A card", 1, 1 << 30, 100.0, 10, 2048, shared)


def test_versions_order_by_number():
    assert ArchVersion(8, 9) < ArchVersion(9, 0) < ArchVersion(10, 0)
    assert str(ArchVersion(10, 3)) == "10.3"


@pytest.mark.parametrize(
    ("vendor", "version", "generation", "flags"),
    [
        ("nvidia", (7, 5), "SM7.5", ""),
        ("nvidia", (8, 6), "Ampere", "ampere ampere_plus"),
        ("nvidia", (8, 9), "Ada Lovelace", "ampere ampere_plus"),
        ("nvidia", (9, 0), "Hopper", "hopper ampere_plus hopper_plus"),
        ("nvidia", (10, 3), "Blackwell", "blackwell ampere_plus hopper_plus blackwell_plus"),
        ("nvidia", (12, 0), "SM12.0", "ampere_plus hopper_plus blackwell_plus"),
        ("amd", (9, 0), "GFX9.0", ""),
        ("amd", (9, 4), "CDNA3", "cdna3 cdna3_plus"),
        ("amd", (9, 5), "CDNA4", "cdna4 cdna3_plus cdna4_plus"),
        ("amd", (11, 5), "GFX11.5", ""),
        ("cpu", (0, 0), "CPU", ""),
        ("other", (9, 0), "other:9.0", ""),
    ],
)
def test_generation_names_agree_with_the_flags(vendor, version, generation, flags):
    platform = hand_built(vendor, *version)
    names = [name + plus for name in ("ampere", "hopper", "blackwell", "cdna3", "cdna4") for plus in ("", "_plus")]
    assert platform.generation_name == generation
    assert {name for name in names if getattr(platform, f"is_{name}")} == set(flags.split())


def test_each_platform_has_its_own_fp8_type():
    types = [attrs.astuple(builtin_platform(name).fp8e4m3fn) for name in ("h100", "mi300x", "mi355x")]
    fn = (torch.float8_e4m3fn, 448, -448)
    assert types == [fn, (torch.float8_e4m3fnuz, 224, -224), fn]


@pytest.mark.parametrize(
    ("name", "limit"),
    {
        "a100": 166912,
        "l40s": 101376,
        "h200": 232448,
        "b200": 232448,
        "rtx5090": 101376,
        "mi300x": 65536,
        "mi355x": 163840,
    }.items(),
)
def test_the_block_shared_memory_limit_follows_the_architecture(name, limit):
    platform = builtin_platform(name)
    assert platform.max_shared_memory_per_block == limit <= platform.max_shared_memory_per_sm
    assert attrs.evolve(platform, max_shared_memory_per_sm=limit).max_shared_memory_per_block == limit


def test_an_unknown_architecture_derives_its_block_limit():
    assert hand_built("nvidia", 13, 0, shared=256 << 10).max_shared_memory_per_block == 255 << 10
    assert hand_built("amd", 12, 0, shared=64 << 10).max_shared_memory_per_block == 64 << 10


@pytest.mark.parametrize(
    "change",
    [
        {"vendor": "amd"},
        {"arch_version": ArchVersion(9, 1)},
        {"device_name": "Another"},
        {"device_count": 2},
        {"total_memory": 1},
        {"memory_bandwidth": None},
        {"sm_count": 114},
        {"max_threads_per_sm": 1},
        {"max_shared_memory_per_sm": 1},
        {"l2_cache_size": 1},
        {"interconnect": None},
        {"sm_features": H100.sm_features - {"memory:tma"}},
        {"runtime_features": H100.runtime_features - {"lib:deep_gemm"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_fingerprint_changes_with_anything_selection_can_see(change):
    assert attrs.evolve(H100, **change).fingerprint != H100.fingerprint


def test_ranks_on_different_numa_nodes_share_a_fingerprint():
    assert attrs.evolve(H100, numa_cpu_affinity=[4, 5]).fingerprint == H100.fingerprint


def test_a_platform_is_an_immutable_value():
    features = {"memory:tma"}
    platform = attrs.evolve(H100, sm_features=features, interconnect=InterconnectInfo("pcie", [[0, 1], [1, 0]]))
    features.clear()
    copy = pickle.loads(pickle.dumps(platform))
    assert platform.sm_features == {"memory:tma"}
    assert (copy, hash(copy), copy.fingerprint) == (platform, hash(platform), platform.fingerprint)
    with pytest.raises(AttributeError):
        platform.vendor = "amd"


def test_the_builtin_gpus_have_ceilings_and_only_their_vendors_libraries():
    cpu, *others = builtin_platform_names()
    assert [cpu, *others] == ["cpu", "a100", "l40s", "h100", "h200", "b200", "rtx5090", "mi300x", "mi355x"]
    assert builtin_platform(cpu).is_cpu and not builtin_platform(cpu).features
    for platform in map(builtin_platform, others):
        assert platform.memory_bandwidth > 0
        assert platform.peak_tflops("bf16") > platform.peak_tflops("fp32")
        assert (platform.peak_tflops("fp8") is not None) == ("tensor_core:f8" in platform.features)
        assert {"lib:triton", "lib:gluon"} <= platform.features
        assert ("lib:aiter" in platform.features) == platform.is_amd
        assert ("lib:deep_gemm" in platform.features) == platform.is_nvidia


@pytest.mark.parametrize("target", [*TARGETS, *OTHER_TARGETS])
def test_a_target_has_the_platform_that_detection_would_give_it(target):
    platform = builtin_platform(target)
    assert "tensor_core:f16" in platform.features
    assert 64 << 10 <= platform.max_shared_memory_per_block <= platform.max_shared_memory_per_sm
    if platform.is_amd:
        arch, stepping = parse_gfx(target)
        assert (platform.arch_version, platform.sm_features) == (arch, amd_features(arch, stepping))
    else:
        assert platform.target == target


def test_builtin_names_ignore_case():
    assert builtin_platform(" H100 ") is H100


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: builtin_platform("h300"), ValueError, "'h300'.*h100, h200"),
        (lambda: H100.peak_tflops("half"), ValueError, "'half'.*bf16"),
        (lambda: ArchVersion("9", 0), TypeError, "major"),
        (lambda: InterconnectInfo("ring"), ValueError, "nvlink_full"),
        (lambda: CapabilityRequirement(vendors={"nvida"}), ValueError, "'nvida'.*nvidia"),
        (lambda: CapabilityRequirement(min_arch_version=9.0), TypeError, r"ArchVersion\(9, 0\)"),
        (lambda: CapabilityRequirement(required_features=[1]), TypeError, "set of names"),
        (lambda: CapabilityRequirement(ArchVersion(10, 0), ArchVersion(9, 0)), ValueError, "no platform could fit"),
    ],
)
def test_bad_input_names_the_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_requirements_are_normalised():
    loose = CapabilityRequirement((9, 0), required_features="memory:tma", vendors=["NVIDIA"])
    assert loose == CapabilityRequirement(ArchVersion(9, 0), None, frozenset({"memory:tma"}), frozenset({"nvidia"}))
    assert loose.satisfied_by(H100)
    assert str(loose) == "nvidia, arch >= 9.0, memory:tma"
    assert str(CapabilityRequirement()) == "any"


def test_every_unmet_part_gets_a_reason():
    hopper = CapabilityRequirement((9, 0), (9, 0), {"memory:tma", "lib:deep_gemm"}, {"nvidia"})
    assert hopper.unmet(H100) == []
    assert hopper.unmet(builtin_platform("b200")) == ["arch mismatch: needs 9.0, platform is 10.0"]
    assert hopper.unmet(builtin_platform("mi300x")) == [
        "vendor mismatch: needs nvidia, platform is amd",
        "missing features: lib:deep_gemm, memory:tma",
    ]


@pytest.mark.parametrize(("version", "fits"), [((9, 0), False), ((9, 4), True), ((9, 5), True), ((12, 0), False)])
def test_a_cdna_kernel_does_not_fit_a_radeon_with_a_higher_number(version, fits):
    platform = hand_built("amd", *version)
    assert CapabilityRequirement((9, 4), vendors={"amd"}).satisfied_by(platform) == fits
    assert CapabilityRequirement((9, 0), (12, 0), vendors={"amd"}).satisfied_by(platform)


@given(
    platform=st.sampled_from([builtin_platform(name) for name in builtin_platform_names()]),
    features=st.frozensets(st.sampled_from(sorted(H100.features)), max_size=3),
    vendors=st.frozensets(st.sampled_from(["nvidia", "amd", "cpu"])),
    bounds=st.lists(st.builds(ArchVersion, st.integers(8, 12), st.integers(0, 9)), min_size=2, max_size=2).map(sorted),
)
def test_a_requirement_holds_exactly_when_all_its_parts_do(platform, features, vendors, bounds):
    expected = (
        bounds[0] <= platform.arch_version <= bounds[1]
        and features <= platform.sm_features | platform.runtime_features
        and (not vendors or platform.vendor in vendors)
    )
    assert CapabilityRequirement(*bounds, features, vendors).satisfied_by(platform) == expected
