"""Tensor formats, and the signatures by which kernels say what they accept. Works without torch."""

from tokenspeed_kernel.signature.dtype import DType, DTypeLike
from tokenspeed_kernel.signature.formats import (
    FormatSignature,
    ScaleFormat,
    TensorFormat,
    dense_tensor_format,
    format_signature,
    format_signatures,
    tensor_format,
)
from tokenspeed_kernel.signature.names import did_you_mean, near_names
from tokenspeed_kernel.signature.parser import parse_signature
from tokenspeed_kernel.signature.sets import NearestSignature, SignatureSet, nearest_signature

__all__ = [
    "DType",
    "DTypeLike",
    "FormatSignature",
    "NearestSignature",
    "ScaleFormat",
    "SignatureSet",
    "TensorFormat",
    "dense_tensor_format",
    "did_you_mean",
    "format_signature",
    "format_signatures",
    "near_names",
    "nearest_signature",
    "parse_signature",
    "tensor_format",
]
