"""Set-up shared by every test: the device to run kernels on, and no influence from the user's configuration."""

import atexit
import os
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

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    """The GPU if there is one, else the CPU, where Triton kernels run in the interpreter."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
