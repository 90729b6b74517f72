"""Parses the command line, runs one command, and prints its outcome."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

from tokenspeed_kernel.cli import _bench, _compile, _explain, _info, _list, _report, _tune, _verify, _warmup
from tokenspeed_kernel.cli._output import Outcome, chatter_to_stderr, tell
from tokenspeed_kernel.numerics.cli import discard_stdout
from tokenspeed_kernel.numerics.harness.text import did_you_mean
from tokenspeed_kernel.platform import builtin_platform_names
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.registry import load_builtin_kernels
from tokenspeed_kernel.selection.files import printable_lines

# Each module has `add_arguments(parser)` and `run(args) -> Outcome`. Its docstring is the command's help.
_COMMANDS = {
    "info": _info,
    "list": _list,
    "explain": _explain,
    "verify": _verify,
    "compile": _compile,
    "bench": _bench,
    "tune": _tune,
    "warmup": _warmup,
    "report": _report,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tskernel",
        description="Which kernel runs for an op, why, whether it is right, and how fast it is.",
        epilog="Exit status: 0 on success, 1 on a failure or when nothing was checked, 2 on bad input.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        names = ", ".join(builtin_platform_names())
        command.add_argument("--platform", metavar="NAME", help=f"one of {names}; what runs kernels takes only cpu")
        command.add_argument("--json", action="store_true", help="print JSON, and nothing else, on stdout")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `tskernel` and gives its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    if arguments and arguments[0] not in _COMMANDS and (hint := did_you_mean(arguments[0], _COMMANDS)):
        parser.error(f"unknown command {arguments[0]!r}{hint}")
    args = parser.parse_args(arguments)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        with chatter_to_stderr():
            load_builtin_kernels()
            discover_plugins()
            outcome: Outcome = _COMMANDS[args.command].run(args)
    except (ValueError, OSError) as error:
        tell(f"tskernel {args.command}: error: {error}")
        return 2
    except KeyboardInterrupt:
        tell(f"tskernel {args.command}: interrupted")
        return 130

    text = json.dumps(outcome.data, indent=2, allow_nan=False) if args.json else printable_lines(outcome.text)
    try:
        print(text, flush=True)
    except BrokenPipeError:
        discard_stdout()
    if outcome.failure:
        tell(f"tskernel {args.command}: {outcome.failure}")
    return 1 if outcome.failure else 0
