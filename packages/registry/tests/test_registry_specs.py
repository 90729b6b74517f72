"""Kernel specs, and the reasons why one does not fit."""

import copy
import pickle

import attrs
import pytest
import torch

from tokenspeed_kernel.platform import ArchVersion, CapabilityRequirement, builtin_platform
from tokenspeed_kernel.registry import (
    ErrorClass,
    KernelSpec,
    error_fn,
    misfits,
    ref_compatible_with_spec,
    spec_matches_shape_traits,
    spec_matches_traits,
)
from tokenspeed_kernel.signature import SignatureSet, dense_tensor_format, format_signature

BF16, FP16 = (format_signature(x=dense_tensor_format(dtype)) for dtype in (torch.bfloat16, torch.float16))


def spec(**fields):
    return KernelSpec(**{"name": "k", "family": "f", "mode": "m"} | fields)


def test_lone_values_and_lists_are_normalised():
    made = spec(traits={"hd": 128, "lay": "KN", "g": [1, 2]}, tags="latency", features=["x"], format_signatures=BF16)
    assert made.traits == {"hd": {128}, "lay": {"KN"}, "g": {1, 2}}
    assert (made.tags, made.features, made.format_signatures) == ({"latency"}, {"x"}, {BF16})
    assert spec_matches_traits(made, {"lay": "KN"})
    assert not spec_matches_traits(made, {"lay": "K"})
    assert spec(format_signatures=SignatureSet([BF16])) == spec(format_signatures=[BF16])


@pytest.mark.parametrize("values", [range(1, 3), iter([1, 2]), {1: 0, 2: 0}.keys(), {"a": 1, "b": 2}.values()])
def test_ranges_iterators_and_dict_views_give_a_trait_each_of_their_items(values):
    assert spec(traits={"g": values}).traits == {"g": {1, 2}}


def test_traits_cannot_change_after_the_spec_is_made():
    traits = {"hd": {128}}
    made = spec(traits=traits)
    traits["hd"].add(64)
    traits["new"] = {1}
    with pytest.raises(TypeError):
        made.traits["hd"] = frozenset({64})
    assert made.traits == {"hd": {128}}


def test_specs_can_be_copied_but_not_hashed():
    made = spec(traits={"blk": {(128, 128)}}, format_signatures=BF16)
    assert made == copy.deepcopy(made) == pickle.loads(pickle.dumps(made)) == attrs.evolve(made)
    with pytest.raises(TypeError):
        hash(made)


@pytest.mark.parametrize(
    ("fields", "error", "fragment"),
    [
        ({"traits": {"blk": (64, 128)}}, TypeError, "ambiguous"),
        ({"traits": {"blk": [128, 128]}}, TypeError, "ambiguous"),
        ({"traits": {"blk": [[128, 128]]}}, TypeError, "hashable"),
        ({"traits": ["hd"]}, TypeError, "must map names"),
        ({"tags": [1]}, TypeError, "tags must be"),
        ({"features": {"bias": False}}, TypeError, "features must be"),
        ({"format_signatures": None}, TypeError, "format_signatures"),
        ({"format_signatures": {torch.float16}}, TypeError, "FormatSignature"),
        ({"capability": "nvidia"}, TypeError, "CapabilityRequirement"),
        ({"priority": 1.5}, TypeError, "integer"),
        ({"name": ""}, ValueError, "name"),
        ({"solution": None}, TypeError, "solution must be a string"),
        ({"family": "gemm.mm"}, ValueError, "family and mode apart"),
        ({"weight_preprocessor": 3}, TypeError, "must be callable"),
    ],
)
def test_bad_fields_are_refused_at_once(fields, error, fragment):
    with pytest.raises(error, match=fragment):
        spec(**fields)


