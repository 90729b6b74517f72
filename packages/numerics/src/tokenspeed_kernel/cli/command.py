"""The command line: every command's arguments, and running one. Help must be quick, so nothing here imports torch."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import sys
from collections.abc import Callable, Sequence
from importlib import metadata

from tokenspeed_kernel.benchmark.compare import DEFAULT_THRESHOLD
from tokenspeed_kernel.benchmark.config import CONTEXT, PAGE_SIZE, SAMPLING_FORMS
from tokenspeed_kernel.benchmark.weight_formats import WEIGHT_FORMATS
from tokenspeed_kernel.cli.output import Outcome, chatter_to_stderr, discard_stdout, exit_status, tell
from tokenspeed_kernel.platform import OTHER_TARGETS, TARGETS, builtin_platform_names
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.registry import load_builtin_kernels
from tokenspeed_kernel.selection import SelectionObjective
from tokenspeed_kernel.selection.files import printable_lines
from tokenspeed_kernel.signature import did_you_mean

Parser = argparse.ArgumentParser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `tskernel` and gives its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    if arguments and arguments[0] not in COMMANDS and (hint := did_you_mean(arguments[0], COMMANDS)):
        parser.error(f"unknown command {arguments[0]!r}.{hint}")
    args = parser.parse_args(arguments)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    return exit_status(f"tskernel {args.command}", lambda: _run(args))


def _run(args: argparse.Namespace) -> int:
    with chatter_to_stderr():
        load_builtin_kernels()
        discover_plugins()
        outcome: Outcome = importlib.import_module(f"{__package__}.{args.command}").run(args)
    text = json.dumps(outcome.data, indent=2, allow_nan=False) if args.json else printable_lines(outcome.text)
    try:
        print(text, flush=True)
    except BrokenPipeError:  # The work is done, so its outcome stands.
        discard_stdout()
    if outcome.failure:
        tell(f"tskernel {args.command}: {outcome.failure}")
    return 1 if outcome.failure else 0


def _parser() -> Parser:
    parser = Parser(
        prog="tskernel",
        description="Which kernel runs for an op, why, whether it is right, and how fast it is.",
        epilog="Exit status: 0 on success, 1 on a failure or when nothing was checked, 2 on bad input.",
    )
    parser.add_argument("--version", action="version", version=f"tskernel {_version()}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    platforms = ", ".join(builtin_platform_names())
    for name, (add_arguments, text) in COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text)
        add_arguments(command)
        command.add_argument("--platform", metavar="NAME", help=f"one of {platforms}; what runs kernels takes only cpu")
        command.add_argument("--json", action="store_true", help="print JSON, and nothing else, on stdout")
    return parser


def _version() -> str:
    for name in "tskernel", "tskernel-numerics":  # The bundle, or this layer.
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return "(not installed)"


def _list(parser: Parser) -> None:
    _add_target(parser, "only this op or family; a kernel's name shows all that it declares")


def _explain(parser: Parser) -> None:
    _add_target(parser, "an op, such as rmsnorm or gemm.mm; with --model, only its calls", metavar="OP")
    _add_cases(parser)
    _add_objective(parser)
    parser.add_argument("--solution", metavar="NAME", help="only kernels of this solution, such as triton")
    _add_flag(parser, "--verbose", "every score, time and rejection, for each format and shape")
    add_workload_options(parser, shapes_file=False)


def _verify(parser: Parser) -> None:
    _add_target(parser, "an op, a family or a kernel (default: every kernel)")
    _add_cases(parser)
    _add_flag(parser, "--verbose", "a line for every case")
    _add_flag(parser, "--record", "keep the outcome: what passed needs no check before its first use")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes that share the device (default: 1)")


def _compile(parser: Parser) -> None:
    parser.add_argument("names", nargs="*", metavar="OP|KERNEL", help="ops, families or kernels (default: all)")
    parser.add_argument(
        "--target",
        action="append",
        dest="targets",
        metavar="T",
        help=f"{', '.join(TARGETS)}, or all for those; also {', '.join(OTHER_TARGETS)}. "
        "May be repeated (default: this machine's GPU, or all without one)",
    )
    _add_shapes(parser)
    efforts = parser.add_mutually_exclusive_group()
    for name, text in (
        ("quick", "fewer calls: only the size that a kernel is meant for, and float32 only if it takes nothing else"),
        ("exhaustive", "every format, case of verification and launch that tuning may try"),
    ):
        efforts.add_argument(f"--{name}", action="store_const", const=name, dest="effort", help=text)
    parser.add_argument("--jobs", type=int, metavar="N", help="compiling processes (default: one a core, up to 16)")
    _add_flag(parser, "--verbose", "a line for every launch")


def _bench(parser: Parser) -> None:
    _add_target(parser, "an op or a family (default: every op); a kernel is timed beside the selected one")
    _add_cases(parser)
    _add_flag(parser, "--all-kernels", "time every kernel that fits, not only the selected")
    parser.add_argument("--no-verify", action="store_false", dest="verify", help="only time")
    parser.add_argument("--export", metavar="PATH", help="also write the results as JSON")
    parser.add_argument(
        "--compare", metavar="OLD", help="fail on a regression from this results file; alone, runs the file's cases"
    )
    allowed = f"the slow-down that --compare allows (default: {DEFAULT_THRESHOLD:.0%}%)"
    parser.add_argument("--threshold", metavar="PERCENT", help=allowed)
    add_workload_options(parser)


def _tune(parser: Parser) -> None:
    _add_target(parser, "only this op or family", metavar="OP")
    _add_cases(parser)
    _add_objective(parser)
    _add_flag(parser, "--force", "measure again what the tuning file has already")
    _add_flag(parser, "--eager", "count the cost of launching, as without CUDA graphs")
    _add_flag(parser, "--verbose", "list the choice for every shape class")
    add_workload_options(parser)


def _warmup(parser: Parser) -> None:
    add_workload_options(parser, shapes_file=False, required=True)
    parser.add_argument(
        "--pdl", choices=("both", "on", "off"), default="both", help="the engine's enable_pdl (default: both)"
    )
    parser.add_argument(
        "--sampling",
        choices=("both", *SAMPLING_FORMS, "none"),
        default="both",
        help="how the engine gives temperature, top_k, top_p and min_p; none for greedy only (default: both)",
    )


def _report(parser: Parser) -> None:
    parser.add_argument("results", nargs="+", metavar="RESULTS", help="a file from `tskernel bench --export`")
    parser.add_argument("-o", "--output", metavar="PAGE", help="default: the first file's path, ending in .html")


def _serve(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face model: a folder or hub name")
    parser.add_argument("--host", default="localhost", help="the server has no authentication (default: localhost)")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="default: 8000")
    dtypes = "auto", "bf16", "fp16", "fp32"
    parser.add_argument("--dtype", type=str.lower, choices=dtypes, default="auto", help="default: auto, the model's")
    _add_flag(parser, "--continuous-batching", "run requests together, rather than one after another")
    text = "with --continuous-batching, the share of free memory for its cache, such as 0.5 (default: most of it)"
    parser.add_argument("--cache-memory", type=float, metavar="SHARE", help=text)


# Each is a module of this package, with `run(args) -> Outcome`.
COMMANDS: dict[str, tuple[Callable[[Parser], None], str]] = {
    "info": (lambda parser: None, "Show the device, its kernel libraries and the plugins."),
    "list": (_list, "List the kernels, whether each can run on the device, and what has been shown of it there."),
    "explain": (_explain, "Say which kernel an op, or each call of a model, would run, and why."),
    "verify": (_verify, "Check kernels against their op's reference, on ordinary and awkward inputs."),
    "compile": (_compile, "Compile the Triton and Gluon kernels for a GPU that need not be here."),
    "bench": (_bench, "Check and time the kernel that each call of an op selects."),
    "tune": (_tune, "Time every kernel and launch that fits, and store the fastest right one for each shape class."),
    "warmup": (_warmup, "Compile a model's kernels ahead, so that serving it compiles nothing."),
    "report": (_report, "Write results files as one self-contained HTML page."),
    "serve": (_serve, "Serve a model on our kernels, with transformers' OpenAI-compatible server."),
}


def module_parser(package: str, description: str, dtype: str | None = None) -> Parser:
    """With the options that `python -m tokenspeed_kernel.numerics` and `.benchmark` share. `dtype` is the default."""
    parser = Parser(prog=f"python -m {package}", description=description)
    parser.add_argument("kernel", nargs="?", help="one kernel (default: all that run on this machine)")
    parser.add_argument("--op", metavar="OP", help="only the kernels of this op, such as rmsnorm or gemm.mm")
    dtypes = "bf16", "fp16", "fp32", "fp8"
    parser.add_argument("--dtype", choices=dtypes, default=dtype, help=f"a storage dtype (default: {dtype or 'all'})")
    parser.add_argument("--dtype-role", metavar="ROLE", help="the operand that has --dtype (default: any)")
    _add_shapes(parser)
    return parser


def _add_flag(parser: Parser, flag: str, text: str) -> None:
    parser.add_argument(flag, action="store_true", help=text)


def _add_target(parser: Parser, text: str, metavar: str = "OP|KERNEL") -> None:
    target = parser.add_mutually_exclusive_group()
    target.add_argument("target", nargs="?", metavar=metavar, help=text)
    target.add_argument("--op", metavar="OP", help="the same, as a flag")


def _add_cases(parser: Parser) -> None:
    text = "such as bf16, fp8-block or mxfp4, or all; may be repeated"
    parser.add_argument("--format", action="append", metavar="NAME", help=text)
    _add_shapes(parser)


def _add_shapes(parser: Parser) -> None:
    text = "M=1,N=4096,K=4096, or JSON: an object or an array of objects; may be repeated"
    parser.add_argument("--shape", "--shapes", action="append", dest="shapes", metavar="SHAPE", help=text)


def _add_objective(parser: Parser) -> None:
    objectives = [objective.value for objective in SelectionObjective]
    parser.add_argument("--objective", type=str.lower, choices=objectives, default="default", help="what to favour")


def add_workload_options(parser: Parser, *, shapes_file: bool = True, required: bool = False) -> None:
    group = parser.add_argument_group("workload")
    source = group.add_mutually_exclusive_group() if shapes_file else group
    source.add_argument(
        "--model", required=required, metavar="MODEL", help="a Hugging Face config: a folder, file or hub name"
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
    group.add_argument(
        "--dtype", type=str.lower, choices=("bf16", "fp16"), help="of the activations (default: the config's)"
    )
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


def _size(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _sizes(text: str) -> list[int]:
    if text.strip().lower() == "none":
        return []
    return [_size(entry) for entry in text.replace(",", " ").split() or [text]]
