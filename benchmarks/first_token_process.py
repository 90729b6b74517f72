"""The process that `first_token.py` times: the example's own loading and generation, with random weights."""

from __future__ import annotations

import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import batching
import checkpoint
import generate  # with all that the example's command imports
from tokenspeed_kernel.platform import Platform, installed_libraries, platform_for_device
from tokenspeed_kernel.platform.libraries import LIBRARIES


def hide_vendor_libraries() -> None:
    """Python finds no module whose entry is None, so the platform is that of a machine without them."""
    for package in {library.module.partition(".")[0] for library in LIBRARIES.values()} - {"triton"}:
        if sys.modules.get(package) is not None:
            raise RuntimeError(f"{package} was imported before any op had run")
        sys.modules[package] = None  # type: ignore[assignment]
    Platform.reset()


def weight_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Those of a Llama checkpoint without biases."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q, kv = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(config.num_hidden_layers) for name in layer}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (config.vocab_size, hidden)) | {"model.norm": (hidden,)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def random_weight(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    weight = torch.empty(shape, dtype=dtype, device=device)
    return weight.fill_(1) if len(shape) == 1 else weight.normal_(std=shape[1] ** -0.5)


def run(folder: Path, device_name: str, prompt_tokens: int, fp8: bool) -> dict[str, Any]:
    """What it ran on, and when each phase ended."""
    ends = {"start-up and imports": time.time()}
    device, config = generate.find_device(device_name), checkpoint.read_config(folder)
    if prompt_tokens >= (limit := config.max_position_embeddings):
        raise ValueError(f"a prompt of {prompt_tokens} tokens leaves no room in the model's context of {limit}")
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    readers = {name: partial(random_weight, shape, dtype, device) for name, shape in weight_shapes(config).items()}
    model = checkpoint.assemble(config, readers, dtype, device, fp8)
    if device.type == "cuda":
        torch.cuda.synchronize()
    ends["random weights"] = time.time()

    prompt = torch.randint(config.vocab_size, (prompt_tokens,)).tolist()
    batching.generate(model, [prompt], max_new_tokens=1)  # which reads the token back from the device
    ends["prefill, with its compiles"] = time.time()
    versions = {"torch": torch.__version__, **installed_libraries()}
    about = [platform_for_device(device).device_name, *(f"{name} {version}" for name, version in versions.items())]
    return {"about": ", ".join(about), "ends": ends}


def main() -> None:
    folder, device, prompt_tokens, quant = sys.argv[1:]
    hide_vendor_libraries()
    try:
        report = run(Path(folder), device, int(prompt_tokens), quant == "fp8")
    except generate.ERRORS as error:
        generate.Parser(prog="first_token.py").error(str(error))
    (Path(folder) / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
