"""``python -m tokenspeed_kernel.plugins``: which plugins are installed, and what they register."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Sequence

from tokenspeed_kernel.plugins.discovery import (
    ENTRY_POINT_GROUP,
    PluginFailure,
    PluginInfo,
    disabled_names,
    discover_plugins,
    list_plugin_failures,
    list_plugins,
)
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m tokenspeed_kernel.plugins", description="Inspect kernel plugins.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="list the plugins, with any that fail to load")
    commands.add_parser("info", help="show the kernels of one plugin").add_argument("name", help="entry-point name")
    arguments = parser.parse_args(argv)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        load_builtin_kernels()  # First, so that a plugin that replaces one, or ties with one, is warned about.
        discover_plugins()
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    return _list() if arguments.command == "list" else _info(arguments.name)


def _title(plugin: PluginInfo | PluginFailure) -> str:
    distribution = f"{plugin.package} {plugin.version}".strip() or "unknown package"
    return f"{plugin.name} ({distribution})"


def _list() -> int:
    lines = [f"{_title(plugin)}: {', '.join(plugin.kernel_names) or 'no kernels'}" for plugin in list_plugins()]
    lines += [f"{_title(failure)}: FAILED: {failure.reason}" for failure in list_plugin_failures()]
    print("\n".join(lines) or f"No kernel plugins are enabled in the entry-point group {ENTRY_POINT_GROUP}.")
    return 0


def _info(name: str) -> int:
    plugins = {plugin.name: plugin for plugin in list_plugins()}
    if name not in plugins:
        reasons = [failure.reason for failure in list_plugin_failures() if failure.name == name]
        if name in disabled_names():
            reasons.append("it is disabled")
        why = reasons[0] if reasons else f"no plugin has that name (loaded: {', '.join(plugins) or 'none'})"
        print(f"Plugin {name!r} is not loaded: {why}", file=sys.stderr)
        return 1
    print(_title(plugins[name]))
    for spec in KernelRegistry.get().list_kernels():
        if spec.name in plugins[name].kernel_names:
            print(f"  {spec.name}  {spec.family}.{spec.mode}  priority={spec.priority}  platform={spec.capability}")
    return 0
