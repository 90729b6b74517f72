"""The manual claims of each kernel what the kernel itself declares, and a kernel claims nothing where it cannot run."""

import runpy
from pathlib import Path

import pytest
import triton

from tokenspeed_kernel.platform import TARGETS, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels, misfits


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="the table is for the lock's Triton")
def test_the_table_in_the_manual_is_current():
    script = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "support_table.py"))
    page = script["PAGE"].read_text()
    assert page == script["with_table"](page), "run scripts/support_table.py"


def test_each_built_in_kernel_has_evidence_exactly_where_it_fits():
    load_builtin_kernels()
    registry = KernelRegistry.get()
    for spec in registry.list_kernels():
        if spec.solution != "reference" and registry.is_builtin(spec.name):
            fitting = {target for target in TARGETS if not misfits(spec, platform=builtin_platform(target))}
            assert set(spec.evidence) == fitting, spec.name
