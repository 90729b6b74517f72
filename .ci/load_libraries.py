"""Loads the named vendor libraries as a kernel's first call would, and fails if one does not load. Needs no GPU."""

import importlib
import inspect
import sys

import torch

from tokenspeed_kernel.platform import installed_libraries, load_library


def check_deep_gemm() -> None:
    deep_gemm = load_library("deep_gemm")
    inspect.signature(deep_gemm.fp8_gemm_nt).bind("a", "b", "out", compiled_dims="nk")


def check_flashinfer() -> None:
    for part in "flashinfer", "flashinfer_moe", "flashinfer_fp4":
        load_library(part)
    # Importing it loads no module of its own, so build a small one.
    importlib.import_module("flashinfer.jit.activation").gen_act_and_mul_module("silu").build_and_load()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        version = installed_libraries()[name]
        {"deep_gemm": check_deep_gemm, "flashinfer": check_flashinfer}[name]()
        print(f"{name} {version} loads with torch {torch.__version__}")
