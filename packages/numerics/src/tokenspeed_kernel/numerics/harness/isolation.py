"""Running kernels in the middle of someone else's call, as tuning and the first-use check do."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from tokenspeed_kernel.numerics.inputs import Device
from tokenspeed_kernel.platform import PlatformInfo, detection
from tokenspeed_kernel.profiling import ShapeCapture


def real_device(platform: PlatformInfo, named: Device) -> torch.device | None:
    """The device that a platform describes, whatever `Platform.override` says. None if it is simulated."""
    if platform.is_cpu:
        return torch.device("cpu") if _same_device(platform, PlatformInfo.detect_cpu()) else None
    if not detection.gpu_available():
        return None
    index = None if named is None else torch.device(named).index
    index = detection.current_gpu() if index is None else index
    return torch.device("cuda", index) if _same_device(platform, PlatformInfo.detect(index)) else None


def _same_device(platform: PlatformInfo, real: PlatformInfo) -> bool:
    return (platform.device_name, platform.total_memory) == (real.device_name, real.total_memory)


@contextlib.contextmanager
def apart_from_the_caller(device: torch.device) -> Iterator[None]:
    """The caller's modes must not change what is checked, and the caller gets back the memory that was used."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Timing with CUDA events")
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(_give_back_memory)
            torch.cuda.synchronize()
        yield


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For calls whose sizes are not the engine's, and so do not belong in a shape capture."""
    capture = ShapeCapture.get()
    with contextlib.ExitStack() as stack:
        if capture.enabled:
            capture.enabled = False
            stack.callback(setattr, capture, "enabled", True)
        yield


def _give_back_memory() -> None:
    with contextlib.suppress(RuntimeError):  # which would hide the error that names the kernel at fault
        torch.cuda.empty_cache()
