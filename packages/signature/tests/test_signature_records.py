"""Building, validating and sizing formats and signatures."""

import copy
import os
import pickle
import subprocess
import sys

import attrs
import pytest
import torch

from tokenspeed_kernel.signature import (
    DType,
    FormatSignature,
    ScaleFormat,
    SignatureSet,
    TensorFormat,
    dense_tensor_format,
    format_signature,
    format_signatures,
    nearest_signature,
    parse_signature,
    tensor_format,
)

FP8 = torch.float8_e4m3fn
BF16 = dense_tensor_format(torch.bfloat16)
FP16 = dense_tensor_format(torch.float16)
PER_TENSOR = tensor_format("scaled-fp8", FP8, scale=ScaleFormat(torch.float32, "tensor"))
PER_CHANNEL = tensor_format("scaled-fp8", FP8, scale=ScaleFormat(torch.float32, "channel"))
PER_BLOCK = tensor_format("mxfp8", FP8, scale=ScaleFormat(torch.float32, "block", (128, 128)))
MXFP4 = tensor_format("mxfp4", torch.uint8, scale=ScaleFormat(torch.uint8, "block", (32,)))
NVFP4 = tensor_format("nvfp4", torch.uint8, scale=ScaleFormat(FP8, "block", (16,)))
DYNAMIC = tensor_format("nvfp4", torch.uint8, scale=ScaleFormat(FP8, "block", dynamic_block_shape=True))


def test_every_torch_dtype_has_a_name_and_size_that_need_no_torch():
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        named = DType(str(dtype))
        assert (named, str(named), named.itemsize) == (DType(dtype), str(dtype), dtype.itemsize)
        assert TensorFormat(str(dtype)).storage_dtype is dtype


@pytest.mark.parametrize("spelling", ["bf16", "BF16", "bfloat16", "torch.bfloat16", DType("bf16")])
def test_dtype_spellings_are_one_format(spelling):
    assert {dense_tensor_format(spelling)} == {BF16}


@pytest.mark.parametrize(
    ("build", "error", "fragment"),
    [
        (lambda: tensor_format(torch.float16, "dense"), TypeError, "format name first"),
        (lambda: tensor_format("float16", "dense"), ValueError, "unknown storage dtype 'dense'"),
        (lambda: tensor_format("Dense", torch.float16), ValueError, "lower-case"),
        (lambda: tensor_format("fp8", FP8), ValueError, "ambiguous"),
        (lambda: tensor_format("scaled-fp8", FP8), ValueError, "requires scale"),
        (lambda: tensor_format("mxfp8", FP8, scale="block"), TypeError, "ScaleFormat"),
        (lambda: dense_tensor_format("bfloat61"), ValueError, "Did you mean 'bfloat16'"),
        (lambda: dense_tensor_format("fp8"), ValueError, "ambiguous"),
        (lambda: dense_tensor_format(float), TypeError, "torch dtype or its name"),
        (lambda: ScaleFormat(torch.float32, "chanel"), ValueError, "tensor, channel, block"),
        (lambda: ScaleFormat(torch.float32, "block"), ValueError, "requires block_shape"),
        (lambda: ScaleFormat(torch.float32, "block", (8,), True), ValueError, "mutually exclusive"),
        (lambda: ScaleFormat(torch.float32, "block", None, "yes"), TypeError, "True or False"),
        (lambda: ScaleFormat(torch.float32, "tensor", (8,)), ValueError, "only valid for block"),
        (lambda: ScaleFormat(torch.float32, "channel", None, True), ValueError, "only valid for block"),
        (lambda: ScaleFormat(torch.float32, "block", ()), ValueError, "positive dimensions"),
        (lambda: ScaleFormat(torch.float32, "block", (8, 0)), ValueError, "positive dimensions"),
        (lambda: ScaleFormat(torch.float32, "block", (1.5,)), TypeError, "sequence of integers"),
        (lambda: ScaleFormat(torch.float32, "block", 32), TypeError, "sequence of integers"),
        (lambda: format_signature(a=torch.float16), TypeError, "dense_tensor_format"),
        (lambda: format_signatures(("a", "a"), "dense", {FP8}), ValueError, "duplicate format role"),
        (lambda: format_signatures("a, b", "dense", {FP8}), ValueError, "one word"),
        (lambda: FormatSignature([BF16]), TypeError, "pairs"),
        (lambda: SignatureSet([BF16]), TypeError, "FormatSignature"),
        (lambda: SignatureSet("none"), TypeError, "SignatureSet.parse"),
        (lambda: SignatureSet.product(a="bf16"), TypeError, "got 'bf16'"),
        (lambda: SignatureSet.product(a=BF16) * SignatureSet.product(a=FP16), ValueError, "duplicate format role"),
        (lambda: parse_signature("a=dense[torch.float16]"), ValueError, "expected 'storage=' at column 9"),
        (lambda: parse_signature(f"a={BF16} | {FP16}"), ValueError, "expected the end"),
        (lambda: parse_signature(f"a={BF16}, a={BF16}"), ValueError, "duplicate format role"),
        (lambda: parse_signature(""), ValueError, "expected a role name"),
        (lambda: BF16.nbytes((4, -1)), ValueError, "negative"),
        (lambda: BF16.scale_shape((4, 4), block_shape=(2,)), ValueError, "only valid for block"),
        (lambda: PER_BLOCK.scale_shape((256,)), ValueError, "rank 2"),
        (lambda: DYNAMIC.nbytes((4, 64)), ValueError, "requires concrete block_shape"),
        (lambda: tensor_format("awq", torch.int32).packed_shape((4, 64)), ValueError, "packing of 'awq' is unknown"),
    ],
)
def test_bad_input_is_refused_with_its_cause(build, error, fragment):
    with pytest.raises(error, match=fragment):
        build()


