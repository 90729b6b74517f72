"""Hardware, installed libraries and capability requirements. Needs torch only to look at a GPU."""

from tokenspeed_kernel.platform.arch import ArchVersion
from tokenspeed_kernel.platform.builtin import OTHER_TARGETS, TARGETS, builtin_platform, builtin_platform_names
from tokenspeed_kernel.platform.capability import CapabilityRequirement
from tokenspeed_kernel.platform.current import (
    LibraryUnavailableError,
    Platform,
    current_platform,
    load_library,
    mark_library_failed,
    platform_for_device,
)
from tokenspeed_kernel.platform.environment import env_flag
from tokenspeed_kernel.platform.info import Fp8E4M3FnDType, PlatformInfo
from tokenspeed_kernel.platform.libraries import installed_libraries, library_failures
from tokenspeed_kernel.platform.topology import InterconnectInfo

__all__ = [
    "OTHER_TARGETS",
    "TARGETS",
    "ArchVersion",
    "CapabilityRequirement",
    "Fp8E4M3FnDType",
    "InterconnectInfo",
    "LibraryUnavailableError",
    "Platform",
    "PlatformInfo",
    "builtin_platform",
    "builtin_platform_names",
    "current_platform",
    "env_flag",
    "installed_libraries",
    "library_failures",
    "load_library",
    "mark_library_failed",
    "platform_for_device",
]
