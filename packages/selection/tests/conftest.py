"""Each selection test starts with an empty registry, a simulated H100 and no settings."""

import logging

import pytest

from tokenspeed_kernel import selection
from tokenspeed_kernel.platform import Platform, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.signature import dense_tensor_format, format_signature


def _reset():
    KernelRegistry.reset()
    Platform.reset()
    selection.clear_config_overrides()
    selection._oracles.clear()
    selection._global_overrides.clear()
    selection.set_selection_policy(selection.SelectionPolicy())
    selection.set_tuner(None)
    selection.unfreeze_autotuning()
    selection.load_tuning_file()


@pytest.fixture(autouse=True)
def reset_selection():
    policy, tuner = selection.get_selection_policy(), selection.set_tuner(None)
    _reset()
    Platform.override(builtin_platform("h100"))
    yield _reset
    _reset()
    selection.set_selection_policy(policy)
    selection.set_tuner(tuner)


@pytest.fixture
def bf16():
    return format_signature(x=dense_tensor_format("bfloat16"))


@pytest.fixture
def fp16():
    return format_signature(x=dense_tensor_format("float16"))


@pytest.fixture
def add(bf16):
    """Registers a kernel that returns its own name. The solution is the name's first word."""

    def register(name, priority=10, op="gemm.mm", **fields):
        fields = {"solution": name.partition("_")[0], "format_signatures": {bf16}, **fields}
        KernelRegistry.get().register(KernelSpec(name, *op.split("."), priority=priority, **fields), lambda: name)

    return register


@pytest.fixture
def select(bf16):
    return lambda **arguments: selection.select_kernel("gemm", "mm", bf16, **arguments)


@pytest.fixture
def why(bf16):
    return lambda **arguments: selection.explain("gemm", "mm", bf16, **arguments)


@pytest.fixture
def favour():
    """Installs a gemm oracle that prefers one kernel."""

    class Favour(selection.SelectionOracle):
        def __init__(self, name):
            self.name = name

        def adjust(self, spec, platform, traits):
            return 19 if spec.name == self.name else 10

    return lambda name: selection.register_oracle("gemm", Favour(name))


@pytest.fixture
def load(tmp_path):
    """Writes an overrides file, loads it and returns its path."""

    def write_and_load(content, **options):
        path = tmp_path / "overrides.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        selection.load_config_overrides(path, **options)
        return path

    return write_and_load


@pytest.fixture
def warned(caplog):
    """Returns the warnings that selection has logged so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "tokenspeed_kernel.selection" and record.levelno == logging.WARNING
    ]


@pytest.fixture
def tuning_file(tmp_path, monkeypatch):
    """The path of the process's tuning file, which does not exist yet."""
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("TOKENSPEED_KERNEL_TUNING_FILE", str(path))
    return path
