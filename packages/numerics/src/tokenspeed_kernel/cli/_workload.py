"""The options that say which calls a command works on: those of a model, or those of a shape capture."""

from __future__ import annotations

import argparse
from typing import Any

import torch

from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.workloads import WEIGHT_FORMATS, Model, captured_workloads, load_model, model_workloads
from tokenspeed_kernel.workloads.model import CONTEXT, PAGE_SIZE, step_sizes

_MODEL_ONLY = ("tp", "batch", "prefill", "context", "page_size", "dtype", "kv_dtype", "weights")
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def add_workload_options(parser: argparse.ArgumentParser, *, shapes_file: bool = True) -> None:
    """Without `shapes_file`, `--model` is required."""
    group = parser.add_argument_group("workload")
    source = group.add_mutually_exclusive_group() if shapes_file else group
    source.add_argument(
        "--model", required=not shapes_file, metavar="MODEL", help="a Hugging Face config: a folder, file or hub name"
    )
    if shapes_file:
        source.add_argument(
            "--shapes-file", action="append", metavar="PATH", help="a shape capture; may be repeated, one for each rank"
        )
    group.add_argument("--tp", type=_size, metavar="N", help="tensor-parallel ranks (default: 1)")
    group.add_argument(
        "--batch",
        type=_sizes,
        action="extend",
        metavar="SIZES",
        help="requests in a decode step, such as 1,8,64, or none (default: the powers of two to 256; 1,8 on a CPU)",
    )
    group.add_argument(
        "--prefill",
        type=_sizes,
        action="extend",
        metavar="SIZES",
        help="tokens in a prefill, or none (default: 512,1024,2048,4096,8192; 32 on a CPU)",
    )
    group.add_argument("--context", type=_size, metavar="N", help=f"keys of a decoding request (default: {CONTEXT})")
    group.add_argument("--page-size", type=_size, metavar="N", help=f"tokens in a cache page (default: {PAGE_SIZE})")
    group.add_argument("--dtype", type=str.lower, choices=_DTYPES, help="of the activations (default: the config's)")
    group.add_argument(
        "--kv-dtype", type=str.lower, choices=("auto", "fp8"), help="of the KV cache (default: auto, the model's)"
    )
    group.add_argument(
        "--weights",
        type=str.lower,
        choices=WEIGHT_FORMATS,
        metavar="FORMAT",
        help=f"in place of the config's quantization: {', '.join(WEIGHT_FORMATS)}",
    )


def chosen_workloads(args: argparse.Namespace, platform: PlatformInfo) -> list[Workload] | None:
    """None if there is neither `--model` nor `--shapes-file`."""
    if args.model is not None:
        return model_workloads(chosen_model(args), platform, **chosen_sizes(args, platform))
    for name in _MODEL_ONLY:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --model")
    paths = getattr(args, "shapes_file", None)
    return captured_workloads(paths, platform) if paths else None


def chosen_model(args: argparse.Namespace) -> Model:
    return load_model(args.model, tp=args.tp or 1, weights=args.weights, dtype=_DTYPES.get(args.dtype))


def chosen_sizes(args: argparse.Namespace, platform: PlatformInfo) -> dict[str, Any]:
    """The keywords that `model_workloads` and `warm_up` share."""
    batches, prefills = (sorted(set(sizes)) for sizes in step_sizes(platform, args.batch, args.prefill))
    if not batches and not prefills:
        raise ValueError("--batch none and --prefill none leave nothing to run")
    return {
        "batches": batches,
        "prefills": prefills,
        "context": args.context or CONTEXT,
        "page_size": args.page_size or PAGE_SIZE,
        "kv_dtype": None if args.kv_dtype == "auto" else args.kv_dtype,
    }


def _size(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _sizes(text: str) -> list[int]:
    if text.strip().lower() == "none":
        return []
    return [_size(entry) for entry in text.replace(",", " ").split() or [text]]
