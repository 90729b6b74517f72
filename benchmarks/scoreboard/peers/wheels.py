"""Which releases the peers come from, and where each file that is needed goes. This needs no torch.

vLLM and SGLang are not installed, since each pins hundreds of packages. Their compiled libraries load alone.
"""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

ENV_VAR = "TOKENSPEED_KERNEL_PEERS_DIR"
DEFAULT_HELP = f"${ENV_VAR}, else in the user's cache"

# The releases that are built for torch 2.11 and CUDA 13. Humming reads its cubins with pyelftools.
VERSIONS = {
    "vllm": "0.26.0",
    "sglang": "0.5.16",
    "sglang-kernel": "0.4.5",
    "humming-kernels": "0.1.10",
    "pyelftools": "0.33",
}

SITE = "site"  # the folder of what is imported as a package

# By the namespace in `torch.ops` that each fills.
LIBRARIES = {
    "_C": "vllm/_C_stable_libtorch.abi3.so",
    "_moe_C": "vllm/_moe_C_stable_libtorch.abi3.so",
    "_flashmla_C": "vllm/_flashmla_C.abi3.so",
    "_vllm_fa3_C": "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so",
    "sgl_kernel": "sgl_kernel/common_ops.abi3.so",
}

_MOE, _QUANTIZATION = "vllm/model_executor/layers/fused_moe", "vllm/model_executor/layers/quantization/utils"
# vLLM's Python files, by their module's name.
SOURCES = {
    "fused_moe": f"{_MOE}/fused_moe.py",
    "marlin_utils": f"{_QUANTIZATION}/marlin_utils.py",
    "marlin_utils_fp4": f"{_QUANTIZATION}/marlin_utils_fp4.py",
    "mxfp4_utils": f"{_QUANTIZATION}/mxfp4_utils.py",
    "topk_topp_triton": "vllm/v1/sample/ops/topk_topp_triton.py",
}

_VLLM_TUNED, _SGLANG_TUNED = f"{_MOE}/configs", "sglang/srt/layers/moe/moe_runner/triton_utils/configs"
_CARD, _FP8 = "E=128,N=768,device_name=NVIDIA", "dtype=fp8_w8a8,block_shape"
# The tiles that the two engines have tuned for Qwen3-30B-A3B's experts on Hopper: by format, and then by origin.
MOE_CONFIGS = {
    "bf16": {
        "vllm-h200": f"{_VLLM_TUNED}/{_CARD}_H200.json",
        "sglang-h100": f"{_SGLANG_TUNED}/triton_3_2_0/{_CARD}_H100_80GB_HBM3.json",
        "sglang-h200": f"{_SGLANG_TUNED}/triton_3_6_0/{_CARD}_H200.json",
    },
    "fp8-block": {
        "vllm-h200": f"{_VLLM_TUNED}/{_CARD}_H200,{_FP8}=[128,128].json",
        "sglang-h200": f"{_SGLANG_TUNED}/triton_3_2_0/{_CARD}_H200,{_FP8}=[128, 128].json",
    },
}


def moe_config_file(form: str, origin: str) -> str:
    return f"moe_configs/{form}.{origin}.json"


def _moe_configs(engine: str) -> dict[str, str]:
    return {
        member: moe_config_file(form, origin)
        for form, members in MOE_CONFIGS.items()
        for origin, member in members.items()
        if origin.startswith(engine)
    }


# For each wheel, the place in the peers' folder of each member. A name that ends in a slash stands for a whole tree.
CONTENTS = {
    "vllm": {
        **{name: name for name in (*LIBRARIES.values(), *SOURCES.values()) if name.startswith("vllm/")},
        **_moe_configs("vllm"),
        "vllm/third_party/triton_kernels/": f"{SITE}/triton_kernels/",
    },
    "sglang": _moe_configs("sglang"),
    "sglang-kernel": {"sgl_kernel/sm90/common_ops.abi3.so": LIBRARIES["sgl_kernel"]},
    "humming-kernels": {"humming/": f"{SITE}/humming/"},
    "pyelftools": {"elftools/": f"{SITE}/elftools/"},
}


def folder() -> Path:
    return Path(os.environ.get(ENV_VAR) or platformdirs.user_cache_path("tokenspeed-kernel") / "peers")
