"""Launch kernels on their small cases, with no reference, for a memory checker to watch.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python scripts/launch_cases.py 'triton_m[hl]a_*'

Without that variable PyTorch packs tensors into large blocks, and an access past one tensor's end goes unseen.
"""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import re
from collections.abc import Iterator

import torch

import plain_arrivals
from tokenspeed_kernel.numerics.check import case_misfits, make_inputs
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels, misfits
from tokenspeed_kernel.signature import FormatSignature

_MOST_BYTES = 8 << 20


def small_cases(patterns: list[str], platform: PlatformInfo) -> Iterator[tuple[KernelSpec, FormatSignature, Case]]:
    for spec in sorted(KernelRegistry.get().list_kernels(), key=lambda spec: spec.name):
        if misfits(spec, platform=platform) or not any(fnmatch.fnmatch(spec.name, pattern) for pattern in patterns):
            continue
        definition = get_definition(spec.family, spec.mode)
        for signature in sorted(spec.format_signatures, key=str):
            for case in definition.cases(spec, signature, platform):
                if case.run or "2^31" in case.name or case_misfits(spec, signature, case, platform):
                    continue
                cost = definition.cost(signature, case.params)
                if cost is None or cost.bytes <= _MOST_BYTES:
                    yield spec, signature, case


def launch(cases: list[tuple[KernelSpec, FormatSignature, Case]], device: str) -> None:
    for spec, signature, case in cases:
        print(spec.name, get_definition(spec.family, spec.mode).format_name(signature), case.label, flush=True)
        kernel = KernelRegistry.get().get_impl(spec.name)
        assert kernel is not None
        kernel(**make_inputs(spec, signature, case, device=device))
        if device == "cuda":
            torch.cuda.synchronize()
    print(f"Launched {len(cases)} cases")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="+", help="names, which may hold * and [...]")
    parser.add_argument("--cases", default="", metavar="REGEX", help="only the cases whose name holds a match")
    parser.add_argument("--share", nargs=2, type=int, default=(0, 1), metavar=("I", "N"), help="the I-th of N shares")
    parser.add_argument("--plain-arrivals", action="store_true", help="for racecheck on the Gluon attention kernels")
    arguments = parser.parse_args()

    load_builtin_kernels()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    found = small_cases(arguments.kernels, platform_for_device(device))
    cases = [(spec, signature, case) for spec, signature, case in found if re.search(arguments.cases, case.name)]
    if not cases:
        parser.error("no small case of a kernel that runs here matches")
    index, shares = arguments.share
    with plain_arrivals.in_force() if arguments.plain_arrivals else contextlib.nullcontext():
        launch(cases[len(cases) * index // shares : len(cases) * (index + 1) // shares], device)


if __name__ == "__main__":
    main()
