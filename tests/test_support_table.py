"""The manual claims what the kernels declare and the record holds, and a kernel claims nothing where it cannot run."""

import runpy
from pathlib import Path

from tokenspeed_kernel.platform import TARGETS, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels, misfits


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


def test_no_built_in_kernel_declares_a_run_and_each_gluon_kernel_that_it_may_hang():
    load_builtin_kernels()
    registry = KernelRegistry.get()
    for spec in filter(lambda spec: registry.is_builtin(spec.name), registry.list_kernels()):
        assert not any("ran" in shown for shown in spec.evidence.values()), spec.name
        assert ("may_hang" in spec.tags) == (spec.solution == "gluon"), spec.name
