"""`python -m tokenspeed_kernel.numerics`: verify kernels against their ops' definitions."""

import sys
from collections.abc import Sequence

import torch

from tokenspeed_kernel.cli.command import module_parser
from tokenspeed_kernel.cli.options import kernels_named, module_scope
from tokenspeed_kernel.numerics.comparison import format_comparison
from tokenspeed_kernel.numerics.definition import dtype_option
from tokenspeed_kernel.numerics.harness.results import CheckResult, Status
from tokenspeed_kernel.numerics.inputs import default_device
from tokenspeed_kernel.numerics.verify import verdict, verify_kernels
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.registry import KernelSpec, load_builtin_kernels, misfits
from tokenspeed_kernel.signature import FormatSignature, did_you_mean

__all__ = ["main"]


def _kernels(name: str | None, op: str | None, role: str | None) -> list[KernelSpec]:
    """One that is named is kept even if it cannot run here, so that the reason is shown."""
    platform = platform_for_device(default_device(None))
    specs = kernels_named(name) if name else kernels_named(op, ops_only=True)
    specs = [spec for spec in specs if spec.name == name or not misfits(spec, platform=platform)]
    roles = sorted({known for spec in specs for signature in spec.format_signatures for known, _ in signature.roles})
    if role and specs and role not in roles:
        hint = did_you_mean(role, roles) or f" There are {', '.join(roles)}"
        raise ValueError(f"role {role!r} is not registered.{hint}")
    return specs


def _dtypes(signature: FormatSignature, role: str | None) -> list[torch.dtype]:
    return [operand.storage_dtype for name, operand in signature.roles if role in (None, name)]


def _describe(result: CheckResult, label: str, verbose: bool) -> str:
    if verbose or result.status is not Status.PASSED:
        label = f"{label} ({result.format} {result.case.label})".replace(" )", ")")
    if result.comparison:
        return format_comparison(result.comparison, label)
    return f"[{'ERROR' if result.status is Status.ERROR else 'SKIP'}] {label}: {result.reason}"


def main(argv: Sequence[str] | None = None) -> int:
    """0 if every kernel passed, else 1. A malformed `--op` or `--shapes` raises ValueError."""
    parser = module_parser("tokenspeed_kernel.numerics", "Verify kernels against their ops' definitions.")
    parser.add_argument("--verbose", action="store_true", help="also show skipped cases, and name each case")
    args = parser.parse_args(argv)
    op, shapes = module_scope(args)
    load_builtin_kernels()
    discover_plugins()
    try:
        specs = _kernels(args.kernel, op, args.dtype_role)
    except ValueError as error:
        print(f"[ERROR] {error}", file=sys.stderr)
        return 1
    # `fp8` is whichever e4m3 a kernel has.
    wanted = {dtype_option(name) for name in (["fp8", "fp8-fnuz"] if args.dtype == "fp8" else [args.dtype]) if name}

    def chosen(spec: KernelSpec, signature: FormatSignature) -> bool:
        dtypes = _dtypes(signature, args.dtype_role)
        return bool(wanted.intersection(dtypes)) if args.dtype else bool(dtypes or not args.dtype_role)

    def show(done: int, total: int, result: CheckResult) -> None:
        if args.verbose or result.status is not Status.SKIPPED:
            dtype = next(iter(_dtypes(result.signature, args.dtype_role)), None)
            print(_describe(result, f"{result.op}:{dtype}:{result.kernel}[{done - 1}]", args.verbose), flush=True)

    specs = [spec for spec in specs if any(chosen(spec, signature) for signature in spec.format_signatures)]
    if not specs:
        print("[ERROR] nothing was checked: no kernel for this machine has such a signature", file=sys.stderr)
        return 1
    failed = []
    for spec in specs:
        results = verify_kernels([spec], signatures=chosen, shapes=shapes, progress=show)
        if problems := verdict(results):
            failed.append(spec.name)
            if all(result.status is Status.SKIPPED for result in results):
                print(f"[ERROR] {spec.name}: {problems[0]}")
    print(f"{len(specs) - len(failed)} of {len(specs)} kernels passed" + "".join(f"\n  not {name}" for name in failed))
    return int(bool(failed))
