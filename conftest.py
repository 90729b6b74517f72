"""Set-up shared by every test: the device to run kernels on, and no influence from the user's configuration."""

import atexit
import gc
import os
import re
import tempfile

import pytest
import torch
from hypothesis import settings

for _name in [name for name in os.environ if name.startswith("TOKENSPEED_KERNEL_")]:
    del os.environ[_name]
# A file that cannot exist, so that no test reads the user's measurements or adds to them.
os.environ["TOKENSPEED_KERNEL_TUNING_FILE"] = os.path.join(os.devnull, "tuning.json")
# What the tests' kernels prove before their first use stays out of the user's record.
_records = tempfile.TemporaryDirectory()
atexit.register(_records.cleanup)
os.environ["TOKENSPEED_KERNEL_RECORD_FILE"] = os.path.join(_records.name, "verified.json")

# Triton reads this once, when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Parallel workers already fill the cores. The variable is for the processes that tests start.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# With torch and thousands of tests in memory, the collector's usual pace takes a twentieth of the run.
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


# Ids of the tests that .ci/run has no time for, and .ci/full runs. `_is_slow` adds the installs and the twins.
_SLOW = re.compile(
    "|".join(
        [
            # These download a model.
            r"test_real_layer\.py",
            r"test_example_command\.py::test_(smollm2|the_command_answers)",
            # These sweep every kernel's launches in processes of their own.
            r"test_(cache_keys|launch_variants|workloads_variants)\.py",
            r"test_launch_grids\.py::test_(our_kernels|every_kernel_meets)",
            # These start several processes, or wait for one that hangs.
            r"test_docs\.py::test_the_released_examples_run",
            r"test_compile_command\.py::test_(each_fault_is_reported|a_compiler_that_aborts)",
            r"test_moe_parallel\.py::test_ranks_agree_with_one_rank",
            r"test_verification_record\.py::test_a_kernel_that_hangs",
            # These test the definitions themselves, on kernels that are written to be wrong or only just right.
            r"test_numerics_\w+\.py::test_(a_planted_fault|planted_bugs|a_faulty_sampler|a_kernel_that_makes_every)",
            # These sweep what quicker tests sample.
            r"test_every_op\.py::test_one_graph_serves_any_number",
            r"test_every_op\.py::test_a_compiled_call_writes_into_the_views\w+\[(?!mm out)\w+ out\]",
            r"test_coverage\.py::test_every_request_gets\w+\[\w+-(?!h100|mi300x)",
            r"test_numerics_kernels\.py::\w+\[\w+_(bmm|by_row|invariant|splitkv)",
            r"test_moe_weights\.py::test_(compiled_calls_do_not_read|a_copied_layer_that_only_runs)",
            r"test_nvidia_moe\.py::test_the_ops_hazards",
            r"test_triton_tilings\.py::test_(small_integers|a_gpu_s_tiles)",
            r"test_nvidia_gluon_mixed\.py::test_it_meets_its_definition",
            # These compile for other targets than sm_90 and gfx942.
            r"test_compile_command\.py::test_(\w+_each_chips_own|a_chip_|float32_experts|one_amd_chips)",
        ]
    )
)
_INTERPRETED = re.compile(r"test_(numerics_kernels|\w+_gluon\w*)\.py")
_TWINS = {"float16": "bfloat16", "fp16": "bf16", "fp32": "bf16", "fp8-tensor": "fp8-channel"}


def _is_slow(item, ids):
    if "wheels" in item.fixturenames or _SLOW.search(item.nodeid):
        return True
    # An interpreted case differs from its twin only in its loads and its last rounding.
    test, _, case = item.nodeid.partition("[")
    twin = re.sub(rf"\b({'|'.join(_TWINS)})\b", lambda match: _TWINS[match[0]], case)
    return bool(_INTERPRETED.search(test)) and twin != case and f"{test}[{twin}" in ids


def _leaves_out_slow(config):
    """Only a plain run on a CPU does. Tests that are picked by path, `-k` or `-m` all run."""
    chosen = map(config.getoption, ("slow", "file_or_dir", "keyword", "markexpr"))
    return not any(chosen) and not torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow, as a machine with a GPU does")


def pytest_report_header(config):
    return ["The tests marked slow are left out; --slow runs them too."] if _leaves_out_slow(config) else []


@pytest.hookimpl(tryfirst=True)  # before -m looks at the markers
def pytest_collection_modifyitems(config, items):
    ids = {item.nodeid for item in items}
    for item in items:
        if _is_slow(item, ids):
            item.add_marker("slow")
    if _leaves_out_slow(config):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of a plain run on a CPU")
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    """The GPU if there is one, else the CPU, where Triton kernels run in the interpreter."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
