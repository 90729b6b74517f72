"""The algebraic laws of signatures, their sets, their text and their sizes."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from tokenspeed_kernel.signature import (
    FormatSignature,
    ScaleFormat,
    SignatureSet,
    TensorFormat,
    nearest_signature,
    parse_signature,
)

dtypes = st.sampled_from([torch.bfloat16, torch.float32, torch.uint8, torch.float8_e4m3fn])
blocks = st.lists(st.integers(1, 5), min_size=1, max_size=2)
fixed_scales = st.builds(ScaleFormat, dtypes, st.sampled_from(["tensor", "channel"])) | st.builds(
    ScaleFormat, dtypes, st.just("block"), blocks
)
scales = fixed_scales | st.builds(ScaleFormat, dtypes, st.just("block"), st.none(), st.just(True))
formats = st.builds(TensorFormat, dtypes) | st.builds(
    TensorFormat, dtypes, st.sampled_from(["dense", "scaled-fp8", "mxfp4", "awq.v2"]), scales
)
# Three of the roles are words of the grammar.
roles = st.sampled_from(["a", "k_cache", "none", "empty", "scale"])
signatures = st.dictionaries(roles, formats, max_size=3).map(FormatSignature)

# Few enough for random sets and pairs to overlap.
FEW = [
    TensorFormat("bf16"),
    TensorFormat("fp16"),
    TensorFormat("uint8", "mxfp4", ScaleFormat("uint8", "block", (32,))),
]


def sets_over(*names):
    universe = list(SignatureSet.product(**dict.fromkeys(names, FEW)))
    return st.lists(st.sampled_from(universe), max_size=8).map(SignatureSet)


sets = sets_over("a", "b")
products = st.fixed_dictionaries({role: st.sets(st.sampled_from(FEW)) for role in "abc"})
comparable = signatures | st.fixed_dictionaries({"a": formats}).map(FormatSignature)


@given(signatures, st.data())
def test_role_order_and_dtype_spelling_do_not_matter(signature, data):
    shuffled = data.draw(st.permutations(signature.roles))
    respelt = FormatSignature([(role, TensorFormat(fmt.dtype.name, fmt.format, fmt.scale)) for role, fmt in shuffled])
    assert (respelt, hash(respelt), str(respelt)) == (signature, hash(signature), str(signature))


@given(signatures)
def test_signature_text_parses_back(signature):
    assert parse_signature(str(signature)).roles == signature.roles


@given(sets, st.lists(signatures, max_size=3))
def test_set_text_is_canonical_and_parses_back(some, others):
    members = [*some, *others]
    text = str(SignatureSet(members))
    assert SignatureSet.parse(text) == set(members)
    assert str(SignatureSet(reversed(members))) == text


@given(sets, sets)
def test_operators_agree_with_frozensets(a, b):
    x, y = frozenset(a), frozenset(b)
    for left, right in [(a, b), (a, y), (x, b)]:
        results = (left | right, left & right, left - right, left ^ right)
        assert results == (x | y, x & y, x - y, x ^ y)
        assert all(isinstance(result, SignatureSet) for result in results)
        assert (left <= right, left == right) == (x <= y, x == y)
    assert hash(a) == hash(x)
    assert list(a) == sorted(x, key=str)


@given(sets, sets, sets)
def test_boolean_laws(a, b, c):
    assert a & (b | c) == (a & b) | (a & c)
    assert a - (b | c) == (a - b) & (a - c)
    assert (a - b) | (a & b) == a
    assert (a <= b) == (a | b == b) == (not a - b)


@given(products, products)
def test_products_meet_role_by_role(p, q):
    product = SignatureSet.product(**p)
    assert len(product) == math.prod(map(len, p.values()))
    assert product & SignatureSet.product(**q) == SignatureSet.product(**{role: p[role] & q[role] for role in p})
    assert ";" not in str(product)
    assert all(product.formats_for(role) == (p[role] if product else set()) for role in p)


@given(sets_over("a"), sets_over("b"), sets_over("b"), sets_over("c"))
def test_multiplication_laws(a, b, b2, c):
    assert a * b == b * a
    assert (a * b) * c == a * (b * c)
    assert a * (b | b2) == a * b | a * b2
    assert a * SignatureSet.product() == a
    assert len(a * b) == len(a) * len(b)


def distance(a, b):
    return nearest_signature(a, [b]).distance


@given(comparable, comparable, comparable)
def test_distance_is_a_metric(a, b, c):
    assert distance(a, a) == 0
    assert (distance(a, b) == 0) == (a == b) == (a.roles == b.roles) == (not nearest_signature(a, [b]).differences)
    assert distance(a, b) == distance(b, a)
    assert distance(a, c) <= distance(a, b) + distance(b, c)


@given(comparable, st.lists(comparable, min_size=1, max_size=4))
def test_nearest_is_the_closest_member_in_any_order(wanted, supported):
    nearest = nearest_signature(wanted, supported)
    assert nearest.signature == min(supported, key=lambda member: (distance(wanted, member), str(member)))
    assert nearest == nearest_signature(wanted, reversed(supported))


shapes = st.lists(st.integers(0, 9), min_size=2, max_size=3).map(tuple)


@given(shapes, blocks)
def test_there_is_one_scale_per_block_that_holds_an_element(shape, block):
    fmt = TensorFormat("float8_e4m3fn", "mxfp8", ScaleFormat("fp32", "block", block))
    steps = [1] * (len(shape) - len(block)) + block
    used = {tuple(i // step for i, step in zip(index, steps, strict=True)) for index in indices(shape)}
    assert used == set(indices(fmt.scale_shape(shape)))


def indices(shape):
    return itertools.product(*map(range, shape))


@given(shapes, st.sampled_from(["uint8", "int16", "int32"]))
def test_packing_wastes_less_than_one_stored_element_per_row(shape, dtype):
    fmt = TensorFormat(dtype, "nvfp4")
    *leading, last = fmt.packed_shape(shape)
    assert tuple(leading) == shape[:-1]
    assert 0 <= last * fmt.dtype.itemsize * 8 - shape[-1] * 4 < fmt.dtype.itemsize * 8


@given(shapes, dtypes, st.sampled_from(["dense", "mxfp8", "mxfp4"]), fixed_scales)
def test_bytes_are_those_of_the_real_tensors_and_grow_with_the_shape(shape, dtype, name, scale):
    fmt = TensorFormat(dtype, name, scale)
    stored = torch.empty(fmt.packed_shape(shape), dtype=fmt.storage_dtype)
    scale_tensor = torch.empty(fmt.scale_shape(shape), dtype=scale.storage_dtype)
    assert fmt.nbytes(shape) == stored.nbytes + scale_tensor.nbytes
    assert fmt.nbytes(shape) <= fmt.nbytes([size + 1 for size in shape])