def test_signatures_are_looked_up_by_any_spelling_of_a_dtype():
    made = spec(format_signatures={BF16, FP16})
    assert made.format_signature_for_storage_dtype("bf16", "x") == BF16
    assert made.format_signatures_for_storage_dtype(torch.float16, ["x", "y"]) == (FP16,)
    assert made.format_signature_for_storage_dtype(torch.float16, "y") is None
    assert made.storage_dtypes_for_role("x") == {torch.bfloat16, torch.float16}
    with pytest.raises(ValueError, match="at least one"):
        made.storage_dtypes_for_role(())


def test_every_misfit_is_reported_with_its_reason():
    made = spec(
        solution="triton",
        capability=CapabilityRequirement(max_arch_version=ArchVersion(8, 9)),
        format_signatures=BF16,
        traits={"hd": {128, 64}},
    )
    assert misfits(made) == []
    assert misfits(made, platform=builtin_platform("a100"), format_signature=BF16, traits={"hd": 64, "z": 1}) == []
    found = misfits(
        made,
        platform=builtin_platform("h100"),
        format_signature=FP16,
        features={"bias"},
        solution="cutlass",
        traits={"hd": 256},
        tags="latency",
    )
    expected = {
        "platform": "arch mismatch",
        "signature": f"x: storage is torch.float16, needs torch.bfloat16 (nearest: {BF16})",
        "features": "missing features: the kernel lacks bias",
        "solution": "solution mismatch",
        "traits": "hd=256 requested, the kernel accepts {64, 128}",
        "tags": "lacks latency",
    }
    assert [misfit.kind for misfit in found] == list(expected)
    assert all(expected[misfit.kind] in misfit.message for misfit in found)
    assert "declares none" in misfits(spec(), format_signature=BF16)[0].message


@pytest.mark.parametrize(
    "request_",
    [{"platform": "h100"}, {"format_signature": torch.float16}, {"traits": ["hd"]}, {"traits": {"hd": {"a": 1}}}],
)
def test_a_malformed_request_is_an_error_not_a_misfit(request_):
    with pytest.raises(TypeError, match="must"):
        misfits(spec(), **request_)


@pytest.mark.parametrize(
    ("traits", "fits"),
    [
        ({"lay": {"KN"}}, True),
        ({"lay": {"KN", "KM"}}, False),
        ({"blk": (128, 128)}, True),
        ({"blk": [128, 128]}, True),
        ({"blk": 128}, False),
        ({"ispp": 192}, True),
        ({"ispp": 256}, True),
        ({"ispp": 100}, False),
        ({"ispp": "128"}, False),
    ],
)
def test_trait_matching(traits, fits):
    made = spec(traits={"lay": {"KN", "NK"}, "blk": {(128, 128)}, "ispp_alignment": {96, 128}})
    assert spec_matches_traits(made, traits) is fits
    assert spec_matches_traits(made, traits, require_all_traits=True) is fits
    assert (not misfits(made, traits=traits)) is fits


def test_an_undeclared_trait_passes_unless_all_are_required():
    assert spec_matches_traits(spec(), {"ispp": 7})
    assert not spec_matches_traits(spec(), {"ispp": 7}, require_all_traits=True)


@pytest.mark.parametrize("accepted", [{True}, {True, False}])
@pytest.mark.parametrize("size", [32, 48])
def test_shape_matching_agrees_with_requesting_the_alignment(accepted, size):
    made = spec(traits={"k_align_32": accepted})
    assert spec_matches_shape_traits(made, {"K": size}) == spec_matches_traits(made, {"k_align_32": size % 32 == 0})
    assert spec_matches_shape_traits(made, {"N": size})


def test_a_reference_needs_its_traits_declared_by_the_kernel():
    reference = spec(traits={"lay": {"KN"}})
    assert ref_compatible_with_spec(reference, spec(traits={"lay": {"KN", "NK"}, "hd": {1}}))
    assert not ref_compatible_with_spec(reference, spec(traits={"lay": {"NK"}}))
    assert not ref_compatible_with_spec(reference, spec())


@pytest.mark.parametrize("stand_in", [error_fn, ErrorClass])
def test_stand_ins_fail_when_called(stand_in):
    with pytest.raises(RuntimeError, match="Kernel implementation not found"):
        stand_in(1, x=2)