def test_text_forms():
    assert str(FormatSignature(())) == "none"
    assert str(format_signature(w=MXFP4, a=FP16)) == (
        "a=dense[storage=torch.float16], w=mxfp4[storage=torch.uint8, scale(block, storage=torch.uint8, block=(32,))]"
    )
    assert str(PER_TENSOR.scale) == "scale(tensor, storage=torch.float32)"
    assert str(SignatureSet.product(a=[FP16, BF16], b=BF16)) == f"a={BF16} | {FP16}, b={BF16}"
    assert parse_signature(" b = dense[storage=fp16],\na=dense[ storage = bf16 ]") == format_signature(a=BF16, b=FP16)


def test_one_role_or_dtype_need_not_be_wrapped():
    expected = {format_signature(weight=BF16)}
    assert format_signatures("weight", "dense", torch.bfloat16) == expected
    assert format_signatures("weight", "dense", "bf16") == expected


def test_records_are_frozen_and_can_be_evolved():
    with pytest.raises(AttributeError):
        BF16.storage_dtype = torch.float16
    assert attrs.evolve(BF16, storage_dtype=torch.float16) == FP16
    assert attrs.evolve(format_signature(a=BF16), roles={"a": FP16}) == format_signature(a=FP16)
    assert ScaleFormat(torch.float32, "block", [128, 128]) == PER_BLOCK.scale


@pytest.mark.parametrize(
    ("fmt", "shape", "packed", "scales", "nbytes"),
    [
        (BF16, (3, 5), (3, 5), None, 30),
        (BF16, (), (), None, 2),
        (PER_TENSOR, (3, 5), (3, 5), (1,), 15 + 4),
        (PER_CHANNEL, (2, 3, 5), (2, 3, 5), (2, 3), 30 + 24),
        (PER_BLOCK, (129, 257), (129, 257), (2, 3), 129 * 257 + 24),
        (PER_BLOCK, (4, 128, 128), (4, 128, 128), (4, 1, 1), 65536 + 16),
        (PER_BLOCK, (0, 256), (0, 256), (0, 2), 0),
        (MXFP4, (8, 64), (8, 32), (8, 2), 256 + 16),
        (MXFP4, (2, 33), (2, 17), (2, 2), 34 + 4),
        (NVFP4, (2, 8, 48), (2, 8, 24), (2, 8, 3), 384 + 48),
        (attrs.evolve(MXFP4, storage_dtype=torch.int32), (2, 36), (2, 5), (2, 2), 40 + 4),
    ],
)
def test_sizes(fmt, shape, packed, scales, nbytes):
    assert (fmt.packed_shape(shape), fmt.scale_shape(shape), fmt.nbytes(shape)) == (packed, scales, nbytes)


def test_a_given_block_takes_the_place_of_the_formats_own():
    assert PER_BLOCK.scale_shape((7, 300), block_shape=(1, 128)) == (7, 3)
    assert DYNAMIC.nbytes((2, 8, 48), block_shape=(16,)) == NVFP4.nbytes((2, 8, 48))


def test_nearest_prefers_a_cast_to_another_quantization():
    supported = [format_signature(a=fmt, b=fmt) for fmt in (PER_BLOCK, BF16, PER_TENSOR)]
    nearest = nearest_signature(format_signature(a=FP16, b=BF16), supported)
    assert nearest.signature == supported[1]
    assert nearest.differences == ("a: storage is torch.float16, needs torch.bfloat16",)
    nearest = nearest_signature(format_signature(a=PER_CHANNEL, b=PER_TENSOR), supported)
    assert nearest.differences == ("a: scale granularity is channel, needs tensor",)
    nearest = nearest_signature(format_signature(a=BF16, w=BF16), supported)
    assert nearest.differences == ("b: role is required", "w: role is not accepted")
    assert nearest_signature(supported[0], []) is None


def test_copies_are_equal():
    signatures = SignatureSet.product(a=[BF16, PER_BLOCK], b=DYNAMIC)
    for value in (signatures, *signatures, DYNAMIC):
        assert {copy.copy(value), copy.deepcopy(value), pickle.loads(pickle.dumps(value))} == {value}


WITHOUT_TORCH = """
import pickle, sys
sys.modules["torch"] = None
from tokenspeed_kernel.signature import *

received, text = pickle.load(sys.stdin.buffer)
built = format_signature(
    a=dense_tensor_format("bf16"), b=tensor_format("mxfp4", "uint8", scale=ScaleFormat("uint8", "block", (32,)))
)
assert len({received, built, parse_signature(text)}) == 1
assert built.storage_dtype_for("a") == DType("bfloat16") and built.storage_dtype_for("a").itemsize == 2
assert built.format_for("b").nbytes((8, 64)) == 272
assert nearest_signature(received, SignatureSet.parse(text)).differences == ()
pickle.dump({built: "found"}, sys.stdout.buffer)
"""


def test_signatures_cross_to_a_process_without_torch_and_with_other_hashes():
    signature = format_signature(a=BF16, b=MXFP4)
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH],
        input=pickle.dumps((signature, str(signature))),
        capture_output=True,
        env=os.environ | {"PYTHONHASHSEED": "12345"},
    )
    assert result.returncode == 0, result.stderr.decode()
    table = pickle.loads(result.stdout)
    assert table[signature] == "found"
    assert next(iter(table)).storage_dtype_for("a") is torch.bfloat16
