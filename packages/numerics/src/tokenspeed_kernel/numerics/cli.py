"""`python -m tokenspeed_kernel.numerics`: verify kernels against their ops' definitions."""

import argparse
import json
import os
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch

from tokenspeed_kernel.numerics.comparison import format_comparison
from tokenspeed_kernel.numerics.harness.results import CheckResult, Status
from tokenspeed_kernel.numerics.harness.text import did_you_mean
from tokenspeed_kernel.numerics.inputs import default_device
from tokenspeed_kernel.numerics.verify import verdict, verify_kernels
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels, misfits
from tokenspeed_kernel.signature import FormatSignature

__all__ = ["DTYPES", "discard_stdout", "main", "parse_scope", "parse_shapes"]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.float8_e4m3fn}


class _UsageError(ValueError):
    """The command line is wrong, as opposed to a kernel."""


def _parse_op(text: str) -> tuple[str, str]:
    family, _, mode = text.strip().partition(".")
    if not family or not mode:
        raise _UsageError(f"--op must be family.mode, such as gemm.mm; got {text!r}")
    return family, mode


def parse_shapes(text: str) -> list[dict[str, Any]]:
    advice = """--shapes must be a JSON object or an array of objects, such as '{"M": 1, "N": 256, "K": 512}'"""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _UsageError(f"{advice}: {error}") from None
    shapes = parsed if isinstance(parsed, list) else [parsed]
    if not shapes or not all(isinstance(shape, dict) for shape in shapes):
        raise _UsageError(f"{advice}; got {text}")
    return shapes


def parse_scope(args: argparse.Namespace) -> tuple[tuple[str, str] | None, list[dict[str, Any]] | None]:
    """The values of `--op` and `--shapes`."""
    op = None if args.op is None else _parse_op(args.op)
    shapes = None if args.shapes is None else parse_shapes(args.shapes)
    if shapes is not None and not (args.kernel or op):
        raise _UsageError("--shapes needs a kernel name or --op, because each op has its own sizes")
    return op, shapes


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tokenspeed_kernel.numerics", description="Verify kernels against their ops' definitions."
    )
    parser.add_argument("kernel", nargs="?", help="one kernel (default: all that run on this machine)")
    parser.add_argument("--op", metavar="FAMILY.MODE", help="only this op's kernels")
    parser.add_argument("--dtype", choices=list(DTYPES), help="only the signatures that store this dtype")
    parser.add_argument("--dtype-role", metavar="ROLE", help="the role that --dtype applies to (default: any)")
    parser.add_argument("--shapes", metavar="JSON", help="only these shapes: an object or an array of objects")
    parser.add_argument("--verbose", action="store_true", help="also show skipped cases, and name each case")
    return parser


def _require(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        hint = did_you_mean(name, known) or f"; there are {', '.join(sorted(known))}"
        raise LookupError(f"{kind} {name!r} is not registered{hint}")


def _kernels(name: str | None, op: tuple[str, str] | None, role: str | None) -> list[KernelSpec]:
    specs = KernelRegistry.get().list_kernels()
    if name:
        _require("kernel", name, {spec.name for spec in specs})
        specs = [spec for spec in specs if spec.name == name]
    else:
        if op:
            _require("op", ".".join(op), {f"{spec.family}.{spec.mode}" for spec in specs})
        platform = platform_for_device(default_device(None))
        specs = [s for s in specs if op in (None, (s.family, s.mode)) and not misfits(s, platform=platform)]
    if role and specs:
        _require("role", role, {name for s in specs for entry in s.format_signatures for name, _ in entry.roles})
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
    args = _parser().parse_args(argv)
    op, shapes = parse_scope(args)
    load_builtin_kernels()
    discover_plugins()
    try:
        specs = _kernels(args.kernel, op, args.dtype_role)
    except LookupError as error:
        print(f"[ERROR] {error}", file=sys.stderr)
        return 1
    # `fp8` is whichever e4m3 a kernel has.
    wanted = {DTYPES["fp8"], torch.float8_e4m3fnuz} if args.dtype == "fp8" else {DTYPES.get(args.dtype)}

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


def discard_stdout() -> None:
    """For when the reader, say `head`, has seen enough. This keeps the flush at exit quiet."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run() -> int:
    """`main` for a shell, where a malformed flag is a usage error rather than a traceback."""
    try:
        return main()
    except _UsageError as error:
        _parser().error(str(error))
    except BrokenPipeError:
        discard_stdout()
        return 1  # The run is unfinished, so it is not a pass.
