"""`prepare_weight` on layers that each format's own library quantized. `scripts/pack_samples.py` wrote them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm.schemes import read_scheme


def read_samples():
    for path in sorted((Path(__file__).parent / "checkpoints").glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            tensors, configs = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()["configs"]  # noqa: SIM118
        for name, config in json.loads(configs).items():
            own = {key.removeprefix(f"{name}/"): each for key, each in tensors.items() if key.startswith(f"{name}/")}
            entries = {key.removeprefix("entries/"): own.pop(key) for key in list(own) if key.startswith("entries/")}
            own["rows"] = own["rows"].long()
            yield f"{path.stem}-{name}", SimpleNamespace(config=config, entries=entries, **own)


SAMPLES = dict(read_samples())


def prepared(sample, device):
    return tk.prepare_weight({name: tensor.to(device) for name, tensor in sample.entries.items()}, sample.config)


def test_every_library_has_samples():
    libraries = "autoawq", "auto-gptq", "gptqmodel", "compressed-tensors", "transformers", "nvidia-modelopt"
    assert all(any(name.startswith(library) for name in SAMPLES) for library in libraries)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_weight_is_the_librarys(name, device):
    sample = SAMPLES[name]
    found = prepared(sample, device).dequantize().cpu()[sample.rows]
    # A library rounds the product to 16 bits, and some also the scale.
    torch.testing.assert_close(found, sample.weight.float(), rtol=torch.finfo(sample.weight.dtype).eps, atol=0)


@pytest.mark.parametrize("name", SAMPLES)
def test_mm_multiplies_by_the_librarys_weight(name, device):
    sample = SAMPLES[name]
    weight, x, rows = prepared(sample, device), sample.x.double(), sample.weight.double()
    found = tk.mm(sample.x.to(device), weight)
    assert found.dtype == sample.x.dtype
    expected = x @ rows.T + (sample.entries["bias"][sample.rows] if "bias" in sample.entries else 0)
    # Each term is off by the rounding of x, and those errors are independent.
    rounding = {"int8": 0.03, "fp8": 0.1}.get(weight.format, 0.5) if weight.quantizes_here else 0.015
    bound = rounding * (x**2 @ rows.T**2).sqrt() + expected.abs() * torch.finfo(found.dtype).eps
    assert ((found.cpu()[:, sample.rows] - expected).abs() <= bound).all()


@pytest.mark.parametrize(
    "name", [name for name in SAMPLES if read_scheme(SAMPLES[name].config).activations == "static"]
)
def test_a_static_scale_fits_the_input_that_the_library_saw(name):
    weight = prepared(SAMPLES[name], "cpu")
    largest = {"int8": 127.5, "fp8": 448, "nvfp4": 6 * 448}[weight.format]
    assert weight.input_scale.item() * largest == pytest.approx(SAMPLES[name].x.abs().max().item(), rel=0.01)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_scheme_lists_the_librarys_entries(name):
    """A loader and `--model` make their tensors from this list."""
    sample = SAMPLES[name]
    listed = read_scheme(sample.config).entries(*prepared(sample, "cpu").shape)
    known = {key for name, entry in listed.items() for key in (name, entry.alias)}
    assert sample.entries.keys() - known <= {"input_scale", "input_zero_point"}  # for an x that stays in 16 bits
