"""From what a user calls a chip to the name that its compiler takes."""

from __future__ import annotations

import re

from tokenspeed_kernel.platform import OTHER_TARGETS, TARGETS, builtin_platform, builtin_platform_names

_KNOWN = (*TARGETS, *OTHER_TARGETS)
_NVIDIA = re.compile(r"sm_?(\d+)[af]?")


def find_target(name: str) -> str:
    """Also takes a built-in platform's name, `sm_90a`, `gfx90a:xnack-`, and a family of AMD's such as `gfx110x`."""
    wanted = name.strip().lower().partition(":")[0]
    if nvidia := _NVIDIA.fullmatch(wanted):
        wanted = f"sm_{nvidia[1]}"
    elif wanted in builtin_platform_names():
        wanted = builtin_platform(wanted).target
    for target in _KNOWN:
        if wanted in (target, builtin_platform(target).target):
            return target
    too_old = ". The Triton kernels need sm_80 or newer" if nvidia and int(nvidia[1]) < 80 else ""
    raise ValueError(f"unknown target {name!r}: choose from {', '.join(_KNOWN)}{too_old}")
