"""Host memory that kernels read in place. The HIP path has not run on an AMD GPU."""

from __future__ import annotations

import ctypes
import weakref
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_PORTABLE_AND_MAPPED = 0x1 | 0x2  # The same flag values in CUDA and HIP.


def holds_host_data(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.numel() > 0


def pin(tensor: torch.Tensor) -> None:
    """Register the whole storage, which covers a view with any strides."""
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("Pinning host memory requires an NVIDIA CUDA or AMD ROCm GPU, and torch sees none")
    runtime = torch.cuda.cudart()  # First, since is_pinned() is always false until CUDA is initialised.
    if tensor.is_pinned():
        return
    storage = tensor.untyped_storage()
    status = int(runtime.cudaHostRegister(storage.data_ptr(), storage.nbytes(), _PORTABLE_AND_MAPPED))
    if status != 0:
        raise RuntimeError(
            f"Could not pin {storage.nbytes()} bytes of host memory (cudaHostRegister gave error {status}). "
            "Check the locked-memory limit, or allocate the tensor with pin_memory=True."
        )
    # A registration that outlived its memory would map the next allocation at this address to stale pages.
    weakref.finalize(storage, runtime.cudaHostUnregister, storage.data_ptr()).atexit = False


def hip_device_pointer(host_address: int) -> int:
    import torch

    # A symbol looked up through torch's extension comes from the HIP runtime that torch itself loaded.
    extension = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_python.so"))
    translate = getattr(extension, "hipHostGetDevicePointer", None)
    if translate is None:
        raise RuntimeError("Translating a host address for an AMD GPU needs a ROCm build of torch")
    pointer = ctypes.c_void_p()
    status = translate(ctypes.byref(pointer), ctypes.c_void_p(host_address), ctypes.c_uint(0))
    if status != 0 or pointer.value is None:
        raise RuntimeError(
            f"The GPU cannot see this CPU tensor (hipHostGetDevicePointer gave error {status}). "
            "Call register_host_tensor_for_gpu_access(tensor) first."
        )
    return pointer.value
