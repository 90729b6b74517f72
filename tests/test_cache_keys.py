"""A kernel's key to Triton's disk cache does not depend on which kernel ran first, so a warm-up serves any process.

That needs processes without the interpreter: one runs this file as a script, and forks for each order.
"""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import load_builtin_kernels

triton = pytest.importorskip("triton")


def keys_after(order):
    keys = {}

    def skip_the_compile(*, fn, **_):
        keys[fn.name] = fn.jit_function.cache_key
        return True

    triton.knobs.runtime.jit_cache_hook = skip_the_compile
    for name in order:
        getattr(tk, name)(
            torch.empty(4, 128256, device="meta"), **({"seed": 1, "offset": 0} if name == "sample" else {})
        )
    return keys


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_the_keys_are_the_same_in_either_order():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-4000:]


if __name__ == "__main__":
    from tokenspeed_kernel.compiling.driver import OfflineDriver

    OfflineDriver(builtin_platform("h100")).install()
    load_builtin_kernels()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        first, second = pool.map(keys_after, [("argmax", "sample"), ("sample", "argmax")], chunksize=1)
    assert len(first) == 4 and first == second, (first, second)
