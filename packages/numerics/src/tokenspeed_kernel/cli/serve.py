"""`tskernel serve`: transformers' OpenAI-compatible server, with the model optimized."""

from __future__ import annotations

import argparse

from tokenspeed_kernel.cli.options import running_device
from tokenspeed_kernel.cli.output import Outcome
from tokenspeed_kernel.integrations.transformers.serving import serve

_DTYPES = {"auto": "auto", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def run(args: argparse.Namespace) -> Outcome:
    if not 0 < args.port < 2**16:
        raise ValueError(f"--port must be from 1 to 65535, got {args.port}")
    if args.cache_memory is not None and not (args.continuous_batching and 0 < args.cache_memory <= 1):
        raise ValueError("--cache-memory takes a share above 0 and up to 1, and needs --continuous-batching")
    options = {
        "dtype": _DTYPES[args.dtype],
        "continuous_batching": args.continuous_batching,
        "cb_max_memory_percent": args.cache_memory,
    }
    serve(args.model, device=running_device(args).type, host=args.host, port=args.port, **options)
    return Outcome(f"Stopped serving {args.model}.", {"model": args.model})
