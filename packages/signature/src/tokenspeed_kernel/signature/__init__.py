"""Tensor formats, and the signatures by which kernels say what they accept. Works without torch."""

from tokenspeed_kernel.signature._dtype import DType, DTypeLike
from tokenspeed_kernel.signature._formats import ScaleFormat, TensorFormat, dense_tensor_format, tensor_format
from tokenspeed_kernel.signature._nearest import NearestSignature, nearest_signature
from tokenspeed_kernel.signature._sets import SignatureSet
from tokenspeed_kernel.signature._signature import FormatSignature, format_signature, format_signatures
from tokenspeed_kernel.signature._text import parse_signature

__all__ = [
    "DType",
    "DTypeLike",
    "FormatSignature",
    "NearestSignature",
    "ScaleFormat",
    "SignatureSet",
    "TensorFormat",
    "dense_tensor_format",
    "format_signature",
    "format_signatures",
    "nearest_signature",
    "parse_signature",
    "tensor_format",
]
