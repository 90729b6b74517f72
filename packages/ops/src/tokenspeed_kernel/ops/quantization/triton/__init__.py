"""The portable Triton quantizers, and the device functions that other kernels quantize with."""
