"""Every kernel has a case with more rows than a grid's second axis takes, and ours launch grids that CUDA accepts.

The interpreter would take minutes for each, so the launchers run on meta tensors and compile nothing. Gluon needs the
interpreter off, so the file also runs as a script.
"""

import json
import os
import subprocess
import sys
import types

import pytest

from tokenspeed_kernel.compiling import is_compilable
from tokenspeed_kernel.numerics.check import case_misfits, is_main
from tokenspeed_kernel.numerics.harness.calling import definition_of, launcher, make_inputs
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

triton = pytest.importorskip("triton")
from tokenspeed_kernel.compiling.driver import OfflineDriver, check_grid  # noqa: E402

ROWS = ("M", "tokens", "B", "batch")


def kernels():
    load_builtin_kernels()
    return KernelRegistry.get().list_kernels()


def large_cases(spec, platform, keys):
    """In the first signature that meets most cases."""
    signature = next(each for each in sorted(spec.format_signatures, key=str) if is_main(spec, each))
    cases = definition_of(spec).cases(spec, signature, platform)
    large = [case for case in cases if any(case.shape.get(key, 0) > 65535 for key in keys)]
    return [(signature, case) for case in large if not case_misfits(spec, signature, case)]


def takes_any_batch(spec):
    """A kernel that exists only across ranks has no case in one process."""
    return "large" in spec.traits.get("m_class", ["large"]) and False in spec.traits.get(
        "supports_all_to_all_ep", [False]
    )


def test_every_kernel_meets_more_rows_than_a_grid_axis():
    launching = [spec for spec in kernels() if spec.solution != "reference" and takes_any_batch(spec)]
    assert not [spec.name for spec in launching if not large_cases(spec, builtin_platform("h100"), ROWS)]


def test_offline_compilation_refuses_a_grid_that_cuda_would():
    driver = OfflineDriver(builtin_platform("h100"))
    launch = driver.launcher_cls(None, types.SimpleNamespace(name="wide"))
    launch(2**31 - 1, 65535, 65535, 0)
    for grid in (2**31, 1, 1), (1, 65536, 1), (1, 1, 65536):
        with pytest.raises(ValueError, match="wide has the grid"):
            launch(*grid, 0)
    assert len(driver.launched) == 1


def test_our_kernels_keep_their_grids_within_cudas_limits():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-4000:]
    launches = json.loads(child.stdout)
    assert "triton_rope" in launches and all(launches.values()), launches


def checked_launches(target):
    """How many each kernel made."""
    driver, grids = OfflineDriver(builtin_platform(target)), []
    driver.install()

    def instead_of_launching(kernel, grid):
        check_grid(kernel.fn.__name__, grid)
        return lambda *args, **options: grids.append(grid)

    triton.runtime.KernelInterface.__getitem__ = instead_of_launching
    for spec in kernels():
        if is_compilable(spec, driver.platform):
            for signature, case in large_cases(spec, driver.platform, (*ROWS, "N")):
                grids.clear()
                launcher(spec)(**make_inputs(spec, signature, case, device="meta"))
                yield spec.name, len(grids)


if __name__ == "__main__":
    print(json.dumps(dict([*checked_launches("h100"), *checked_launches("mi355x")])))
