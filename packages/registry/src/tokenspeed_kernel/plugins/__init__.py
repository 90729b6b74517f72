"""Kernels from outside packages, found through entry points. Nothing is loaded until ``discover_plugins()``."""

from tokenspeed_kernel.plugins.discovery import (
    DISABLE_ENV_VAR,
    ENTRY_POINT_GROUP,
    PluginFailure,
    PluginInfo,
    disable_plugin,
    discover_plugins,
    enable_plugin,
    list_plugin_failures,
    list_plugins,
    reset_plugins,
)
from tokenspeed_kernel.plugins.discovery import _entry_points as _entry_points

__all__ = [
    "DISABLE_ENV_VAR",
    "ENTRY_POINT_GROUP",
    "PluginFailure",
    "PluginInfo",
    "disable_plugin",
    "discover_plugins",
    "enable_plugin",
    "list_plugin_failures",
    "list_plugins",
    "reset_plugins",
]
