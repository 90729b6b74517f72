"""`tskernel warmup`: compile a model's kernels ahead, so that serving it compiles nothing."""

from __future__ import annotations

import argparse

import attrs
import torch

from tokenspeed_kernel.benchmark.config import SAMPLING_FORMS
from tokenspeed_kernel.benchmark.console import progress
from tokenspeed_kernel.cli.options import chosen_platform, running_device
from tokenspeed_kernel.cli.output import Outcome, counted, fitted_table, wrap
from tokenspeed_kernel.cli.workloads import chosen_model, chosen_sizes
from tokenspeed_kernel.workloads import WarmUp, warm_up

_PDL = {"both": None, "on": True, "off": False}
_SAMPLING = {"both": SAMPLING_FORMS, **{form: (form,) for form in SAMPLING_FORMS}, "none": ()}


def run(args: argparse.Namespace) -> Outcome:
    device, platform = running_device(args), chosen_platform(args)
    model, sizes = chosen_model(args), chosen_sizes(args, platform)
    try:
        with progress() as update:
            done = warm_up(
                model, device, **sizes, pdl=_PDL[args.pdl], sampling=_SAMPLING[args.sampling], on_progress=update
            )
    except (MemoryError, RuntimeError) as error:
        # torch has no type of its own for the host's memory.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise ValueError(
            f"one layer of {model.name} does not fit the free memory of {platform.device_name}; give the engine's "
            "--tp, or a smaller --prefill"
        ) from error

    requests, tokens = max(sizes["batches"], default=0), max(sizes["prefills"], default=0)
    limits = f"up to {counted(requests, 'request')}, with prompts of up to {counted(tokens, 'token')}"
    lines = [f"Platform: {platform.device_name}", wrap(f"Model: {model.name}, tp={model.tp}; {limits}"), ""]
    summary = f"Ran {counted(done.steps, 'step')} in {done.seconds:.1f} s."
    if platform.is_cpu:
        summary += " A CPU compiles nothing: run this on the GPU that will serve."
    else:
        lines += [_table(done), ""]
        summary += f" Triton compiled {counted(sum(done.compiled.values()), 'variant')}"
        summary += f" and had {sum(done.loaded.values())} in its cache."
    data = {"platform": platform.device_name, "model": model.name, "tp": model.tp}
    data |= {"max_batch": requests, "max_prefill": tokens, **attrs.asdict(done)}
    return Outcome("\n".join([*lines, wrap(summary)]), data)


def _table(done: WarmUp) -> str:
    names = sorted(done.compiled | done.loaded)
    rows = [[name, str(done.compiled.get(name, 0)), str(done.loaded.get(name, 0))] for name in names]
    return fitted_table(["Triton kernel", "Compiled", "Cached"], rows, right=["Compiled", "Cached"])
